"""Triton's attention: on a GPU if there is one, and otherwise in the interpreter."""

from dataclasses import replace

import pytest
import torch

import verikern as vk
from verikern.conformance.harness.buffers import Buffers
from verikern.conformance.harness.runner import check, device_for, why_not_here
from verikern.conformance.records import RECORDS
from verikern.conformance.records.attention import RECORD, AttentionCase
from verikern.conformance.records.latent_attention import LatentCase
from verikern.conformance.records.shared.layouts import latents, quantized
from verikern.ops import definitions, selfcheck
from verikern.ops.catalog import KERNELS
from verikern.reference.formats.kv_formats import KV_FORMATS
from verikern.reference.formats.kv_layout import KvLayout
from verikern.reference.ops.attention import AttentionSpec
from verikern.registry import Device, resolve

BF16, FP16 = torch.bfloat16, torch.float16
LAYOUT = KvLayout(16, 1, 32, BF16)
_NAME = "triton" if torch.cuda.is_available() else "triton_interpreter"
KERNEL = next(kernel for kernel in KERNELS if kernel.id == f"attention/{_NAME}")
DEVICE = device_for(KERNEL)

pytestmark = pytest.mark.skipif(bool(why_not_here(KERNEL)), reason=why_not_here(KERNEL))


def every_format(*geometry, dtype):
    return [KvLayout(*geometry, dtype), *quantized(*geometry, dtype)]


def quick_cases():
    for layout in every_format(16, 1, 32, dtype=BF16):
        yield AttentionCase(layout, (70, 270), (9, 1), sinks=True)
    for layout in every_format(5, 2, 7, dtype=FP16):  # some fields lie at odd addresses
        yield AttentionCase(layout, (75,), (3,), window=20, strided=True)
    for layout in quantized(16, 1, 16, BF16):
        if layout.format.name in ("fp8", "turboquant_3bit_nc"):
            yield AttentionCase(layout, (20, 35, 18), contents="nan")
    yield AttentionCase(LAYOUT, ())
    yield AttentionCase(LAYOUT, (0, 20, 9), (0, 0, 2))
    yield AttentionCase(LAYOUT, (600,), window=300, group=17)


def edge_cases():
    """Both sides of this kernel's own tiles, splits and scans, which the record does not know."""
    yield AttentionCase(LAYOUT, (63, 64, 65, 256, 257), group=1)
    yield AttentionCase(LAYOUT, (63, 64, 65), (63, 64, 65), group=1)
    yield AttentionCase(LAYOUT, (190,), (100,), window=3, group=3)
    yield AttentionCase(LAYOUT, (40,), (3,), group=65)
    yield AttentionCase(LAYOUT, (0,) * 255 + (9, 7, 5), (0,) * 255 + (1, 2, 1))
    for layout in quantized(16, 1, 512, BF16)[-1:]:
        yield AttentionCase(layout, (20, 33), (1, 2))


def sampled_record():
    """A share of the record; the step is coprime with the lengths of its loops over formats."""
    cases = [case for case in RECORD.cases() if case.layout.dtype in (BF16, FP16)]
    return cases[::5]


@pytest.mark.parametrize(
    "case",
    [
        *quick_cases(),
        *(pytest.param(c, marks=pytest.mark.slow) for c in (*edge_cases(), *sampled_record())),
    ],
    ids=lambda case: case.id,
)
def test_it_conforms(case):
    result = check(KERNEL, case)
    assert result.status == "passed", str(result)


def latent_cases():
    bf16, fp16, _, fp8, *_ = latents(32, 48, 16)
    yield LatentCase(bf16, (70, 270), (9, 1), group=5)
    yield LatentCase(fp8, (20, 35, 18), contents="nan")
    yield LatentCase(replace(fp16, block_size=5, rank=7, rope_dim=6), (75,), (3,), strided=True)
    halves = [c for c in RECORDS["latent_attention"].cases() if c.layout.dtype in (BF16, FP16)]
    yield from (pytest.param(case, marks=pytest.mark.slow) for case in halves[::5])


@pytest.mark.parametrize("case", list(latent_cases()), ids=lambda case: case.id)
def test_it_conforms_over_latents(case):
    result = check(next(k for k in KERNELS if k.id == f"latent_attention/{_NAME}"), case)
    assert result.status == "passed", str(result)


@pytest.mark.slow
def test_it_conforms_with_as_many_splits_as_a_gpu_gets():
    def factory(spec, device):
        kernel = KERNEL.factory(spec, device)
        kernel.processors = 132
        return kernel

    case = AttentionCase(LAYOUT, (17 * 256 + 1,), group=1, sinks=True)
    result = check(replace(KERNEL, factory=factory), case)
    assert result.status == "passed", str(result)


@pytest.mark.parametrize(
    ("name", "index", "bad", "spoilt"),
    [
        ("block_tables", (0, 1), 4, [0]),
        ("block_tables", (1, 0), -1, [1, 2]),
        ("block_tables", (1, 1), 2**31 - 1, [1, 2]),
        ("seq_lens", 0, 33, [0]),
        ("seq_lens", 0, 0, [0]),
        ("seq_lens", 1, 2**31 - 1, [1, 2]),
        ("seq_lens", 1, -(2**31), [1, 2]),
        ("query_lens", 1, 2**31 - 1, [1, 2]),
    ],
)
def test_a_bad_index_spoils_only_its_own_rows(name, index, bad, spoilt):
    case = AttentionCase(LAYOUT, (20, 30), (1, 2), sinks=True)  # 4 blocks, 2 for each sequence
    inputs, buffers = RECORD.inputs(case, case.generator()), Buffers(DEVICE, strided=False)
    expected = RECORD.expected(case, inputs)["out"]
    inputs[name][index] = bad
    call = RECORD.bind(KERNEL.factory(RECORD.spec(case), DEVICE), case, inputs, buffers)
    buffers.fill()
    call()
    out = buffers.outputs()["out"]
    assert out[spoilt].isnan().all()
    assert (expected.used(out)[[row for row in range(3) if row not in spoilt]] <= 1).all()
    assert list(buffers.damage()) == []


def test_a_page_may_lie_past_four_gigabytes():
    stride, block = 2**30, 4
    pool = torch.empty(block * stride + LAYOUT.page_bytes, dtype=torch.uint8, device=DEVICE)
    pages = pool.as_strided((block + 1, LAYOUT.page_bytes), (stride, 1))
    value = torch.arange(32, dtype=BF16, device=DEVICE).view(1, 1, 32)
    slots = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    LAYOUT.write(pages, value, value, slots + block * LAYOUT.block_size)
    one, out = torch.ones(1, dtype=torch.int32, device=DEVICE), torch.zeros_like(value)
    kernel = KERNEL.factory(AttentionSpec(LAYOUT), DEVICE)
    kernel.bind(value, pages, one[None] * block, one, one, out, 1.0)()
    assert torch.equal(out, value), "attention to one token gives back its value"


@pytest.mark.skipif(DEVICE.type != "cuda", reason="graphs need a GPU")
def test_a_captured_call_follows_its_inputs():
    case = AttentionCase(quantized(16, 2, 64, BF16)[-1], (600, 40), (1, 9))
    inputs, buffers = RECORD.inputs(case, case.generator()), Buffers(DEVICE, strided=False)
    call = RECORD.bind(KERNEL.factory(RECORD.spec(case), DEVICE), case, inputs, buffers)
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    buffers.fill()
    graph.replay()
    assert (RECORD.expected(case, inputs)["out"].used(buffers.outputs()["out"]) <= 1).all()


def test_a_cache_on_triton_writes_with_another_backend():
    key, value, query = torch.randn(3, 20, 1, 16, generator=torch.Generator().manual_seed(0)).half()
    results = []
    for backend in ("triton", "reference"):
        cache = vk.PagedKVCache(2, 16, 1, 16, "fp8", FP16, DEVICE, backend)
        assert cache.backend == backend
        cache.write(key.to(DEVICE), value.to(DEVICE), range(20))
        results.append(vk.paged_attention(query[:3].to(DEVICE), cache, [[0, 1]], [20], [3]))
    torch.testing.assert_close(*results, atol=2**-9, rtol=0)


def test_a_cache_on_triton_refuses_what_triton_cannot_read():
    with pytest.raises(vk.UnsupportedError, match="head_dim is 513; use at most 512"):
        vk.PagedKVCache(1, 16, 1, 513, device=DEVICE, backend="triton")


def test_a_gpu_gets_triton_for_every_format():
    for layout in every_format(16, 8, 128, dtype=BF16):
        assert resolve(KERNELS, AttentionSpec(layout), Device("cuda")).winner.name == "triton"


def test_the_self_check_tries_the_format_that_is_asked_for():
    def misreads_e4m3(spec, device):
        if spec.format == "fp8":
            spec = AttentionSpec(replace(spec.layout, format=KV_FORMATS["fp8_e5m2"]))
        return definitions.AttentionKernel(spec, device)

    kernel = replace(KERNEL, factory=misreads_e4m3)
    assert selfcheck.failure(kernel, AttentionSpec(LAYOUT), DEVICE) is None
    spec = AttentionSpec(replace(LAYOUT, format=KV_FORMATS["fp8"]))
    assert "failed its self-check" in selfcheck.failure(kernel, spec, DEVICE)
