"""Stops a chat template that takes too long, which Jinja has no way to do.

Some, such as Gemma 4's, go through all the messages for each message.
"""

import sys
import time
from collections.abc import Callable

from ...registry import UnsupportedError

#: Of CPU time.
SECONDS = 10
#: Watching slows a template, and no known one needs half of the time for this many.
_UNWATCHED_MESSAGES = 1000


class _Late(BaseException):
    """Not an `Exception`, as Jinja catches those in places."""


def in_time(render: Callable[[], str], messages: int) -> str:
    if messages <= _UNWATCHED_MESSAGES:
        return render()
    deadline, before = time.thread_time() + SECONDS, sys.gettrace()

    def on_each_call(*_: object) -> None:
        if time.thread_time() > deadline:
            raise _Late

    sys.settrace(on_each_call)
    try:
        return render()
    except _Late:
        raise UnsupportedError(
            f"the chat template takes more than {SECONDS} seconds for these {messages:,} "
            "messages; send fewer"
        ) from None
    finally:
        sys.settrace(before)
