"""The engine's GPU path: graphs, uploads and the Triton kernels. Without a GPU, stand-ins run."""

import pytest
import torch
from stand_in_capture import StandInCapturer
from tiny_models import TIERS, generate, random_ids

import verikern as vk
from verikern.accelerated.cuda.capture import Capturer
from verikern.bench.quality import logits
from verikern.engine.loading.model import Model
from verikern.engine.metrics import peak
from verikern.engine.planning.kernels import Kernels
from verikern.engine.planning.options import Options
from verikern.engine.runtime import engine as core
from verikern.engine.runtime import graphs, runner
from verikern.engine.runtime.inputs import Inputs
from verikern.reference.ops.quantize import QuantizeSpec

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
PROMPTS = [random_ids(length, seed=length) for length in (1, 7, 30, 33, 70)]
PARAMS = [vk.SamplingParams(temperature=0, max_tokens=n, logprobs=2) for n in (9, 2, 6, 4, 8)]


class Repeater(Capturer):
    """Its graphs are the calls themselves, so it can take C++ kernels."""

    def __init__(self):
        self.replays = 0

    def record(self, run):
        def replay():
            self.replays += 1
            run()

        return replay


def answers(llm):
    prompts = [{"prompt_token_ids": ids} for ids in PROMPTS]
    return [out.outputs for out in llm.generate(prompts, PARAMS, use_tqdm=False)]


def assert_near(ours, folder, length=12, **options):
    """As test_quantized_models.py derives it."""
    exact = vk.LLM(folder, backend="reference", dtype="float32", **options)
    actual, expected = (logits(llm._engine, random_ids(length)) for llm in (ours, exact))
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.04


def test_the_buckets():
    assert graphs.bucket_sizes(1) == [1]
    assert graphs.bucket_sizes(20) == [1, 2, 4, 8, 16, 20]
    assert graphs.bucket_sizes(10_000)[-3:] == [192, 224, 256]


@pytest.mark.parametrize("kind", ["moe", "hybrid"])
def test_padded_and_uploaded_steps_give_the_same_bits(tiny, kind, monkeypatch):
    options = {"backend": TIERS[-1], "max_num_seqs": 12, "speculative_config": None}
    expected, capturer = answers(vk.LLM(tiny(kind), **options)), Repeater()
    monkeypatch.setattr(core, "capturer_for", lambda *_: capturer)
    # With an index it is another device, so kernels see only what was uploaded.
    monkeypatch.setattr(runner, "Inputs", lambda *a: Inputs(*a[:-1], torch.device("cpu", 0)))
    llm = vk.LLM(tiny(kind), **options)
    assert list(llm._engine.runner.graphs.replays) == [12, 8, 4, 2, 1]
    assert not llm._engine.runner.pool.any()  # padding writes nothing
    assert answers(llm) == expected
    assert capturer.replays == 8


@pytest.mark.parametrize(("kind", "quantization"), [("dense", None), ("gpt_oss", "mxfp4")])
def test_nothing_in_a_step_waits_for_the_device(tiny, tmp_path, kind, quantization, monkeypatch):
    triton = pytest.importorskip("triton")
    if GPU:
        pytest.skip("a real capture shows it")
    llm = vk.LLM(tiny(kind), backend="triton", quantization=quantization, max_num_seqs=2)
    launches = []
    monkeypatch.setattr(
        triton.runtime.interpreter.InterpretedFunction,
        "__getitem__",
        lambda kernel, grid: lambda *a, **k: launches.append(kernel),
    )
    llm._engine.runner.capture(StandInCapturer())  # it refuses whatever reads a value
    assert len(launches) > 40


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("moe", {}),
        pytest.param("gpt_oss", {"quantization": "mxfp4"}, marks=pytest.mark.slow),
        pytest.param(
            "dense", {"quantization": "int8", "kv_cache_dtype": "fp8"}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_model_generates_through_the_triton_kernels(tiny, kind, options):
    pytest.importorskip("triton")
    llm = vk.LLM(tiny(kind), device=DEVICE, backend="triton", max_num_seqs=16, **options)
    ran = {s.require().backend for s in llm._engine.plan.selections if s.spec.op != "quantize"}
    assert ran <= {"triton", "cuda"}
    assert_near(llm, tiny(kind), **options)
    [out] = generate(llm, [random_ids(5)], max_tokens=3, ignore_eos=True, logprobs=0)
    tokens = out.outputs[0].token_ids
    exact = vk.LLM(tiny(kind), backend="reference", dtype="float32", **options)
    scores = logits(exact._engine, out.prompt_token_ids + tokens[:-1], first=4).log_softmax(-1)
    reported = [
        step[token].logprob for step, token in zip(out.outputs[0].logprobs, tokens, strict=True)
    ]
    torch.testing.assert_close(torch.tensor(reported), scores.max(-1).values, atol=0.15, rtol=0)


def test_a_gpu_model_is_converted_on_the_cpu():
    kernels = Kernels("triton", None, torch.device("cuda", 0))
    assert kernels.select(QuantizeSpec("int8")).require().backend == TIERS[-1]


def test_the_reference_is_not_captured(tiny):
    selections = Model(tiny("dense"), Options(backend="reference")).plan.selections
    assert graphs.capturer_for(torch.device("cuda", 0), selections) is None
    assert any("Decoding without CUDA graphs" in notice for notice in vk.notices())


def test_the_peak_rates_of_torch(tiny):
    plan = Model(tiny("dense"), Options(device=DEVICE)).plan
    assert min(peak._torch_rates(plan, 1 << 20, tries=1, side=64)) > 0


@pytest.mark.skipif(GPU, reason="needs a machine with no GPU")
def test_a_missing_gpu_is_named(tiny):
    with pytest.raises(vk.UnsupportedError, match=r"cannot run on cuda:1: torch .*(CUDA|GPU)"):
        vk.LLM(tiny("dense"), device="cuda:1")


@needs_gpu
@pytest.mark.parametrize("quantization", [None, "int8", "fp8", "mxfp4", "int4"])
def test_graphs_replay_what_eager_steps_compute(tiny, quantization):
    options = {"quantization": quantization, "enable_prefix_caching": False}
    llm = vk.LLM(tiny("moe"), device="cuda", **options)
    assert llm._engine.runner.graphs.replays and not vk.notices()
    assert_near(llm, tiny("moe"), length=48, **options)
    prompts, params = PROMPTS[1:], {"max_tokens": 8, "ignore_eos": True, "logprobs": 2}
    replayed = generate(llm, prompts, **params)  # four sequences need no padding
    llm._engine.runner.graphs = graphs.DecodeGraphs()
    assert [o.outputs for o in generate(llm, prompts, **params)] == [o.outputs for o in replayed]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_against_one(tiny):
    assert_near(vk.LLM(tiny("moe"), device="cuda", tensor_parallel_size=2), tiny("moe"))
