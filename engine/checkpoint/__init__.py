"""A model's files, and its tensors by name. It knows nothing of blocks."""
