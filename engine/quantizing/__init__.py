"""`verikern quantize`: rounds a model's weights to suit a text, and writes them as a checkpoint."""
