# The prompt does not say what the data are.
embed:
  prompt: [image, task, statistics]
  note_input: prompt
