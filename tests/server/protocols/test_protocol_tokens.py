"""/tokenize and /detokenize."""

import pytest
from scripted_models import WEATHER
from served import CHAT, COMPLETIONS, HELLO, error_of, serve
from tiny_models import BOS, VOCAB

from verikern.server.protocols import tokens


@pytest.fixture(scope="module")
def plain(tiny):
    with serve(tiny("dense")) as client:
        yield client


def test_a_prompt_has_a_completions_tokens_and_they_spell_it(plain):
    text = "xa é\n😀</s>"
    (choice,) = plain.answer(COMPLETIONS, prompt=text, return_token_ids=True)["choices"]
    ids = choice["prompt_token_ids"]
    expected = {"count": len(ids), "max_model_len": 512, "tokens": ids, "token_strs": None}
    assert plain.answer("/tokenize", prompt=text) == expected
    bare = plain.answer("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert [BOS, *bare["tokens"]] == ids and bare["token_strs"][-1] == "</s>"
    assert plain.answer("/detokenize", tokens=bare["tokens"]) == {"prompt": text}
    assert plain.answer("/tokenize", prompt="")["tokens"] == [BOS]
    assert plain.answer("/detokenize", tokens=[]) == {"prompt": ""}


def test_messages_have_a_chats_tokens(http):
    asked = {"messages": HELLO, "tools": [WEATHER], "reasoning_effort": "none"}
    reply = http.answer(CHAT, **asked, max_tokens=1, return_token_ids=True)
    assert http.answer("/tokenize", **asked)["tokens"] == reply["prompt_token_ids"]


def test_their_limit_is_beyond_the_context(plain, monkeypatch):
    monkeypatch.setattr(tokens, "BEYOND_THE_CONTEXT", 488)
    ids = plain.answer("/tokenize", prompt="z" * 900)["tokens"]
    assert plain.answer("/detokenize", tokens=ids[1:]) == {"prompt": "z" * 900}
    for route, body in (
        ("/tokenize", {"prompt": "z" * 1001}),
        ("/detokenize", {"tokens": ids * 2}),
    ):
        assert "1,000 tokens" in error_of(plain.post(route, json=body), 400)["message"]


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/tokenize", {}, "a prompt or messages"),
        ("/tokenize", {"content": "a"}, "did you mean prompt?"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt is not supported"),
        ("/detokenize", {}, "tokens is required"),
        ("/detokenize", {"tokens": [VOCAB]}, "from 0 to 299"),
    ],
)
def test_refusals(plain, route, body, words):
    assert words in error_of(plain.post(route, json=body), 400)["message"]
