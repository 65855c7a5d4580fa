# The data set's own texts in place of the prompt; the image stays.
embed:
  prompt: []
  note_input: prompt
