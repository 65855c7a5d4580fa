# The paper's variant without the QBE: every variable gets the last token instead.
model:
  qbe_layers: 0
embed:
  note_input: prompt
