import random
import textwrap

import pytest

from verikern.cli.wrapping import wrapped


@pytest.mark.parametrize("seed", range(20))
def test_lines_break_as_textwrap_breaks_them_however_the_text_arrives(seed):
    rng = random.Random(seed)
    lines = [" ".join("x" * rng.randint(1, 12) for _ in range(30)) for _ in range(3)]
    text, width = "\n".join(lines), rng.randint(12, 80)
    cuts = sorted(rng.choices(range(len(text)), k=200))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert "".join(wrapped(pieces, width)) == "\n".join(textwrap.fill(x, width) for x in lines)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("```\n  a = b + c + d\n```\naaaa bbbb cc ", "```\n  a = b + c + d\n```\naaaa bbbb\ncc "),
        ("一二三四 abc", "一二三四\nabc"),
        ("\ta bc", "\ta\nbc"),
        ("a" * 52 + " b", "a" * 52 + " b"),
    ],
)
def test_code_wide_characters_tabs_and_long_words(text, shown):
    assert "".join(wrapped(text, 10)) == shown


@pytest.mark.parametrize("character", ["a", " ", "一"])
def test_little_is_held_back(character):
    pieces = iter(character * 1000)
    next(wrapped(pieces, 80))
    assert len(list(pieces)) > 700
