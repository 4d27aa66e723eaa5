"""What holds in every protocol: the key, the limits, the cache's scope, and how a stream fails."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from served import CHAT, HELLO, LONG, MESSAGES, RESPONSES, serve

from verikern.server import exchange
from verikern.server.body import MAX_BODY_BYTES

COUNT = f"{MESSAGES}/count_tokens"
BRIEF = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    RESPONSES: {"input": HELLO, "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    COUNT: {"messages": HELLO},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}
TEXT = [{"type": "text", "text": "a"}]
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
#: Each has every kind of field that its route reads.
RICH = {
    CHAT: {
        "messages": [
            {"role": "assistant", "content": TEXT, "reasoning": "a", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "a"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "parallel_tool_calls": True,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": FORMAT},
    },
    RESPONSES: {
        "instructions": "a",
        "input": [
            {"type": "message", "role": "user", "content": TEXT},
            {"type": "reasoning", "content": TEXT},
            {
                "type": "function_call",
                "call_id": "1",
                "name": "f",
                "namespace": "n",
                "arguments": "{}",
            },
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}],
        "tool_choice": {"type": "function", "name": "f", "namespace": "n"},
        "text": {"format": FORMAT},
        "reasoning": {"effort": "low"},
        "include": ["a"],
        "metadata": {"a": "b"},
    },
    MESSAGES: {
        "system": TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}],
            },
        ],
        "tools": [{"name": "f", "input_schema": {}, "input_examples": [{}]}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "output_config": {"effort": "low", "format": FORMAT},
        "metadata": {"user_id": "a"},
        "stop_sequences": ["a"],
    },
}


def places(value, path=()):
    inner = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, item in inner:
        yield *path, key
        yield from places(item, (*path, key))


@pytest.mark.slow
@pytest.mark.parametrize("route", RICH)
def test_no_value_anywhere_gives_a_5xx(http, say, route):
    say(calls=[("f", {})])
    rich = json.loads(json.dumps(BRIEF[route] | RICH[route]))
    http.answer(route, **rich)
    for *path, last in places(rich):
        for value in (None, True, -1, float("inf"), "\ud800", "", [], [[None]], {}, {"type": {}}):
            holder = body = copy.deepcopy(rich)
            for key in path:
                holder = holder[key]
            holder[last] = value
            assert http.post(route, content=json.dumps(body)).status_code < 500, body


def test_the_key_goes_in_either_header_and_scopes_the_cache(scripted):
    with serve(scripted, api_keys=["a", "b"]) as http:
        for route, body in BRIEF.items():
            for headers, status in (
                ({}, 401),
                ({"x-api-key": "c"}, 401),
                ({"Authorization": "Bearer a"}, 200),
                ({"x-api-key": "b", "Authorization": "Bearer c"}, 200),
            ):
                assert http.post(route, json=body, headers=headers).status_code == status
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic.Anthropic(base_url=http.server.url, api_key="c").messages.create(
                model="m", **BRIEF[MESSAGES]
            )
        turns = [{"role": "user", "content": "z" * 99}]

        def cached(key, route, **more):
            body = BRIEF[route] | {"input" if route == RESPONSES else "messages": turns} | more
            usage = http.post(route, json=body, headers={"x-api-key": key}).json()["usage"]
            return bool(
                usage.get("cache_read_input_tokens")
                or usage.get("input_tokens_details", {}).get("cached_tokens")
            )

        assert [cached("a", MESSAGES), cached("b", RESPONSES), cached("a", RESPONSES)] == [
            False,
            False,
            True,
        ]
        assert not cached("a", MESSAGES, metadata={"user_id": "u"})
        assert cached("a", RESPONSES, user="u") and not cached("a", RESPONSES, user="v")


def test_the_limits_hold_on_every_route(scripted):
    with serve(scripted, max_num_seqs=1, max_queued_requests=0) as http:
        for route in BRIEF:
            assert http.post(route, content=iter([b" " * MAX_BODY_BYTES, b"{}"])).status_code == 413
        http.gate.clear()
        with http.begin(LONG):
            http.wait_until_holding(1)
            for route, body in BRIEF.items():
                response = http.post(route, json=body)
                assert (response.status_code, response.headers["retry-after"]) == (429, "1")
                assert response.json()["error"]["type"] == "rate_limit_error"


@pytest.mark.parametrize(
    ("route", "beat"), [(RESPONSES, "response.in_progress"), (MESSAGES, "ping")]
)
def test_a_waiting_stream_shows_signs_of_life(http, monkeypatch, route, beat):
    monkeypatch.setattr(exchange, "_HEARTBEAT_SECONDS", 0.01)
    http.gate.clear()
    with http.stream("POST", route, json=BRIEF[route] | {"stream": True}) as response:
        beats = (line for line in response.iter_lines() if line == f"event: {beat}")
        assert all(next(beats) for _ in range(3))
        assert http.metric("num_requests_running") + http.metric("num_requests_waiting") == 1
    http.gate.set()
    http.wait_until_idle()


def test_a_stream_that_fails_says_so_in_its_own_protocol(scripted):
    with serve(scripted, shutdown_timeout=0) as http, ThreadPoolExecutor(2) as pool:
        http.gate.clear()
        streams = [pool.submit(http.named_events, r, **BRIEF[r]) for r in (RESPONSES, MESSAGES)]
        http.wait_until_holding(2)
        http.server.stop()
        failed, error = (stream.result()[-1] for stream in streams)
    message = "the server is shutting down"
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"] == {"code": "server_error", "message": message}
    assert error == {"type": "error", "error": {"type": "api_error", "message": message}}
