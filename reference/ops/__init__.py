"""One file an op: its spec, and the function that says what it means."""
