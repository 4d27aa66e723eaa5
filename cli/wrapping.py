"""Breaks text between words as it streams, where a terminal would break it anywhere."""

import re
from collections.abc import Iterable, Iterator

#: Scripts from U+2E80 on, such as Chinese, may break at any character.
_WORD = re.compile(r"\n|[ \t]{0,200}(?:[^ \t\n\u2e80-\U0010ffff]{1,40}|[^ \t\n])|[ \t]{1,200}")


def wrapped(pieces: Iterable[str], width: int) -> Iterator[str]:
    """Code between fences keeps its lines, so that it can be copied."""
    column, in_code, line_begun = 0, False, False
    for word in _words(pieces):
        in_code ^= not line_begun and word.lstrip().startswith("```")
        line_begun = word != "\n"
        spaced = word[0] in " \t" and word.strip()
        if spaced and column and not in_code and _after(column, word) > width:
            column, word = 0, "\n" + word.lstrip()
        column = _after(column, word.lstrip("\n")) if line_begun else 0
        column = (column - 1) % width + 1 if column else 0  # the terminal broke what we did not
        yield word


def _words(pieces: Iterable[str]) -> Iterator[str]:
    """Each with the spaces before it. The last waits, as the next piece may carry it on."""
    held = ""
    for piece in pieces:
        *whole, held = _WORD.findall(held + piece) or [""]
        yield from whole
    if held:
        yield held


def _after(column: int, word: str) -> int:
    from prompt_toolkit.utils import get_cwidth  # slow, and only a terminal needs it

    return get_cwidth((" " * column + word).expandtabs())
