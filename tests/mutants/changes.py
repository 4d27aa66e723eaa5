"""Mechanical changes to one line of C++ or Python. They rely on the formatters' spacing."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

_OPERATORS = {"+": "-", "-": "+", "*": "+", "/": "*", "//": "*", "%": "*", "<<": ">>", ">>": "<<"}
_OPERATORS |= {"&": "|", "|": "&", "^": "|", "&&": "||", "||": "&&", "and": "or", "or": "and"}
_OPERATORS |= {"==": "!=", "!=": "==", "+=": "-=", "-=": "+=", "*=": "+=", "|=": "&="}
_BOUNDS = {"<": "<=", "<=": "<", ">": ">=", ">=": ">"}
_EXTREMES = {"min": "max", "max": "min"}


def _spaced(table):
    return rf"(?<=\S )(?:{'|'.join(map(re.escape, table))})(?= )", table.get


def _other_number(text):
    if re.fullmatch(r"\d+|0x[\dA-F]+", text):
        return str(int(text, 0) + 1)
    return f"({text} + 1)" if re.fullmatch(r"0\.0*f?", text) else f"({text} * 2)"


#: A kind of change, the text that it applies to, and what it makes of that.
_RULES = [
    ("operator", *_spaced(_OPERATORS)),
    ("operator", r"\b(?:min|max)(?=(?:imum)?\()", _EXTREMES.get),
    ("bound", *_spaced(_BOUNDS)),
    ("constant", r"(?<![\w.])\d(?:[\w.]|(?<=[ep])-)*", _other_number),
    ("index", r"(?<=[\w\])]\[)[a-z][^\[\]:,]*(?=\])", "{} + 1".format),
    ("index", r"(?<=tl\.load\()\w+|(?<=tl\.store\()\w+", "{} + 1".format),
]
#: A whole statement on one line, which declares nothing.
_CPP_STATEMENT = r"^ +(?!return|using|static|typedef)((?:if \(|[\w:.*\[\]>-]+(?:\(| \S?= )).*;)$"
_PYTHON_STATEMENT = r"^ +([\w.]+\(.*\)|\w+ \S{1,2}= .*[^(]|(\w+) = .*\b\2\b.*[^(])$"
#: Such lines only tune the speed, or only check the types.
_LEFT_ALONE = re.compile(r"prefetch|ahead|fetched|\blead\b|static_assert|\basm\b|^\s*#")


@dataclass(frozen=True)
class Change:
    file: Path
    line: int
    start: int
    end: int
    new: str
    kind: str

    def applied(self):
        lines = self.file.read_text().split("\n")
        line = lines[self.line - 1]
        lines[self.line - 1] = line[: self.start] + self.new + line[self.end :]
        return "\n".join(lines)

    def __str__(self):
        line = self.file.read_text().split("\n")[self.line - 1]
        shown = (
            f"{line[: self.start]}«{line[self.start : self.end]} → {self.new}»{line[self.end :]}"
        )
        return f"{self.file.parent.name}/{self.file.name}:{self.line}: {shown.strip()}"


def changes_in(file, numbers):
    """Every change to the lines with these numbers."""
    lines, python = file.read_text().split("\n"), file.suffix == ".py"
    for number in sorted(numbers):
        code = lines[number - 1].partition("#" if python else "//")[0].rstrip()
        if _LEFT_ALONE.search(code):
            continue
        for kind, pattern, replace in _RULES:
            for found in re.finditer(pattern, code):
                yield Change(file, number, *found.span(), replace(found[0]), kind)
        if found := re.match(_PYTHON_STATEMENT if python else _CPP_STATEMENT, code):
            yield Change(file, number, *found.span(1), "pass" if python else "{}", "dropped")


def candidates(changes, seed, count, index):
    """Those of the index-th of `count` equal runs of the source, in a seeded order.

    So a sample is spread over every file by its size. Each kind that a run has is as likely first.
    """
    own = changes[len(changes) * index // count : len(changes) * (index + 1) // count]
    rng = random.Random(f"{seed} {index}")
    kinds = [change.kind for change in own]
    return sorted(own, key=lambda change: rng.expovariate(1) * kinds.count(change.kind))
