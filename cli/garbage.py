"""Starting makes many objects that last, and each collection would go through them in vain."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # with the next line, this makes them all old without a collection
        gc.unfreeze()
        gc.enable()
