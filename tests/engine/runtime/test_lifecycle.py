"""The `LLM` stays right and leaks nothing: when interrupted, shared, or under torch's modes."""

import contextlib
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tiny_models import assert_idle, generate, random_ids

import verikern as vk
from verikern.engine.runtime import engine as core

PROMPTS = [random_ids(64), random_ids(33) + random_ids(31, seed=1), random_ids(32, seed=2)]
LETTERS = {"allowed_token_ids": range(67, 93), "max_tokens": 20, "temperature": 0}


@pytest.fixture
def llm(tiny):
    return vk.LLM(tiny("hybrid"))


@contextlib.contextmanager
def interrupt_at(target):
    """Raises KeyboardInterrupt as the engine makes or returns from its `target`th call.

    Those are the points where Python runs signal handlers. Yields the points passed so far.
    """
    folder, passed = str(Path(core.__file__).parents[1]), []

    def profile(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(folder):
            passed.append((frame.f_code, frame.f_lineno))
            if len(passed) == target:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield passed
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_every_line_leaves_the_llm_right_and_empty(tiny):
    kv = vk.LLM(tiny("dense"))._engine.plan.cache
    llm = vk.LLM(tiny("dense"), kv_cache_memory_bytes=4 * kv.block_bytes, max_num_batched_tokens=96)

    def run():
        results = generate(llm, PROMPTS, max_tokens=3, logprobs=0, ignore_eos=True, stop="zz")
        return [result.outputs for result in results]

    expected, _ = run(), run()
    with interrupt_at(None) as passed:
        run()
    assert llm._engine.scheduler.preemptions
    last = {point: index for index, point in enumerate(passed, 1)}
    targets, interrupted = {*last.values(), *(passed.index(point) + 1 for point in last)}, 0
    for target in sorted(targets):
        try:
            with interrupt_at(target):
                run()
        except KeyboardInterrupt:
            interrupted += 1
        assert not llm._engine._lock.locked(), target
        assert run() == expected, target
        assert_idle(llm)
    assert interrupted > 100


def test_a_failed_step_drops_the_other_requests_loudly(llm, monkeypatch):
    def fail(rows):
        raise MemoryError

    expected = generate(llm, PROMPTS)[0].outputs
    stream = llm.stream("a", vk.SamplingParams(**LETTERS))
    next(stream)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(llm._engine.runner, "logits", fail)
        generate(llm, PROMPTS)
    assert_idle(llm)
    with pytest.raises(RuntimeError, match="dropped"):
        list(stream)
    assert generate(llm, PROMPTS)[0].outputs == expected


def test_an_abandoned_stream_frees_its_pages(llm):
    for abandon in (lambda streams: streams[0].close(), list.clear):
        streams = [llm.stream("a", vk.SamplingParams(**LETTERS))]
        assert_idle(llm)
        next(streams[0])
        assert llm._engine.scheduler.cache.pool.holders
        abandon(streams)
        assert_idle(llm)


def test_a_stream_collected_in_the_middle_of_a_step(llm, monkeypatch):
    streams = [llm.stream("a", vk.SamplingParams(**LETTERS))]
    next(streams[0])
    expected, logits = generate(llm, PROMPTS, max_tokens=2)[0].outputs, llm._engine.runner.logits
    monkeypatch.setattr(llm._engine.runner, "logits", lambda rows: streams.clear() or logits(rows))
    assert generate(llm, PROMPTS, max_tokens=2)[0].outputs == expected
    assert_idle(llm)


def test_streams_and_calls_interleave(llm):
    expected = [result.outputs[0].text for result in generate(llm, ["a", "b"], **LETTERS)]
    streams = [llm.stream(prompt, vk.SamplingParams(**LETTERS)) for prompt in "ab"]
    starts = [next(streams[0]), next(streams[1])]
    assert not streams[0].output.finished
    assert generate(llm, ["a"], **LETTERS)[0].outputs[0].text == expected[0]
    assert [start + "".join(s) for start, s in zip(starts, streams, strict=True)] == expected
    assert_idle(llm)


def test_threads_share_one_llm(llm):
    def ask(index):
        if index % 3 == 0:
            return generate(llm, [str(index)], **LETTERS)[0].outputs[0].text
        stream = llm.stream(str(index), vk.SamplingParams(**LETTERS))
        return "".join(stream) if index % 3 == 1 else next(stream)[0]

    expected = list(map(ask, range(24)))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(24))) == expected
    assert_idle(llm)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "float16": lambda: default_dtype(torch.float16),
    "float64": lambda: default_dtype(torch.float64),
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "meta": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("mode", MODES)
def test_torch_modes_change_nothing(tiny, mode, backend):
    def load():
        options = {"kv_cache_dtype": "turboquant_k3v4_nc", "kv_cache_dtype_skip_layers": [0]}
        return vk.LLM(tiny("moe"), backend=backend, enable_prefix_caching=False, **options)

    def run(llm):
        params = {"temperature": 1, "seed": 1, "top_p": 0.9, "repetition_penalty": 1.2}
        (result,) = generate(
            llm, PROMPTS[:1], max_tokens=3, logprobs=1, prompt_logprobs=0, **params
        )
        return result.outputs, result.prompt_logprobs

    outside, expected = load(), run(load())
    with MODES[mode]():
        inside = load()
        assert run(inside) == run(outside) == expected
    assert run(inside) == run(outside) == expected


def test_dropping_the_llm_frees_its_weights_and_cache_at_once(tiny):
    llm = vk.LLM(tiny("dense"))
    generate(llm, PROMPTS)
    held = [weakref.ref(llm._engine.decoder), weakref.ref(llm._engine.runner.pool)]
    gc.disable()
    try:
        del llm
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()
