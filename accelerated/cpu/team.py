"""Which threads help with the C++ kernels: torch's, or a team of the library's own.

Among torch's operations its threads are best, as they keep their cores for a while after each.
But a call then waits for all of them, even for one that has lost its core to another program.
"""

import contextlib
import ctypes
from collections.abc import Iterator

from ...registry.threads import taken_from_torch, threads_are_bound
from ..native import build, library


@contextlib.contextmanager
def own_team() -> Iterator[None]:
    """For a run of C++ kernels, with only small operations of torch between them."""
    dll = library.installed(build.CPU).dll
    if dll is None or threads_are_bound():  # our threads would inherit this one's single CPU
        yield
        return
    with taken_from_torch():
        try:
            dll.vk_use_own_team(ctypes.c_int64(True))
            yield
        finally:
            dll.vk_use_own_team(ctypes.c_int64(False))
