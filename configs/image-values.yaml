# The image keeps its values, and loses its mask and gaps.
embed:
  image: values
  note_input: prompt
