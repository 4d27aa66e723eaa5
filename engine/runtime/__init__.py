"""Requests, the scheduler and the steps. It knows nothing of families or kinds of block."""
