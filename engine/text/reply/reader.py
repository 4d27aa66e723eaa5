"""Reads a text that is still arriving."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
#: A step of a parser. It yields whenever it has to wait for more text.
Reading = Generator[None, None, T]
Write = Callable[[str], object]


class Reader:
    """Every step takes one character at a time, so no result depends on how the text was cut."""

    def __init__(self) -> None:
        self.unread: deque[str] = deque()

    def peek(self) -> Reading[str]:
        while not self.unread:
            yield
        return self.unread[0]

    def take(self) -> Reading[str]:
        yield from self.peek()
        return self.unread.popleft()

    def run(self, belongs: Callable[[str], object]) -> Reading[str]:
        """Takes characters for as long as they belong."""
        found = []
        while belongs((yield from self.peek())):
            found.append(self.unread.popleft())
        return "".join(found)

    def until(self, ends: Sequence[str], write: Write) -> Reading[str]:
        """Writes all that comes before the first of `ends`, then takes and returns that one."""
        held = ""
        while held not in ends:
            held += yield from self.take()
            while held and not any(end.startswith(held) for end in ends):
                write(held[0])
                held = held[1:]
        return held

    def skip(self, text: str) -> Reading[None]:
        """Takes everything through `text`, however it is spaced."""
        wanted, seen = "".join(text.split()), ""
        while seen != wanted:
            seen = (seen + (yield from self.take()).strip())[-len(wanted) :]

    def accept(self, choices: Sequence[str], *, after_space: bool = True) -> Reading[bool]:
        """Takes one of the choices if it comes next, and otherwise nothing."""
        space = (yield from self.run(str.isspace)) if after_space and choices else ""
        taken = ""
        while any(choice.startswith(taken) for choice in choices):
            if taken in choices:
                return True
            taken += yield from self.take()
        self.unread.extendleft(reversed(space + taken))
        return False
