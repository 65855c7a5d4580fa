# The MLLM sees the text alone.
embed:
  image: null
  note_input: prompt
