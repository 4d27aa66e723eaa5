class UnsupportedError(RuntimeError):
    """The input is valid, but verikern cannot run it, or not on this machine or backend."""


class RankError(RuntimeError):
    """One of the processes that share a model has failed or gone."""
