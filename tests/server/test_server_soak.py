"""Many clients at once, a fifth of them invalid or abandoned, on a cache that is too small."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from served import CHAT, COMPLETIONS, LONG, error_of, serve, serve_command, wait_for
from tiny_models import VOCAB, random_ids

KV_BYTES = 24 * 12288  # 24 blocks of the tiny model
INVALID = [{"prompt": [VOCAB]}, {"prompt": "a", "n": 0}, {"prompt": "a", "tools": [{}]}, []]


def seeded(http, index, stream):
    """Each choice's tokens, text and logprobs."""
    rng = random.Random(index)
    body = {"seed": index, "n": rng.choice([1, 1, 2]), "max_tokens": rng.randint(1, 48)}
    body |= {"top_p": rng.choice([1, 0.9]), "return_token_ids": True}
    if index % 2:
        prompt = random_ids(rng.choice([0, 64])) + random_ids(rng.randint(1, 90), index)
        route, body = COMPLETIONS, body | {"prompt": prompt, "logprobs": 0}
    else:
        messages = [{"role": "user", "content": str(index) * rng.randint(1, 30)}]
        route, body = CHAT, body | {"messages": messages}
    choices = [[[], "", []] for _ in range(body["n"])]
    for reply in http.events(route, **body) if stream else [http.answer(route, **body)]:
        for choice in reply["choices"]:
            message, own = choice.get("delta") or choice.get("message"), choices[choice["index"]]
            own[0] += choice["token_ids"]
            own[1] += message["content"] if message else choice["text"]
            own[2] += [] if message else choice["logprobs"]["token_logprobs"]
    return choices


def one(http, index):
    if index % 10 == 0:
        error_of(http.post(COMPLETIONS, json=INVALID[index // 10 % len(INVALID)]), 400)
    elif index % 10 == 5:
        stream = index % 20 == 5
        with http.begin(LONG | {"stream": stream}) as connection:
            if stream:
                assert connection.recv(12) == b"HTTP/1.1 200"
            else:
                seeded(http, index, stream=False)  # meanwhile the first one starts
    else:
        return seeded(http, index, stream=index % 3 == 0)


def crowd(http, clients, indices):
    with ThreadPoolExecutor(clients) as pool:
        answers = dict(zip(indices, pool.map(lambda i: one(http, i), indices), strict=True))
    http.wait_until_idle()
    return answers


def assert_the_same_alone(http, answers):
    assert http.metric("request_success_total", finished_reason="abort") > 0
    assert http.metric("request_success_total", finished_reason="error") == 0
    for index, answer in answers.items():
        if index % 5:
            assert answer == seeded(http, index, stream=False), index


def test_a_small_crowd(tiny):
    with serve(tiny("moe"), kv_cache_memory_bytes=KV_BYTES) as http:
        seen = weakref.WeakSet()
        http.engine.observers.append(lambda step: seen.update(step.drew))
        assert_the_same_alone(http, crowd(http, 10, range(20)))
        wait_for(lambda: gc.collect() >= 0 and not seen)


@pytest.mark.slow
def test_64_clients_make_1000_requests(tiny, tmp_path):
    log = tmp_path / "log"
    with serve_command(log, tiny("moe"), "--kv-cache-memory-bytes", 2 * KV_BYTES) as http:
        memory = psutil.Process(http.process.pid).memory_info
        crowd(http, 64, range(1000, 1500))
        warm = memory().rss
        answers = crowd(http, 64, range(1000))
        assert memory().rss - warm < 8 << 20
        assert http.metric("num_preemptions_total") > 0 < http.metric("prefix_cache_hits_total")
        assert_the_same_alone(http, answers)
    assert "Traceback" not in log.read_text()
