# SmolVLM's successor, of the same size. See docs/backbones.md.
embed:
  backbone: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
