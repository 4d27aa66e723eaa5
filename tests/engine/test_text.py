"""Detokenizing a token at a time, and stop strings."""

import functools
import random

import pytest
from tiny_models import EOS, byte_fallback_tokenizer, byte_level_tokenizer

from verikern.engine.text import Detokenizer, StoppingText

WORDS = ["a", " a", " b", " ", "  ", "\n", "xa", "cy", "é", "😀", "😀😀", "語", "\ufffd", "</s>"]


@pytest.fixture(scope="module", params=[byte_level_tokenizer, byte_fallback_tokenizer])
def tokenizer(request):
    return request.param()


def pieces(tokenizer, prompt, tokens, skip=True):
    detokenizer = Detokenizer(functools.partial(tokenizer.decode, skip_special_tokens=skip), prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_an_emoji_over_four_tokens_arrives_whole(tokenizer):
    ids = tokenizer.encode("b😀")
    assert pieces(tokenizer, ids[:-4], ids[-4:]) == ["", "", "", "😀", ""]


def test_the_first_token_keeps_its_leading_space(tokenizer):
    ids = tokenizer.encode("c a")
    assert pieces(tokenizer, ids[:-1], ids[-1:]) == [" a", ""]


def test_a_character_begun_in_the_prompt_is_given_when_complete(tokenizer):
    ids = tokenizer.encode("b語😀c")
    assert "".join(pieces(tokenizer, ids[:-3], ids[-3:])) == "😀c"


@pytest.mark.parametrize("skip", [True, False])
def test_pieces_join_to_the_full_decoding(tokenizer, skip):
    for seed in range(400):
        rng = random.Random(seed)
        prompt, rest = ("".join(rng.choices(WORDS, k=rng.randint(1, n))) for n in (6, 14))
        start = tokenizer.encode(prompt)
        tokens = tokenizer.encode(rest, add_special_tokens=False)[
            rng.randrange(2) * (rest[0] == " ") :
        ]
        before, whole = (
            tokenizer.decode(i, skip_special_tokens=skip) for i in (start, start + tokens)
        )
        assert before + "".join(pieces(tokenizer, start, tokens, skip)) == whole, seed


def test_a_space_survives_a_run_of_skipped_tokens(tokenizer):
    ids = tokenizer.encode("c a")
    assert "".join(pieces(tokenizer, ids[:-1] + [EOS] * 5, ids[-1:])) == " a"


def test_output_that_ends_inside_a_character_keeps_what_came_before_once(tokenizer):
    ids = tokenizer.encode("b\n語😀")
    text = "".join(pieces(tokenizer, ids[:-8], ids[-8:-2]))
    assert text.rstrip("\ufffd") == "\n語"
    assert 1 <= text.count("\ufffd") <= 2


def test_invalid_bytes_join_to_the_full_decoding():
    tokenizer = byte_level_tokenizer()
    for seed in range(300):
        tokens = random.Random(seed).choices(range(len(tokenizer)), k=30)
        whole = tokenizer.decode(tokens, skip_special_tokens=True)
        assert "".join(pieces(tokenizer, tokenizer.encode("b"), tokens)) == whole, seed


@pytest.mark.parametrize("include", [False, True])
def test_text_ends_at_the_first_stop_and_never_takes_back_what_settled(include):
    for seed in range(500):
        rng = random.Random(seed)
        words = ["".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(8)]
        stops, whole = words[:2], "".join(words[2:])
        text, settled = StoppingText(stops, include), []
        for piece in words[2:]:
            if text.append(piece):
                break
            settled.append(text.text[: text.settled()])
        heads = (whole[:end] for end in range(len(whole) + 1))
        expected = next((head for head in heads if head.endswith(tuple(stops))), whole)
        if not include:
            expected = min((expected.removesuffix(stop) for stop in stops), key=len)
        assert text.text == expected, seed
        assert all(map(expected.startswith, settled)), seed


def test_only_what_could_begin_a_stop_is_held_back():
    text = StoppingText(["abc"], include_stop=False)
    for piece, settled in [("xa", 1), ("b", 1), ("y", 4)]:
        assert text.append(piece) is None
        assert text.settled() == settled
