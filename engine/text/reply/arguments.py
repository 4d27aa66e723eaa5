"""Turns a call's arguments into JSON as they arrive. The grammar has made sure of their form."""

import json
import re
from collections.abc import Callable

from .reader import Reader, Reading, Write
from .syntaxes import Pairs

IN_A_WORD = re.compile(r"[A-Za-z0-9_.+$@-]")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_value(reader: Reader, write: Write, quote: str = "") -> Reading[None]:
    """One value of JSON, which may also have bare keys, Python's words, and strings in `quote`."""
    yield from reader.run(str.isspace)
    depth = 0
    while True:
        if quote and (yield from reader.accept([quote], after_space=False)):
            yield from _bare_string(reader, write, [quote])
        elif word := (yield from reader.run(IN_A_WORD.match)):
            is_key = (yield from reader.peek()) == ":"
            write(f'"{word}"' if is_key else PYTHON_WORDS.get(word, word))
        else:
            write(character := (yield from reader.take()))
            if character == '"':
                yield from _rest_of_string(reader, write)
            depth += (character in "[{") - (character in "]}")
        if not depth:
            return


#: For a key: whether its value is a string, or else a function that gives the JSON of its text.
Typing = Callable[[str], bool | Callable[[str], str]]


def read_pairs(reader: Reader, write: Write, pairs: Pairs, typing: Typing) -> Reading[None]:
    yield from reader.skip(pairs.open)
    write("{")
    key_end, _, before_value = pairs.after_key.partition(" ")
    value_ends = pairs.after_value, pairs.after_value.lstrip()
    first = True
    while not (yield from reader.accept([pairs.close.strip()])):
        yield from reader.skip(pairs.between * (not first) + pairs.before_key)
        characters: list[str] = []
        yield from reader.until([key_end], characters.append)
        yield from reader.skip(before_value)
        key = "".join(characters).strip()
        write(f"{', ' * (not first)}{json.dumps(key, ensure_ascii=False)}: ")
        first = False
        if callable(kind := pairs.bare_strings and typing(key)):
            characters.clear()
            yield from reader.until(value_ends, characters.append)
            write(kind("".join(characters)))
        elif kind:
            yield from _bare_string(reader, write, list(value_ends))
        else:
            yield from read_value(reader, write)
            yield from reader.skip(pairs.after_value)
    write("}")


def _bare_string(reader: Reader, write: Write, ends: list[str]) -> Reading[None]:
    write('"')
    yield from reader.until(ends, lambda one: write(json.dumps(one, ensure_ascii=False)[1:-1]))
    write('"')


def _rest_of_string(reader: Reader, write: Write) -> Reading[None]:
    while (yield from reader.until(['"', "\\"], write)) != '"':
        write("\\" + (yield from reader.take()))
    write('"')
