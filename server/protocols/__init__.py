"""One module a protocol. Each reads a request into a `Call`, and writes its job's news."""
