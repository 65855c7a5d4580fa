# The image is a line plot of each variable.
embed:
  image: line
  note_input: prompt
