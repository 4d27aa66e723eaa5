class UnsupportedError(RuntimeError):
    """The input is valid, but verikern cannot run it, or not on this machine or backend."""
