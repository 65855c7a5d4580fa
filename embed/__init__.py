"""Running the MLLM. The only package that imports torch."""
