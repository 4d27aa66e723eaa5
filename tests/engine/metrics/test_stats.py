"""The log lines, and the counts of FLOPs and bytes behind them."""

import logging
import re

import pytest
from quantized_checkpoints import kernels
from tiny_models import random_ids
from torch.utils.flop_counter import FlopCounterMode

from verikern import SamplingParams
from verikern.engine.cache.retention import BLOCK_SIZE
from verikern.engine.cache.states import Cost
from verikern.engine.loading.model import Model
from verikern.engine.metrics import peak
from verikern.engine.metrics.cost import CostModel
from verikern.engine.metrics.stats import Load, StepStats
from verikern.engine.metrics.stats_log import StatsLog
from verikern.engine.planning.options import Options
from verikern.reference.formats.kv_formats import KV_FORMATS

EVERY_LINE = Options(
    disable_log_stats=False, enable_logging_iteration_details=True, enable_mfu_metrics=True
)
BUSY = Load(3, 1, 0.1234)


def steps_of(engine, prompts, **params):
    """Runs the prompts, and yields each step's statistics."""
    params = SamplingParams(**{"ignore_eos": True, "temperature": 0} | params)
    encoded = [engine.prompts.prompt({"prompt_token_ids": ids}) for ids in prompts]
    requests, seen = [engine.request(prompt, params) for prompt in encoded], []
    engine.observers.append(seen.append)
    engine.add(requests)
    while not all(request.finished for request in requests):
        engine.step()
        yield seen[-1]


@pytest.mark.parametrize(("device", "label"), [("cpu", "CPU"), ("cuda", "GPU"), ("xpu", "XPU")])
def test_the_lines_on_each_device(caplog, device, label):
    log = StatsLog(EVERY_LINE, device, (100e9, 2e12))
    step = StepStats(
        start=5,
        end=15,
        context_seqs=1,
        context_tokens=123,
        generation_seqs=2,
        preemptions=4,
        prefix_lookups=[(100, 32), (28, 0)],
        token_gaps=[1, 1],
        cost=Cost(3e12, 280e9, 1e9),
        load=BUSY,
    )
    log.record(step)
    assert caplog.messages == [
        "Iteration(0): 1 context requests, 123 context tokens, 2 generation requests, 2 generation "
        f"tokens, iteration elapsed time: 10000.00 ms, {label} KV cache usage: 12.3%",
        "Avg prompt throughput: 12.3 tokens/s, Avg generation throughput: 0.2 tokens/s, Running: 3 "
        f"reqs, Waiting: 1 reqs, Preemptions: 4, {label} KV cache usage: 12.3%, Prefix cache hit "
        "rate: 25.0%",
        f"MFU: 0.3 TF/s/device 28.1 GB/s/device, 15.0% of this {label}'s measured FLOP rate and "
        "28.1% of its bandwidth",
    ]


def test_a_zero_length_interval(caplog):
    StatsLog(EVERY_LINE, "cpu").record(StepStats(1, 1, 1, 9, cost=Cost(1e15, 1e15)))
    assert caplog.messages[1].startswith("Avg prompt throughput: 0.0 tokens/s")
    assert "Preemptions" not in caplog.text
    assert caplog.messages[2] == "MFU: 0.0 TF/s/device 0.0 GB/s/device"


def test_a_few_cores_do_not_round_to_no_flops(caplog):
    StatsLog(EVERY_LINE, "cpu").record(StepStats(0, 10, 1, 9, cost=Cost(2e11, 1e11)))
    assert caplog.messages[2] == "MFU: 0.020 TF/s/device 10.0 GB/s/device"


def test_idle_time_is_neither_logged_nor_averaged_over(caplog):
    log = StatsLog(Options(disable_log_stats=False), "cpu")
    log.pace(10)
    for start in (100, 1000):
        log.tick(start, BUSY)
        log.record(StepStats(start, start + 1, 1, 50))
        log.tick(start + 9, BUSY)
        assert not caplog.messages
        log.tick(start + 10, BUSY)
        log.tick(start + 30, BUSY)
        (line,) = caplog.messages
        assert line.startswith("Avg prompt throughput: 5.0 tokens/s")
        caplog.clear()


def test_offline_is_quiet_unless_asked(tiny, caplog, capsys, monkeypatch):
    monkeypatch.setattr(peak, "STREAM_BYTES", 1 << 20)
    monkeypatch.setattr(peak, "ROUNDS", 1000)
    quiet, loud = (Model(tiny("moe"), options).load() for options in (Options(), EVERY_LINE))
    assert not quiet.observers
    caplog.clear()
    list(steps_of(quiet, [random_ids(9)], max_tokens=2))
    assert not caplog.text
    capsys.readouterr()
    monkeypatch.setattr(logging.getLogger("verikern"), "propagate", False)  # nothing is set up
    list(steps_of(loud, [random_ids(9)], max_tokens=2))
    prefill, decode, stats, mfu = capsys.readouterr().err.splitlines()
    assert prefill.startswith("Iteration(0): 1 context requests, 9 context tokens, 0 generation")
    assert decode.startswith("Iteration(1): 0 context requests, 0 context tokens, 1 generation")
    assert "Running: 0 reqs, Waiting: 0 reqs, CPU KV cache usage: 0.0%" in stats
    assert re.fullmatch(r"MFU: \S+ TF/s/device \S+ GB/s/device, \S+% of this CPU's .*", mfu)


def test_a_preemption_counts_tokens_once_and_their_work_twice(tiny):
    block = Model(tiny("dense"), Options()).plan.cache.block_bytes
    options = Options(kv_cache_memory_bytes=3 * block, enable_prefix_caching=False)
    prompts = [random_ids(30), random_ids(30, seed=1)]
    steps = list(steps_of(Model(tiny("dense"), options).load(), prompts, max_tokens=9))
    assert sum(step.preemptions for step in steps) == 1
    assert sum(step.generated_tokens for step in steps) == 18
    assert sum(len(step.opened) for step in steps) == 2
    assert sum(step.context_tokens for step in steps) == 30 + 30 + 33
    assert not any(step.prefix_lookups for step in steps)
    assert steps[0].load == Load(2, 0, 2 / 3)


@pytest.mark.parametrize("kind", ["dense", "moe", "hybrid"])
def test_flops_against_torch(tiny, kind):
    engine = Model(tiny(kind), Options(backend="reference", max_num_seqs=16)).load()
    states, lengths = engine.plan.cache.states, (50, 7)
    steps = steps_of(engine, [random_ids(n, n) for n in lengths], max_tokens=2, prompt_logprobs=0)
    # The reference also multiplies the pairs of a prompt's tokens that it then masks.
    masked = sum(
        not 0 <= query - key < (state.window or n)
        for state in states
        for n in lengths
        for query in range(n)
        for key in range(n)
    )
    for wasted in (masked * 4 * states[0].heads * states[0].layout.head_dim, 0):
        with FlopCounterMode(display=False) as counter:
            step = next(steps)
        assert step.cost.flops + wasted == counter.get_total_flops()


@pytest.mark.parametrize("quantization", [None, "int8", "fp8", "mxfp4", "int4"])
def test_weight_bytes_against_the_loaded_weights(tiny, quantization):
    engine = Model(tiny("moe"), Options(backend="reference", quantization=quantization)).load()
    (head, *held), costs = (k for _, k in kernels(engine.decoder)), CostModel(engine.plan)
    shared = sum(k._weight.nbytes for k in held if k.spec.op == "linear")
    experts = sum(w.nbytes for k in held if k.spec.op == "experts" for w in k._weights.values())
    for tokens, share in ((1, 2 / 5), (500, 1)):
        cost = costs.forward([(tokens, tokens)])  # it reads just the KV that it writes
        assert cost.read_bytes - cost.written_bytes == pytest.approx(shared + share * experts)
    assert costs.head(3).read_bytes == head._weight.nbytes


@pytest.mark.parametrize("name", KV_FORMATS)
def test_kv_bytes_follow_the_format_and_the_window(tiny, name):
    options = Options(kv_cache_dtype=name, kv_cache_dtype_skip_layers=[0])
    plan = Model(tiny("hybrid"), options).plan
    token = [state.page_bytes / BLOCK_SIZE for state in plan.cache.states]
    assert token[0] == 2 * 2 * 32 * 2 and (token[1] < token[0]) == (name != "auto")
    short, long = (CostModel(plan).forward([(1, length)]) for length in (10, 110))
    assert short.written_bytes == sum(token)
    seen = [30, 30, 100] * 2
    assert long.read_bytes - short.read_bytes == sum(map(float.__mul__, token, seen))
