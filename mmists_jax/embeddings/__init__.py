"""The MLLM's inputs and its stored tokens. NumPy only."""
