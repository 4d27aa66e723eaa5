"""What the engine is doing: logs, MFU and progress."""
