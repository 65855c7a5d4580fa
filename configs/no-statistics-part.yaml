# The prompt has no statistics of the variables.
embed:
  prompt: [image, data, task]
  note_input: prompt
