# The paper's variant without alignment and gate: the two branches are added instead.
model:
  alignment: false
embed:
  note_input: prompt
