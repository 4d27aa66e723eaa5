"""Bad requests get OpenAI's error and a 4xx, and the next request works."""

import json
import socket
import sys

import pytest
from served import CHAT, COMPLETIONS, HELLO, MESSAGES, error_of, serve
from tiny_models import EOS, VOCAB

import verikern
from verikern.cli.main import main
from verikern.engine.loading import model
from verikern.engine.planning.options import Options
from verikern.server import sampling, serving
from verikern.server.body import MAX_BODY_BYTES
from verikern.server.protocols import choices
from verikern.server.settings import Settings

TOOL = {"type": "function", "function": {"name": "f"}}
UNIQUE = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}}}
ON_BOTH = [
    *(({"logit_bias": {str(token): 1}}, "logit_bias") for token in (VOCAB, -1, "x", "9" * 5000)),
    *(({"stop_token_ids": [token]}, "stop_token_ids") for token in (VOCAB, -1)),
    ({"allowed_token_ids": [VOCAB]}, "allowed_token_ids"),
    ({"allowed_token_ids": [EOS], "min_tokens": 1}, "ruled out every token"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"top_p": 10**400}, "top_p"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 511}, "max_model_len=512"),
    ({"seed": 2**64}, "seed"),
    ({"n": choices.MAX_N + 1}, "from 1 to 128"),
    ({"stop": ["a"] * (sampling.MAX_STRINGS + 1)}, "at most 128 items"),
    ({"stop": "a" * (sampling.MAX_STRING_LENGTH + 1)}, "at most 256 characters"),
    ({"bad_words": ["\ud800"]}, "Unicode"),
    ({"logit_bias": dict.fromkeys(range(sampling.MAX_TOKEN_IDS + 1), 1)}, "at most 16384"),
    ({"prompt_logprobs": -1}, "from 0 to 20"),
    ({"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
    ({"stream": "yes"}, "true or false"),
    ({"stream_options": {"other": 1}}, "stream_options.other"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"response_format": {"type": "yaml"}}, "response_format of the type 'yaml'"),
    ({"response_format": {"type": "json_schema"}}, "'schema' in response_format"),
    ({"response_format": {"type": "json_object", "schema": UNIQUE}}, "needs the type json_schema"),
    ({"response_format": UNIQUE | {"type": "text"}}, "needs the type json_schema"),
    ({"response_format": UNIQUE}, "uniqueItems"),
    ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "both"),
    ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    ({"guided_regex": "a+"}, "guided_regex is not supported; did you mean structured_outputs?"),
    ({"repeat_penalty": 1.1}, "did you mean repetition_penalty?"),
    ({"num_predict": 5}, "did you mean max_tokens?"),
    ({"detokenize": False}, "detokenize"),
    ({"temprature": 0}, "temprature is not supported; did you mean temperature?"),
]
ON_COMPLETIONS = [
    *(({"prompt": prompt}, "prompt") for prompt in (None, 5, "", [], [[]], {}, ["a", 1], [1, "a"])),
    *(({"prompt": [1, token]}, "from 0 to 299") for token in (VOCAB, -1, 1.0, True)),
    ({"prompt": "z" * 600}, "too long"),
    ({"prompt": ["a"] * 9, "n": 128}, "at most 1024"),
    ({"prompt": ["a"] * 8, "n": 128, "stop_token_ids": [1] * 16384}, "too large"),
    ({"prompt": [[5] * 400] * 4, "n": 128, "echo": True, "logprobs": 20}, "too large"),
    ({"n": 128, "logprobs": 20, "max_tokens": 500}, "too large"),
    ({"user": 5}, "user must be a string"),
    ({"logprobs": 21}, "from 0 to 20"),
    ({"tools": [TOOL]}, "tools is not supported"),
    ({"suffix": "b"}, "suffix"),
    ({"best_of": 2}, "best_of"),
]
ON_CHAT = [
    *(
        ({"messages": m}, "message")
        for m in (None, "a", [], [5], [{"role": "user"}], [{"role": []}])
    ),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ({"messages": [{"role": "assistant", "function_call": TOOL}]}, "use tool_calls"),
    ({"tools": [TOOL]}, "cannot call tools"),
    ({"functions": [TOOL]}, "did you mean tools?"),
    ({"reasoning_effort": "some"}, "reasoning_effort must be"),
    ({"top_logprobs": 2}, "needs logprobs"),
    *(({"max_completion_tokens": count}, "max_completion_tokens") for count in (0, 500)),
    ({"min_tokens": 500}, "min_tokens=500"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set chat_template"),
    ({"chat_template_kwargs": {"tools": [TOOL]}}, "may not set tools"),
]
VALID = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": HELLO}}


@pytest.fixture(scope="module")
def http(tiny):
    with serve(tiny("dense")) as client:
        yield client


@pytest.mark.parametrize(("route", "own"), [(COMPLETIONS, ON_COMPLETIONS), (CHAT, ON_CHAT)])
def test_a_bad_field_is_named(http, route, own):
    for change, words in ON_BOTH + own:
        error = error_of(http.post(route, content=json.dumps(VALID[route] | change)), 400)
        assert words in error["message"] and error["type"] == "invalid_request_error"
    assert http.answer(route, **VALID[route], max_tokens=1)["usage"]["completion_tokens"] == 1
    http.wait_until_idle()


@pytest.mark.parametrize("route", VALID)
def test_no_value_of_any_field_gives_a_5xx(http, route):
    names = {name for change, _ in ON_BOTH + ON_COMPLETIONS + ON_CHAT for name in change}
    for name in sorted(names | {"echo", "model", "max_completion_tokens", "logprobs_mode"}):
        for value in (True, -1, 1e308, "\ud800", [[None]], {"1": {}}):
            body = VALID[route] | {"max_tokens": 1, name: value}
            assert http.post(route, content=json.dumps(body)).status_code < 500, body


def test_values_that_ask_for_nothing_are_accepted(http):
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}}
    harmless = {"store": True, "keep_alive": "5m", "cache_prompt": False, "user": "u", "stop": None}
    asked = {"messages": HELLO, "seed": 1, "max_tokens": 9}
    plain = http.answer(CHAT, **asked)["choices"]
    assert http.answer(CHAT, **asked, **neutral, **harmless)["choices"] == plain


def test_a_refusal_is_logged_without_its_text(http, caplog):
    secret = "my secret"
    for route, body in (
        (CHAT, {"messages": [{"role": "user", "content": secret}], "repeat_penalty": 2}),
        (CHAT, {"messages": HELLO, "temperature": secret}),
        (CHAT, {"messages": HELLO, f"{secret}\n": 1}),
        (COMPLETIONS, {"prompt": secret * 99}),
        (MESSAGES, {"model": secret}),
        (f"/v1/embeddings?input={secret}", {}),
    ):
        http.post(route, json=body)
    assert [line.replace(" from 127.0.0.1", "") for line in caplog.messages] == [
        "Refused POST /v1/chat/completions: 400 unsupported_parameter (repeat_penalty)",
        "Refused POST /v1/chat/completions: 400 Bad Request (temperature)",
        "Refused POST /v1/chat/completions: 400 unsupported_parameter (?)",
        "Refused POST /v1/completions: 400 context_length_exceeded",
        "Refused POST /v1/messages: 404 model_not_found (model)",
        "Refused POST /v1/embeddings: 404 Not Found",
    ]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xff\xff", b"[" * 100_000, b"1" * 5000], ids=len
)
def test_a_body_that_is_no_json_object(http, body):
    assert "JSON" in error_of(http.post(COMPLETIONS, content=body), 400)["message"]


def test_a_large_body_is_refused_with_or_without_its_length(http):
    with http.begin({}, length=MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunks = iter([b" " * MAX_BODY_BYTES, b"{}"])
    assert "8,388,608" in error_of(http.post(COMPLETIONS, content=chunks), 413)["message"]


def test_unknown_routes_and_methods(http):
    error_of(http.post("/v1/embeddings"), 404)
    error_of(http.get("/v1/models/other"), 404)
    error_of(http.get(COMPLETIONS), 405)
    assert http.head("/health").status_code == 200


def test_the_api_key_guards_v1(tiny):
    with serve(tiny("dense"), api_keys=["other", "sésame"]) as http:
        for wrong in (b"", b"Bearer", b"Bearer s\xff", "Basic sésame".encode()):
            for method, route in (("GET", "/v1/models"), ("POST", COMPLETIONS), ("POST", CHAT)):
                response = http.request(method, route, headers={"Authorization": wrong})
                assert error_of(response, 401)["code"] == "invalid_api_key"
        right = {"Authorization": "Bearer sésame".encode()}
        assert http.post(COMPLETIONS, json={"prompt": "a"}, headers=right).status_code == 200
        assert http.get("/health").status_code == http.get("/metrics").status_code == 200


@pytest.fixture
def refusal(tiny, capsys, monkeypatch):
    monkeypatch.setattr(model, "load_decoder", lambda *_: pytest.fail("the weights were loaded"))

    def run(*flags):
        assert main(["serve", str(tiny("dense")), "--port=0", *flags]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    return run


def test_bad_flags_are_refused_before_the_weights_load(refusal, monkeypatch):
    for flag in (
        "port=65536",
        "api-key=",
        "shutdown-timeout=nan",
        "max-queued-requests=-1",
        "allowed-origins=localhost",
    ):
        assert flag.partition("=")[0].replace("-", "_") in refusal(f"--{flag}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot serve on 127.0.0.1 port {port}" in refusal(f"--port={port}")
    for key, words in (
        ("", "must not be empty"),
        ("k\n\nl", "must not be empty"),
        (" k", "must be"),
    ):
        monkeypatch.setenv("VERIKERN_API_KEY", key)
        assert f"api_key {words}" in refusal()


def test_a_port_that_was_taken_during_the_load_is_named(tiny):
    engine = model.Model(tiny("dense"), Options()).load()
    with serving.bind(Settings(served_model_name="m", port=0)) as first:
        settings = Settings(served_model_name="m", port=first.getsockname()[1])
        named = pytest.raises(OSError, match=f"cannot serve on 127.0.0.1 port {settings.port}")
        with named, serving.bind(settings) as second:
            first.listen()
            serving.Server(engine, settings, second)


def test_a_missing_extra_is_named(refusal, monkeypatch):
    monkeypatch.delattr(verikern.server, "serving")
    monkeypatch.delitem(sys.modules, "verikern.server.serving")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn; install it with: pip install 'verikern[serve]'" in refusal()
