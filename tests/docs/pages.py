"""The manual's pages, and the examples in them.

An example is a `python` block, or a `verikern` or `curl` command in a `sh` block. One is only
parsed, and not run, if its fence says `no-run` after the language.
"""

import re
import shlex
import textwrap
from dataclasses import dataclass
from itertools import dropwhile, groupby
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCE = re.compile(r"^( *)```(\w*)(.*)\n((?s:.*?))^\1```", re.MULTILINE)
_SEPARATORS = {"&&", "||", "|", "&", ";"}


@dataclass(frozen=True)
class Example:
    page: Path
    line: int
    #: "python", "verikern" or "curl".
    kind: str
    #: Python's source, or a command's arguments without its redirections.
    text: str
    runs: bool

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def examples_of(page):
    text = page.read_text(encoding="utf-8")
    for fence in _FENCE.finditer(text):
        language, body = fence[2], textwrap.dedent(fence[4])
        first, runs = text.count("\n", 0, fence.start(4)) + 1, "no-run" not in fence[3]
        if language == "python":
            yield Example(page, first, "python", body, runs)
        elif language in ("sh", "bash"):
            for line in re.finditer(r"(?:.*\\\n)*.+", body):
                number = first + body.count("\n", 0, line.start())
                for program, *words in _commands(line[0].replace("\\\n", " ")):
                    if program in ("verikern", "curl"):
                        yield Example(page, number, program, shlex.join(words), runs)


def prose_of(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def _commands(line):
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    for separator, words in groupby(lexer, _SEPARATORS.__contains__):
        words = list(dropwhile(re.compile(r"\w+=").match, words))
        end = next((i for i, word in enumerate(words) if word in ("<", ">", ">>")), None)
        if words[:end] and not separator:
            yield words[:end]
