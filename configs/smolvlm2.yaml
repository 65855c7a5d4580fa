# SmolVLM's successor, of the same size. See docs/reference.md.
embed:
  backbone: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
