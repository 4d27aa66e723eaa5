"""Readers for the flags whose values are more than a plain number or a string."""

import json
import re
from argparse import ArgumentTypeError
from fractions import Fraction


def count(text: str) -> int:
    """As in vLLM, k, m, g and t are powers of 1,000, and their capitals are powers of 1,024."""
    if not (found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kmgtKMGT])", text)):
        return int(text)
    number, unit = found.groups()
    base = 1024 if unit.isupper() else 1000
    return int(Fraction(number) * base ** ("kmgt".index(unit.lower()) + 1))


def length(text: str) -> int | None:
    return None if text == "auto" else count(text)


def origins(text: str) -> list[str]:
    try:
        each = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    except ValueError:
        each = [None]
    if not all(isinstance(origin, str) and origin.strip() for origin in each):
        raise ArgumentTypeError(f"{text!r} is not a list of origins, such as http://localhost:3000")
    return [origin.strip() for origin in each]


def shard(text: str) -> tuple[int, int]:
    place, _, total = text.partition("/")
    if not (place.isdecimal() and total.isdecimal() and 1 <= int(place) <= int(total)):
        raise ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 2/8")
    return int(place), int(total)


def speculation(text: str) -> object:
    return json.loads(text) if text.lstrip().startswith("{") else None if text == "none" else text
