# The prompt does not say what to forecast.
embed:
  prompt: [image, data, statistics]
  note_input: prompt
