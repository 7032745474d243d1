"""File formats: bytes to stored arrays, and tensors to the byte layout of a file."""
