"""In-memory types and their arithmetic. No I/O."""
