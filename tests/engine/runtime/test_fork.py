"""In a forked child a call works or raises, and the parent is none the worse."""

import functools
import os

import pytest
import torch
from forking import Gate, assert_in_a_child
from tiny_models import generate, random_ids

import verikern as vk
from verikern.registry import forks
from verikern.registry.threads import forced_threads

PROMPTS = [random_ids(200)]


def answer(llm):
    return generate(llm, PROMPTS, max_tokens=4, logprobs=0, stop="zz")[0].outputs


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_child_starts_its_own_team_of_threads(tiny, backend):
    torch.set_num_threads(2)
    with forced_threads(2):
        llm = vk.LLM(tiny("moe"), backend=backend, enable_prefix_caching=False)
        linear, x = vk.Linear(torch.randn(512, 512), backend=backend), torch.randn(256, 512)
        expected, product = answer(llm), linear(x)

        def same():
            return answer(llm) == expected and torch.equal(linear(x), product)

        assert_in_a_child(lambda: same() and len(os.listdir("/proc/self/task")) > 1)
        assert same()


def test_a_fork_while_another_thread_is_in_a_step(tiny, monkeypatch):
    llm, gate = vk.LLM(tiny("dense")), Gate()
    expected, logits = answer(llm), llm._engine.runner.logits
    monkeypatch.setattr(llm._engine.runner, "logits", lambda rows: gate.wait() or logits(rows))
    with gate.holding(lambda: answer(llm)) as running:
        assert_in_a_child(lambda: answer(llm) == expected)
    assert running.result() == expected


def test_a_fork_while_another_thread_computes_a_cached_property(monkeypatch):
    gate = Gate()

    class Lazy:
        @functools.cached_property
        def value(self):
            return gate.wait() or 7

    monkeypatch.setattr(forks, "Lazy", Lazy, raising=False)  # as if it were one of our classes
    with gate.holding(lambda: Lazy().value):
        assert_in_a_child(lambda: Lazy().value == 7)
