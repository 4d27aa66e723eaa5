"""Steps are sized by time. The clock here advances by each step's FLOPs."""

import itertools
from types import SimpleNamespace

import pytest
from tiny_models import copy, random_ids

import verikern as vk
from verikern.engine.cache.retention import Pages
from verikern.engine.cache.sequences import Cache, Sequence
from verikern.engine.cache.states import Cost
from verikern.engine.runtime import engine as engine_module
from verikern.engine.runtime.pace import STEP_SECONDS, Pace
from verikern.engine.runtime.scheduler import Scheduler

LONG = 900
PARAMS = vk.SamplingParams(max_tokens=300, ignore_eos=True, seed=1, logprobs=0)


class Machine:
    def __init__(self, folder, monkeypatch):
        self.engine = engine = vk.LLM(folder, speculative_config=None)._engine
        self.steps, forward = [], engine.runner.forward
        #: The long prompt takes 20 steps.
        self.rate = engine._costs.forward([(LONG, LONG)]).flops / (20 * STEP_SECONDS)

        def timed(batch):
            spans = [(count, seq.computed + count) for seq, count in batch.items()]
            self.steps.append(engine._costs.forward(spans).flops / self.rate)
            forward(batch)

        monkeypatch.setattr(engine.runner, "forward", timed)
        clock = SimpleNamespace(perf_counter=lambda: sum(self.steps))
        monkeypatch.setattr(engine_module, "time", clock)

    def add(self, *lengths, seed=0):
        ids = ({"prompt_token_ids": random_ids(length, seed=seed + length)} for length in lengths)
        requests = [self.engine.request(self.engine.prompts.prompt(one), PARAMS) for one in ids]
        self.engine.add(requests)
        return requests

    def read(self, request):
        """The seconds of each step until its first token."""
        first = len(self.steps)
        while not request.metrics.first_token_time:
            self.engine.step()
        return self.steps[first:]

    def warm_up(self):
        for seed in range(12):
            self.read(*(requests := self.add(150, seed=seed + 1)))
            self.engine.abort(requests)


@pytest.fixture
def machine(tiny, tmp_path, monkeypatch):
    made = Machine(
        copy(tiny("dense"), tmp_path / "long", max_position_embeddings=1024), monkeypatch
    )
    made.warm_up()
    return made


def test_a_long_prompt_takes_short_steps_beside_a_stream_and_keeps_its_bits(machine):
    (stream,) = machine.add(5)
    machine.read(stream)
    (long,) = machine.add(LONG)
    steps = machine.read(long)
    assert max(steps) < 1.15 * STEP_SECONDS and len(steps) < 27
    assert len(stream.output().outputs[0].token_ids) == 1 + len(steps)
    machine.engine.abort([stream, long])
    machine.engine.scheduler = machine.engine._new_scheduler()
    (alone,) = machine.add(LONG)
    assert len(machine.read(alone)) == 1
    assert alone.output().outputs[0].logprobs == long.output().outputs[0].logprobs


def test_one_call_is_never_paced_so_its_steps_do_not_depend_on_the_clock(machine):
    *_, last = machine.add(5, LONG, 800)
    assert len(machine.read(last)) == 2


def test_steps_follow_a_machine_that_slows_down(machine):
    machine.read(*machine.add(5))
    machine.rate /= 2
    steps = machine.read(*machine.add(LONG))
    assert steps[0] > 1.5 * STEP_SECONDS and max(steps[4:]) < 1.2 * STEP_SECONDS


def test_a_short_prompt_does_not_wait_for_the_end_of_a_long_one(machine):
    machine.add(LONG)
    assert sum(machine.read(*machine.add(5))) < 2.3 * STEP_SECONDS


def test_a_prompt_that_gets_only_crumbs_keeps_its_turn():
    """The long one's tokens cost so much that it always leaves enough for a few of the other's."""

    def forward(spans):
        return Cost(sum(n * (8e8 + 1e5 * (end - n / 2)) for n, end in spans), 1.3e9)

    pace = Pace(SimpleNamespace(forward=forward), "cpu", 1024)
    pace._rate = 150e9
    scheduler = Scheduler(Cache(9999, 32, [Pages()], False), 1024, 128, pace)

    def steps_to(tokens, seq):
        scheduler.add([seq], seq)
        for steps in itertools.count():
            if seq.computed >= tokens:
                return steps
            for one, count in scheduler.schedule().items():
                scheduler.cache.commit(one, count)

    steps_to(16000, Sequence(range(120000)))
    alone = forward([(2000, 2000)]).flops / (150e9 * STEP_SECONDS)
    assert steps_to(2000, Sequence(range(2000))) < 2.3 * alone


def test_a_very_slow_machine_still_computes_whole_chunks(machine):
    machine.rate /= 1e6
    machine.warm_up()
    machine.read(*machine.add(5))
    assert len(machine.read(*machine.add(160))) <= 20
