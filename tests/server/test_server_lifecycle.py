"""Clients that share, leave and overflow; an engine that fails; and the server's end."""

import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from served import COMPLETIONS, LONG, PATIENCE, error_of, serve, serve_command, wait_for
from tiny_models import copy, edit_tensors

from verikern.engine.text.tokenizer import Tokenizer

SHORT = LONG | {"max_tokens": 20}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def http(tiny, pool):
    with serve(tiny("dense")) as client:
        yield client


def test_requests_share_batches_and_the_loop_answers_during_a_step(http, pool):
    sizes = []
    http.engine.observers.append(lambda step: sizes.append(len(step.drew)))
    http.gate.clear()
    answers = [pool.submit(http.answer, **SHORT) for _ in range(6)]
    http.wait_until_holding(6)
    assert http.get("/health").json() == {"status": "ok"}
    error_of(http.post(COMPLETIONS, json={"prompt": [-1]}), 400)
    assert not sizes
    http.gate.set()
    assert [answer.result()["usage"]["completion_tokens"] for answer in answers] == [20] * 6
    assert max(sizes) == 6 and len(sizes) <= 21


def test_a_long_tokenization_holds_up_nobody(http, pool, monkeypatch):
    started, go_on, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slowly(tokenizer, text, **options):
        if text == "slow":
            started.set()
            assert go_on.wait(PATIENCE)
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", slowly)
    slow = pool.submit(http.answer, prompt="slow")
    assert started.wait(PATIENCE)
    assert http.answer(**SHORT)["choices"] and not slow.done()
    go_on.set()
    assert slow.result()["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(http, stream, caplog):
    http.gate.clear()
    with http.begin(LONG | {"stream": stream, "n": 2}):
        wait_for(lambda: http.metric("kv_cache_usage_perc") > 0)
    http.begin(LONG, length=1000).close()
    wait_for(lambda: not http.server.worker._open)
    http.gate.set()
    http.wait_until_idle()
    assert http.metric("request_success_total", finished_reason="abort") == 2
    assert http.metric("generation_tokens_total") == 2
    assert not [record for record in caplog.records if record.exc_info]


def test_a_full_queue_gives_429(tiny, pool):
    with serve(tiny("dense"), max_num_seqs=1, max_queued_requests=2) as http:
        http.gate.clear()
        answers = [pool.submit(http.answer, **SHORT, n=n) for n in (1, 2)]
        http.wait_until_holding(3)
        for stream in (False, True):
            response = http.post(COMPLETIONS, json=SHORT | {"stream": stream})
            assert error_of(response, 429)["type"] == "rate_limit_error"
            assert response.headers["retry-after"] == "1"
        http.gate.set()
        assert [len(answer.result()["choices"]) for answer in answers] == [1, 2]
        assert len(http.answer(**SHORT, n=5)["choices"]) == 5


def test_when_the_engine_dies_every_request_fails(http, pool, caplog):
    def fail(rows):
        raise MemoryError

    http.gate.clear()
    whole, stream = pool.submit(http.post, COMPLETIONS, json=LONG), pool.submit(http.events, **LONG)
    http.wait_until_holding(2)
    http.engine.runner.logits = fail
    http.gate.set()
    assert stream.result()[-1]["error"]["code"] == "engine_failed"
    for response in (whole.result(), http.get("/health"), http.post(COMPLETIONS, json=SHORT)):
        assert "MemoryError" in error_of(response, 503)["message"]
    http.wait_until_idle()
    wait_for(lambda: http.metric("request_success_total", finished_reason="error") == 2)
    assert caplog.text.count("The engine failed") == 1


def test_health_tells_of_a_failure_before_the_first_request(http):
    def fail(now, load):
        del http.engine.log.tick
        raise MemoryError

    http.engine.log.tick = fail
    wait_for(lambda: http.get("/health").status_code == 503)
    assert error_of(http.post(COMPLETIONS, json=SHORT), 503)["code"] == "engine_failed"


def test_nan_logits_fail_only_their_own_request(tiny, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][7] = math.nan

    with serve(edit_tensors(copy(tiny("dense"), tmp_path), spoil)) as http:
        assert "NaN" in error_of(http.post(COMPLETIONS, json={"prompt": [7]}), 500)["message"]
        assert "NaN" in http.events(prompt=[7])[-1]["error"]["message"]
        assert http.answer(prompt=[8], max_tokens=1)["choices"]


@pytest.mark.parametrize("how", ["drain", "second signal", "timeout"])
def test_stopping(tiny, pool, how):
    with serve(tiny("dense"), shutdown_timeout=0 if how == "timeout" else PATIENCE) as http:
        http.gate.clear()
        whole = pool.submit(http.post, COMPLETIONS, json=SHORT)
        stream = pool.submit(http.events, **SHORT)
        http.wait_until_holding(2)
        http.server.stop()
        wait_for(http.refuses_connections)
        if how == "drain":
            http.gate.set()
            assert whole.result().json()["usage"]["completion_tokens"] == 20
            assert stream.result()[-1]["choices"][0]["finish_reason"] == "length"
        else:
            if how == "second signal":
                http.server.stop()
            assert error_of(whole.result(), 503)["code"] == "shutting_down"
            assert stream.result()[-1]["error"]["code"] == "shutting_down"


@pytest.mark.slow
def test_a_stalled_client_does_not_keep_the_server_alive(tiny):
    with serve(tiny("dense"), shutdown_timeout=0) as http, http.begin({}, length=99) as stalled:
        http.get("/health")
        http.server.stop()
        assert stalled.recv(1) == b""


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_the_command_drains_on_a_signal(tiny, tmp_path, number, code):
    log, body = tmp_path / "log", LONG | {"stream": True, "n": 4, "model": "m"}
    flags = "--served-model-name=m", "--log-stats-interval=0.01"
    with serve_command(
        log, tiny("dense"), *flags, env=os.environ | {"VERIKERN_API_KEY": "k"}
    ) as http:
        error_of(http.get("/v1/models"), 401)
        with http.stream(
            "POST", COMPLETIONS, json=body, headers={"Authorization": "Bearer k"}
        ) as r:
            lines = r.iter_lines()
            next(lines)
            http.process.send_signal(number)
            rest = "".join(lines)
        assert rest.count('"finish_reason":"length"') == 4 and rest.endswith("[DONE]")
        assert http.process.wait(PATIENCE) == code
    text = log.read_text()
    assert "CPU KV cache usage" in text and "GPU" not in text and "Traceback" not in text
