# The prompt does not say how the image was made.
embed:
  prompt: [data, task, statistics]
  note_input: prompt
