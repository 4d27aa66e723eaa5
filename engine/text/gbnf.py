"""Translates GBNF, the EBNF dialect of llama.cpp and xgrammar, into Lark."""

import json
import re
from collections import defaultdict

_PIECE = re.compile(
    r"""(?P<skipped>\s+|\#.*)
    | (?P<head>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<text>(?:\\.|[^"\\\n])*)"
    | \[(?P<set>(?:\\.|[^\]\\\n])*)\]
    | (?P<operator>[()|*+?.]|\{\s*\d+\s*(?:,\s*+\d*\s*)?\})
    | (?P<other>.{1,20})""",
    re.VERBOSE,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}

#: A rule's pieces, each a group of `_PIECE` with its text.
Rule = list[tuple[str, str]]


def is_gbnf(text: str) -> bool:
    first = next((p for p in _PIECE.finditer(text) if p.lastgroup != "skipped"), None)
    return first is not None and first.lastgroup == "head"


def to_lark(text: str) -> str:
    """A rule that leads to no recursion becomes a terminal, which llguidance follows fastest."""
    rules = _rules(text)
    terminals = _not_recursive(rules)
    names = {name: f"{'T' if name in terminals else 'r'}{i}" for i, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]
    for name, rule in rules.items():
        body, last = [], "|"
        for kind, piece in [*rule, ("operator", ")")]:
            lark = names[piece] if kind == "name" else _lark(kind, piece)
            body += ['""', lark] if last in ("|", "(") and lark in ("|", ")") else [lark]
            last = lark
        lines.append(f"{names[name]}: {' '.join(body[:-1])}  // {name}")
    return "\n".join(lines)


def _rules(text: str) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    rule: Rule = []
    for piece in _PIECE.finditer(text):
        kind = str(piece.lastgroup)
        if kind == "other":
            line = text.count("\n", 0, piece.start()) + 1
            raise ValueError(f"cannot read {piece[0]!r} in line {line}")
        if kind == "head":
            if piece[kind] in rules:
                raise ValueError(f"the rule {piece[kind]!r:.60} is defined twice")
            rule = rules[piece[kind]] = []
        elif kind != "skipped":
            rule.append((kind, piece[kind]))
    for name in ["root", *(name for rule in rules.values() for name in _used(rule))]:
        if name not in rules:
            raise ValueError(f"there is no rule {name!r:.60}")
    return rules


def _used(rule: Rule) -> set[str]:
    return {piece for kind, piece in rule if kind == "name"}


def _not_recursive(rules: dict[str, Rule]) -> set[str]:
    unsettled = {name: _used(rule) for name, rule in rules.items()}
    users = defaultdict(list)
    for name, used in unsettled.items():
        for other in used:
            users[other].append(name)
    settled = [name for name, used in unsettled.items() if not used]
    for name in settled:  # it grows
        for user in users[name]:
            unsettled[user].remove(name)
            if not unsettled[user]:
                settled.append(user)
    return set(settled)


def _lark(kind: str, piece: str) -> str:
    if kind == "operator":
        return "/(?s:.)/" if piece == "." else "".join(piece.split())
    characters = _CHARACTER.findall(piece)
    if kind == "text":
        return json.dumps("".join(map(_unescaped, characters)))
    # Rust's sets have operators, such as && and --, that GBNF's lack.
    members, i = [], int(piece.startswith("^"))
    while i < len(characters):
        is_range = characters[i + 1 : i + 2] == ["-"] and i + 2 < len(characters)
        ends = characters[i : i + 3 : 2] if is_range else [characters[i]]
        members.append("-".join(f"\\x{{{ord(_unescaped(end)):x}}}" for end in ends))
        i += 3 if is_range else 1
    return "/(?s:.)/" if piece == "^" else f"/[{'^' * piece.startswith('^')}{''.join(members)}]/"


def _unescaped(character: str) -> str:
    if len(character) > 2:
        return chr(int(character[2:], 16))
    if len(character) == 2 and character[1].isalnum():
        if character[1] not in _ESCAPES:
            raise ValueError(f"there is no escape {character}")
        return _ESCAPES[character[1]]
    return character[-1]
