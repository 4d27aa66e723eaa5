"""One client can neither hurt nor observe another."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from served import CHAT, COMPLETIONS, HELLO, LONG, PATIENCE, error_of, serve, wait_for
from tiny_models import copy, random_ids

from verikern.engine.text import prompts
from verikern.engine.text.matcher import Grammars
from verikern.engine.text.tokenizer import Tokenizer
from verikern.server import body, clients, prepare

SECRET = {"prompt": random_ids(100), "max_tokens": 1}


@pytest.fixture
def http(tiny):
    with serve(tiny("dense")) as client:
        yield client


def cached(client, headers=None, **fields):
    response = client.post(COMPLETIONS, json=SECRET | fields, headers=headers)
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def elsewhere(http):
    """A client with another loopback address."""
    transport = httpx.HTTPTransport(local_address="127.0.0.2", verify=False)
    return httpx.Client(base_url=http.base_url, transport=transport, timeout=PATIENCE)


def test_the_cache_is_scoped_by_address_and_then_by_each_label(http):
    labels = [{}, {"user": "a"}, {"user": "b"}, {"safety_identifier": "a"}, {"cache_salt": "a"}]
    with elsewhere(http) as other:
        for expected in (0, 96):
            assert [cached(http, **label) for label in labels] == [expected] * len(labels)
            assert cached(http, {"X-Forwarded-For": "127.0.0.2"}) == expected
            assert cached(other) == expected


def test_the_cache_is_scoped_by_key_from_any_address(tiny):
    one, two = ({"Authorization": f"Bearer {key}"} for key in "ab")
    with serve(tiny("dense"), api_keys=["a", "b"]) as http, elsewhere(http) as other:
        assert [cached(http, one), cached(http, two), cached(other, one)] == [0, 0, 96]


@pytest.mark.parametrize(
    "hog", [{"prompt": ["a", "b"], "n": 128, "max_tokens": 100}, {"prompt": random_ids(500)}]
)
def test_one_token_is_answered_in_the_next_steps(tiny, hog):
    with serve(tiny("dense"), max_num_batched_tokens=16) as http, ThreadPoolExecutor(1) as pool:
        steps = []
        http.engine.observers.append(lambda step: steps.append([s.max_length for s in step.drew]))
        http.gate.clear()
        with http.begin({"ignore_eos": True, "max_tokens": 9} | hog):
            http.wait_until_holding(256 if "n" in hog else 1)
            answer = pool.submit(http.answer, prompt=[5, 6], max_tokens=1)
            http.wait_until_holding(257 if "n" in hog else 2)
            http.gate.set()
            answer.result()
        wait_for(lambda: any(3 in step for step in steps))
        assert any(3 in step for step in steps[:3])


def test_a_client_that_fills_its_queue_leaves_room_for_others(tiny):
    with serve(tiny("dense"), max_num_seqs=2, max_queued_requests=0) as http:
        http.gate.clear()
        with http.begin(LONG | {"n": 3}), elsewhere(http) as other, ThreadPoolExecutor(1) as pool:
            http.wait_until_holding(3)
            error_of(http.post(COMPLETIONS, json=SECRET), 429)
            answer = pool.submit(cached, other)
            http.wait_until_holding(4)
            http.gate.set()
            assert answer.result() == 0


def test_refusing_a_long_prompt_tokenizes_little_of_it(tiny, tmp_path, monkeypatch):
    lengths, encode = [], Tokenizer.encode

    def counted(tokenizer, text, **options):
        lengths.append(len(text))
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    text = "z " * 500_000
    with serve(copy(tiny("dense"), tmp_path, max_position_embeddings=8192)) as http:
        chat = {"messages": [{"role": "user", "content": text}]}
        for route, given in ((COMPLETIONS, {"prompt": text}), (CHAT, chat)):
            assert "too long" in error_of(http.post(route, json=given), 400)["message"]
    assert sum(lengths) < 3 * prompts._PART


def test_tokenizing_stops_when_the_client_leaves(http, monkeypatch):
    calls, go_on, encode = [], threading.Event(), Tokenizer.encode

    def held(tokenizer, text, **options):
        calls.append(text)
        assert go_on.wait(PATIENCE)
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", held)
    monkeypatch.setattr(prepare, "_SIZE_AT_ONCE", 1)
    with http.begin({"prompt": ["a"] * 100}):
        wait_for(lambda: calls)
    wait_for(lambda: not http.server._http.server_state.tasks)
    go_on.set()
    http.answer(prompt="b", max_tokens=1)
    assert calls == ["a", "b"]


def test_json_of_too_many_parts_is_refused_unparsed(http, monkeypatch):
    text = '[{"\\' * body.MAX_PARTS
    assert http.answer(prompt="a", max_tokens=1, metadata={"text": text})["choices"]
    content = json.dumps({"prompt": "a", "metadata": [[]] * 1_000_000})
    monkeypatch.setattr(body, "json", None)
    assert "131,072" in error_of(http.post(COMPLETIONS, content=content), 400)["message"]


def test_a_length_that_was_not_chosen_is_cut_to_the_size_limit(http, monkeypatch):
    monkeypatch.setattr(prepare, "MAX_SIZE", 16_000)
    chat = {"messages": HELLO, "logprobs": True, "top_logprobs": 5, "ignore_eos": True}
    assert http.answer(CHAT, **chat)["usage"]["completion_tokens"] == 10
    error = error_of(http.post(CHAT, json=chat | {"max_tokens": 170}), 400)
    assert "too large" in error["message"]


def test_the_models_sampling_defaults_fill_what_a_request_leaves_out(tiny, tmp_path):
    folder = copy(tiny("dense"), tmp_path)
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 20}')
    with serve(folder) as http:

        def tokens(route, **given):
            reply = http.answer(route, **given, ignore_eos=True, return_token_ids=True)
            return reply["choices"][0]["token_ids"]

        for route, given in ((COMPLETIONS, {"prompt": "a"}), (CHAT, {"messages": HELLO})):
            greedy = tokens(route, **given, temperature=0, max_tokens=20)
            assert tokens(route, **given) == greedy != tokens(route, **given, top_k=0, seed=1)


def test_the_logprobs_that_are_to_come_count_against_their_client(http, monkeypatch):
    monkeypatch.setattr(clients, "MAX_SIZE", 100_000)
    http.gate.clear()
    with http.begin(LONG | {"logprobs": 20}):
        http.wait_until_holding(1)
        error_of(http.post(COMPLETIONS, json=SECRET), 429)


def test_an_echo_counts_for_each_choice(http, monkeypatch):
    monkeypatch.setattr(prepare, "MAX_SIZE", 1000)
    asked = {"prompt": "</s>" * 100, "n": 4, "max_tokens": 1}
    assert http.answer(**asked)["choices"]
    error_of(http.post(COMPLETIONS, json=asked | {"echo": True}), 400)


def test_small_bodies_of_unknown_length_take_little_room(http):
    def post(_):
        content = iter([b'{"prompt": "a", "max_tokens": 1}'])
        return http.post(COMPLETIONS, content=content).status_code

    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(post, range(32))) == {200}


def test_one_clients_queue_of_reading_does_not_fill_the_threads(http, monkeypatch):
    go_on, encode = threading.Event(), Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda *given, **more: go_on.wait(PATIENCE) and encode(*given, **more)
    )
    with contextlib.ExitStack() as stack, elsewhere(http) as other:
        for _ in range(64):
            stack.enter_context(http.begin({"prompt": "a"}))
        stack.callback(go_on.set)
        wait_for(lambda: len(http.server._http.server_state.tasks) == 64)
        assert other.post(COMPLETIONS, json=SECRET, timeout=PATIENCE / 2).status_code == 200


def test_slow_grammars_hold_up_no_request_without_one(http, monkeypatch):
    go_on, compiling, compile = threading.Event(), [], Grammars.compile

    def slowly(*given):
        compiling.append(given)
        assert go_on.wait(PATIENCE)
        return compile(*given)

    monkeypatch.setattr(Grammars, "compile", slowly)
    with ThreadPoolExecutor(3) as pool:
        asked = {"prompt": "a", "structured_outputs": {"regex": "ab"}}
        slow = [pool.submit(http.answer, **asked) for _ in range(3)]
        wait_for(lambda: len(compiling) == 2)
        assert http.post(COMPLETIONS, json=SECRET, timeout=PATIENCE / 2).status_code == 200
        go_on.set()
        assert [one.result()["choices"][0]["text"] for one in slow] == ["ab"] * 3
