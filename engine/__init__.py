"""The engine: checkpoints, the decoder, the scheduler and `LLM`."""
