# The image is a heatmap of variables by time.
embed:
  image: heatmap
  note_input: prompt
