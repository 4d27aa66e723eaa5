"""Runs a check in a forked child, at a chosen moment of another thread's work."""

import contextlib
import multiprocessing
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

PATIENCE = 60


def assert_in_a_child(holds):
    def check():
        assert holds()

    child = multiprocessing.get_context("fork").Process(target=check)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(PATIENCE)
    status = child.exitcode
    child.kill()
    assert status == 0


class Gate:
    """Holds up a thread of this process that calls `wait`, and none of a child's."""

    def __init__(self):
        self._process, self._arrived, self._open = os.getpid(), threading.Event(), threading.Event()

    def wait(self, *_):
        if os.getpid() == self._process:
            self._arrived.set()
            self._open.wait()

    @contextlib.contextmanager
    def holding(self, work):
        """Yields the future of `work`, once that has come to the gate."""
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(work)
            try:
                assert self._arrived.wait(PATIENCE)
                yield running
            finally:
                self._open.set()
