"""Triton's linear and MoE layers: on a GPU if there is one, and otherwise in the interpreter."""

import re
from dataclasses import replace

import pytest
import torch
from triton_compile import MATRIX_INSTRUCTIONS, SHARED_MEMORY, TARGETS
from triton_launches import launches

import verikern as vk
from verikern.accelerated.triton.product.shape import TILE_LIMITS
from verikern.conformance.harness.buffers import Buffers
from verikern.conformance.harness.runner import Question, check, device_for, why_not_here
from verikern.conformance.records import RECORDS
from verikern.conformance.records.experts import ExpertsCase
from verikern.conformance.records.head_linear import HeadLinearCase
from verikern.conformance.records.linear import LinearCase
from verikern.conformance.records.shared.values import BLOCK_FORMATS, EVERY_FORMAT, WEIGHT_FORMATS
from verikern.conformance.records.ungated_experts import UngatedCase
from verikern.ops import selfcheck
from verikern.ops.catalog import KERNELS
from verikern.reference.ops.experts import ExpertsSpec
from verikern.reference.ops.linear import LinearSpec
from verikern.reference.ops.quantize import CONVERSIONS
from verikern.registry import Device, resolve

BF16, FP16 = torch.bfloat16, torch.float16
_NAME = "triton" if torch.cuda.is_available() else "triton_interpreter"
TRITON = {kernel.op: kernel for kernel in KERNELS if kernel.name == _NAME}
DEVICE = device_for(TRITON["linear"])
FORMATS = {"plain": None, **CONVERSIONS}
#: One for each size of tile.
TOKENS = (1, TILE_LIMITS[0] + 1, TILE_LIMITS[1] + 1)

pytestmark = pytest.mark.skipif(
    bool(why_not_here(TRITON["linear"])), reason=why_not_here(TRITON["linear"])
)


def assert_conforms(op, case):
    result = check(TRITON[op], case)
    assert result.status == "passed", str(result)


@pytest.mark.parametrize("weights", BLOCK_FORMATS, ids=str)
def test_linear_conforms_in_the_block_formats(weights):
    assert_conforms("linear", LinearCase(BF16, 3, 21, 290, bias=True, weights=weights))
    assert_conforms("linear", LinearCase(BF16, 3, 21, 290, lookup=True, weights=weights))


def test_experts_and_heads_conform_in_mixed_and_reordered_formats():
    mix, reordered = (None, *BLOCK_FORMATS[-3:-1]), BLOCK_FORMATS[-1]
    assert_conforms("experts", ExpertsCase(BF16, 40, experts=3, routing="any", bias=True, mix=mix))
    assert_conforms("experts", ExpertsCase(FP16, 3, 70, 70, routing="any", weights=reordered))
    assert_conforms("head_linear", HeadLinearCase(BF16, 2, 3, 9, 70, weights=reordered))


@pytest.mark.parametrize(
    "weights",
    [
        None,
        *(
            f if f in WEIGHT_FORMATS else pytest.param(f, marks=pytest.mark.slow)
            for f in EVERY_FORMAT
        ),
    ],
    ids=str,
)
def test_linear_conforms_in_every_format_and_tile(weights):
    for tokens, dtype in zip(TOKENS, (BF16, FP16, BF16), strict=True):
        assert_conforms("linear", LinearCase(dtype, tokens, 21, 290, bias=True, weights=weights))
    assert_conforms("linear", LinearCase(BF16, 3, 21, 290, lookup=True, weights=weights))


@pytest.mark.parametrize("weights", FORMATS.values(), ids=FORMATS)
def test_experts_conform(weights):
    assert_conforms("experts", ExpertsCase(FP16, 1, limit=0.75, bias=True, weights=weights))
    assert_conforms("experts", ExpertsCase(BF16, 40, experts=3, routing="any", weights=weights))
    assert_conforms("ungated_experts", UngatedCase(BF16, 3, bias=True, weights=weights))


@pytest.mark.parametrize("weights", FORMATS.values(), ids=FORMATS)
def test_head_linear_conforms(weights):
    assert_conforms(
        "head_linear", HeadLinearCase(BF16, 9, 3, 37, 70, weights=weights, strided=True)
    )


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_stale_scratch_memory_does_no_harm(dtype, monkeypatch):
    def stale(like, *shape, empty=torch.Tensor.new_empty, **options):
        made = empty(like, *shape, **options)
        return made.fill_(torch.nan) if made.is_floating_point() else made

    monkeypatch.setattr(torch.Tensor, "new_empty", stale)
    assert_conforms("experts", ExpertsCase(dtype, 3, hidden=9, width=5))


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="tests/conformance has a GPU's kernels")
@pytest.mark.parametrize("op", ["linear", "head_linear", "experts", "ungated_experts"])
@pytest.mark.parametrize("weights", FORMATS.values(), ids=FORMATS)
def test_a_share_of_the_record_conforms_in_the_interpreter(op, weights):
    cases = [c for c in RECORDS[op].cases() if c.weights == weights and c.dtype != torch.float64]
    for case in cases[:: max(3, len(cases) // 12)]:
        assert_conforms(op, case)


@pytest.mark.parametrize("expert", [4, -2, 2**31 - 1])
@pytest.mark.parametrize("tokens", [3, 40])
def test_an_expert_that_does_not_exist_spoils_only_its_own_token(expert, tokens):
    question = Question("experts", case := ExpertsCase(BF16, tokens))
    expected, buffers = question.expected["out"], Buffers(DEVICE, strided=False)
    question.inputs["ids"][1, 0] = expert
    kernel = TRITON["experts"].factory(question.spec, DEVICE)
    call = question.record.bind(kernel, case, question.inputs, buffers)
    buffers.fill()
    call()
    out = buffers.outputs()["out"]
    assert list(buffers.damage()) == []
    assert out[1].isnan().all()
    assert (expected.used(out)[torch.arange(tokens) != 1] <= 1).all()


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_the_public_layers_run_on_it(quantization):
    rng, options = torch.Generator().manual_seed(0), {"quantization": quantization}
    x, weight, gate_up, down = (
        (torch.randn(shape, generator=rng) / 4).to(BF16)
        for shape in ((3, 64), (20, 64), (2, 64, 64), (2, 64, 32))
    )
    ids, shares = torch.tensor([[0], [1], [-1]]), torch.ones(3, 1)

    def run(device, backend):
        linear = vk.Linear(weight.to(device), backend=backend, **options)
        experts = vk.Experts(gate_up.to(device), down.to(device), backend=backend, **options)
        assert linear.backend == experts.backend == backend
        routed = experts(x.to(device), ids.to(device), shares.to(device))
        return torch.cat([linear(x.to(device)), routed], 1).cpu()

    torch.testing.assert_close(run(DEVICE, "triton"), run("cpu", "reference"), atol=2**-6, rtol=0)


@pytest.mark.parametrize(
    "spec", [LinearSpec(64, 8, BF16, CONVERSIONS["mxfp4"]), ExpertsSpec(2, 64, 8, FP16)], ids=str
)
def test_the_self_check_passes_it_and_fails_one_that_forgets_the_bias(spec):
    def forgetful(spec, device):
        kernel = TRITON[spec.op].factory(spec, device)
        kernel.load_bias = lambda *biases: None
        return kernel

    assert selfcheck.failure(TRITON[spec.op], spec, DEVICE) is None
    careless = replace(TRITON[spec.op], factory=forgetful)
    assert "failed its self-check" in selfcheck.failure(careless, spec, DEVICE)


@pytest.mark.parametrize("weights", [None, *WEIGHT_FORMATS], ids=str)
def test_a_gpu_gets_triton_but_for_plain_linear_layers(weights):
    specs = LinearSpec(33, 7, BF16, weights), ExpertsSpec(3, 33, 7, FP16, weights)
    chosen = [resolve(KERNELS, spec, Device("cuda")).winner.name for spec in specs]
    assert chosen == ["triton" if weights else "cublas", "triton"]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("weights", FORMATS.values(), ids=FORMATS)
def test_they_compile_to_matrix_instructions_without_spills(target, weights):
    cases = [
        ("experts", ExpertsCase(BF16, TOKENS[0], 256, 128, 2, weights=weights)),
        ("linear", LinearCase(FP16, TOKENS[1], 128, 256, weights=weights)),
        ("experts", ExpertsCase(BF16, TOKENS[2], 256, 128, 2, weights=weights)),
    ]
    found = launches(cases, [target])[target]
    assert [(name, used.scratch) for name, used in found if used.scratch] == []
    assert max(used.shared for _, used in found) <= SHARED_MEMORY[target]
    products = [used for name, used in found if name in ("linear", "gate_up", "project")]
    assert len(products) == 5
    for used in products:
        assert any(re.match(MATRIX_INSTRUCTIONS[target], i) for i in used.instructions)


@pytest.mark.slow
@pytest.mark.parametrize("weights", BLOCK_FORMATS[:-1], ids=str)
def test_the_block_formats_compile_to_matrix_instructions_without_spills(weights):
    cases = [("linear", LinearCase(BF16, n, 128, 256, weights=weights)) for n in TOKENS[::2]]
    for target, found in launches(cases, list(TARGETS)).items():
        assert [(target, name, used.scratch) for name, used in found if used.scratch] == []
        assert max(used.shared for _, used in found) <= SHARED_MEMORY[target]
        for used in (used for name, used in found if name == "linear"):
            assert any(re.match(MATRIX_INSTRUCTIONS[target], i) for i in used.instructions)
