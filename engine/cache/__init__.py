"""What sequences keep between steps, in one pool of blocks. It knows nothing of families."""
