"""One file a family, named as its model_type: `describe` makes its config a list of blocks."""
