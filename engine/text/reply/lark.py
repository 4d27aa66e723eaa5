"""A Lark grammar in the making, with the pieces that every syntax needs."""

import itertools
import re
from collections.abc import Collection, Sequence

from ....registry import UnsupportedError
from ..grammar import literal
from .marks import Marks

ANYTHING = "/(?s:.*)/"
SPACE = r"/[ \t\n]{1,16}/"
_MOST_CHARACTERS = 1 << 22


class Exact(str):
    """Among the parts of `Lark.text`, one that has no marks and no optional whitespace."""


class Lark:
    """Its lexer is greedy and never goes back, so each run of text is made one lexeme."""

    def __init__(self, marks: Marks) -> None:
        self.marks = marks
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()
        self._size = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._size += len(body)
        if self._size > _MOST_CHARACTERS:
            raise UnsupportedError("the tools' schemas are too large to hold a reply to")

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def lexeme(self, body: str) -> str:
        return self._named("T", body)

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it can, and then wins over any that could go on."""
        return self._named("lazy", self.lexeme(body))

    def text(self, *parts: str) -> str:
        """Strings of a syntax, one after another."""
        items: list[str] = []
        for part in filter(None, parts):
            if isinstance(part, Exact):
                items.append(literal(part))
                continue
            for piece in filter(None, re.split(r"(\s+|[\ud800-\udfff])", self.marks.coded(part))):
                items.append(f"{SPACE}?" if piece.isspace() else self._piece(piece))
        runs = itertools.groupby(items, lambda item: item.startswith("<["))
        return " ".join(
            " ".join(run) if tokens else self.lexeme(" ".join(run)) for tokens, run in runs
        )

    def tag(self, text: str) -> str:
        """A string of a syntax that the parser matches exactly."""
        return " ".join(map(self._piece, self._pieces(text)))

    def token(self, tag: str) -> int | None:
        """The one that a tag begins with, if it does."""
        return self.marks.ids.get(self.marks.coded(tag)[0])

    def _pieces(self, text: str) -> list[str]:
        return list(filter(None, re.split(r"([\ud800-\udfff])", self.marks.coded(text))))

    def _piece(self, piece: str) -> str:
        return f"<[{self.marks.ids[piece]}]>" if piece in self.marks.ids else literal(piece)

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}{next(self._numbers)}"
            self.define(f"{name}[lazy]" if kind == "lazy" else name, body)
        return self._names[kind, body]


def either(choices: Sequence[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


def containing(texts: Sequence[str]) -> str:
    return f"({ANYTHING} {either(list(map(literal, texts)))} {ANYTHING})"


def any_token(ids: Collection[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(ids)), lambda one: one[1] - one[0])
    spans = ([id for _, id in run] for _, run in runs)
    return f"<[{','.join(f'{span[0]}-{span[-1]}' for span in spans)}]>"
