"""The resolver, on machines that are only described."""

import struct
from dataclasses import replace
from itertools import product

import pytest
import torch

from verikern.conformance.records.shared.values import WEIGHT_FORMATS
from verikern.ops.catalog import KERNELS, why_backend_unavailable
from verikern.reference.ops.experts import ExpertsSpec
from verikern.reference.ops.linear import LinearSpec
from verikern.reference.ops.rope import RopeSpec
from verikern.registry import AtMost, Device, Kernel, UnsupportedError, resolve
from verikern.registry.arm import describe_arm
from verikern.registry.x86 import describe_x86

HALVES = torch.bfloat16, torch.float16
BF16, FP32 = (LinearSpec(64, 64, dtype) for dtype in (torch.bfloat16, torch.float32))

# CPUID's feature words by (leaf, subleaf), as EAX, EBX, ECX, EDX.
NEHALEM = {(1, 0): (0, 0, 0x0098E3BD, 0xBFEBFBFF)}
HASWELL = {(1, 0): (0, 0, 0x7FFAFBFF, 0xBFEBFBFF), (7, 0): (0, 0x000027AB, 0, 0)}
ALDER_LAKE = HASWELL | {
    (7, 0): (2, 0x239CA7EB, 0x98C007BC, 0xFC1CC410),
    (7, 1): (0x400810, 0, 0, 0),
}
SKYLAKE_X = HASWELL | {(7, 0): (0, 0xD39FFFFB, 0x00000008, 0)}
ZEN_4 = HASWELL | {(7, 0): (1, 0xF1BF97A9, 0x00405FCE, 0x10000010), (7, 1): (0x20, 0, 0, 0)}
SAPPHIRE_RAPIDS = HASWELL | {
    (7, 0): (2, 0xF3BFBFFB, 0xBB417FEE, 0xFFDD4430),
    (7, 1): (0x1C30, 0, 0, 0),
}
XEON_6 = SAPPHIRE_RAPIDS | {(7, 1): (0x201C30, 0, 0, 0)}
XCR0_AVX, XCR0_AVX512, XCR0_AMX = 0x7, 0xE7, 0x602E7


def x86(words, xcr0, request_amx=lambda: True):
    return describe_x86(lambda *leaf: words.get(leaf, (0, 0, 0, 0)), xcr0, request_amx)


def reasons(selection):
    return {loser.kernel.name: list(map(str, loser.reasons)) for loser in selection.losers}


# For each machine, its usual kernel, and the others by (quantization, dtype).
INTEGERS = list(product(("int8", "int4", "mxfp4"), HALVES))
FLOATS = list(product((None, "fp8"), [torch.bfloat16]))
WITH_AVX512_DOTS = dict.fromkeys(INTEGERS, "avx512_vnni") | dict.fromkeys(FLOATS, "avx512_bf16")
WITH_AMX_FP16 = dict.fromkeys(product((None, "fp8"), [torch.float16]), "amx_fp16")
MACHINES = {
    "Nehalem": (x86(NEHALEM, 0), "portable", {}),
    "Haswell": (x86(HASWELL, XCR0_AVX), "avx2", {}),
    "Alder Lake": (x86(ALDER_LAKE, XCR0_AVX), "avx2", dict.fromkeys(INTEGERS, "avx2_vnni")),
    "Skylake-X": (x86(SKYLAKE_X, XCR0_AVX512), "avx512", {}),
    "Zen 4": (x86(ZEN_4, XCR0_AVX512), "avx512", WITH_AVX512_DOTS),
    "Sapphire Rapids": (x86(SAPPHIRE_RAPIDS, XCR0_AMX), "amx", {}),
    "AMX denied": (x86(SAPPHIRE_RAPIDS, XCR0_AMX, lambda: False), "avx512", WITH_AVX512_DOTS),
    "Xeon 6": (x86(XEON_6, XCR0_AMX), "amx", WITH_AMX_FP16),
    "Arm": (x86({}, 0), "portable", {}),
    "not a CPU": (Device("mps"), "reference", {}),
}


def products(dtype, weights):
    for narrow, wide in ((1, 1), (31, 33), (176, 2047), (2880, 2880)):
        yield LinearSpec(wide, narrow, dtype, weights)
        yield ExpertsSpec(8, wide, narrow, dtype, weights)


@pytest.mark.parametrize("machine", MACHINES)
def test_each_machine_gets_its_best_kernel_in_every_format_and_shape(machine):
    device, usual, others = MACHINES[machine]
    for weights, dtype in product((None, *WEIGHT_FORMATS), HALVES):
        for spec in products(dtype, weights):
            winner = resolve(KERNELS, spec, device).winner
            assert winner.name == others.get((spec.quantization, dtype), usual), spec
            assert winner.backend == usual, "fp16 and bf16 share a backend"
            assert (
                resolve(KERNELS, replace(spec, dtype=torch.float32), device).winner.name
                == "reference"
            )


@pytest.mark.parametrize(
    ("xcr0", "winner", "state"), [(XCR0_AVX, "avx2", "AVX-512"), (0x3, "portable", "AVX")]
)
def test_state_that_the_system_does_not_save_means_a_lower_tier(xcr0, winner, state):
    selection = resolve(KERNELS, BF16, x86(SAPPHIRE_RAPIDS, xcr0))
    assert selection.winner.name == winner
    assert f"has not enabled {state} state (XCR0={xcr0:#x})" in reasons(selection)["avx512"][0]


def test_denied_amx_is_given_as_the_reason():
    denied = resolve(KERNELS, BF16, MACHINES["AMX denied"][0])
    assert "denied this process permission to use AMX" in reasons(denied)["amx"][0]


def test_the_ops_that_amx_lacks_fall_to_avx512():
    selection = resolve(
        KERNELS, RopeSpec(8, torch.bfloat16), MACHINES["Xeon 6"][0], "amx", or_below=True
    )
    assert selection.winner.name == "avx512"


@pytest.mark.parametrize("words", [ZEN_4, SAPPHIRE_RAPIDS])
def test_amx_is_not_asked_for_where_it_cannot_be_had(words):
    device = x86(words, XCR0_AVX512, lambda: pytest.fail("permission was asked for"))
    assert "amx_tile" not in device.features


def test_the_cpu_is_named_by_its_brand_string():
    brand = struct.iter_unpack("<4I", b"  A CPU with a rather long name @ 2GHz".ljust(48, b"\0"))
    words = {(0x80000002 + i, 0): part for i, part in enumerate(brand)}
    assert x86(words, 0).name == "A CPU with a rather long name @ 2GHz"


def test_every_loser_has_all_its_reasons():
    spec = RopeSpec(7, torch.float32)
    selection = resolve(KERNELS, spec, x86(HASWELL, XCR0_AVX), "avx2", or_below=True)
    assert selection.winner.name == "reference"
    assert set(reasons(selection)) == {k.name for k in KERNELS if k.op == "rope"} - {"reference"}
    assert reasons(selection)["avx512"] == [
        "unavailable: it needs avx512f+avx512bw+avx512dq+avx512vl, but this CPU lacks it",
        "unsupported: dtype is float32; use bfloat16 or float16",
        "unsupported: head_dim is 7; use a multiple of 2",
        "not preferred: backend 'avx2' was asked for",
    ]


def test_the_order_of_the_catalog_does_not_matter():
    device = x86(ZEN_4, XCR0_AVX512)
    selection = resolve(reversed(KERNELS), BF16, device)
    assert selection == resolve(KERNELS, BF16, device)
    assert reasons(selection)["avx2"] == ["not preferred: avx512_bf16 ranks higher"]


@pytest.mark.parametrize(("bound", "refusals"), [(64, 0), (63, 1)])
def test_an_upper_limit_is_inclusive(bound, refusals):
    kernel = Kernel("linear", "portable", "small", None, limits=(AtMost("in_features", bound),))
    assert len(resolve([kernel], BF16, Device("cpu")).losers) == refusals


@pytest.mark.parametrize(
    ("backend", "spec", "why"),
    [("avx512", BF16, "this CPU lacks it"), ("avx2", FP32, "dtype is float32")],
)
def test_a_named_backend_does_not_fall_back(backend, spec, why):
    selection = resolve(KERNELS, spec, x86(HASWELL, XCR0_AVX), backend)
    with pytest.raises(UnsupportedError, match=f"(?s)'{backend}' cannot run linear.*{why}"):
        selection.require()


def test_a_backend_without_the_op_says_so():
    others = [kernel for kernel in KERNELS if kernel.backend != "avx2"]
    with pytest.raises(UnsupportedError, match="no kernel for this op"):
        resolve(others, BF16, x86(HASWELL, XCR0_AVX), "avx2").require()


@pytest.mark.parametrize("backend", ["avx2", "portable", "reference"])
def test_a_preferred_backend_rules_out_those_above_it(backend):
    selection = resolve(KERNELS, BF16, x86(ZEN_4, XCR0_AVX512), backend, or_below=True)
    assert selection.winner.name == backend


def test_a_tier_that_was_not_built_keeps_its_reason():
    device = replace(x86(HASWELL, XCR0_AVX), unavailable={"avx2": "the compiler is too old"})
    assert resolve(KERNELS, BF16, device).winner.name == "portable"
    assert why_backend_unavailable("avx2", device) == "the compiler is too old"
    assert why_backend_unavailable("portable", device) is None


def test_an_unknown_backend_is_invalid():
    with pytest.raises(ValueError, match=r"unknown backend 'avx'.*avx512, avx2"):
        resolve(KERNELS, BF16, Device("cpu"), "avx")


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "features"),
    [
        (0x8FF, 0, "asimd"),
        (0x10119FFF, 0, "asimd asimddp"),
        (0xDFFFFFFF, 0x1F201, "asimd asimddp i8mm bf16"),
        (0x10119FFF, 1 << 9 | 1 << 12, "asimd asimddp"),  # SVE's forms of the last two
    ],
)
def test_arm_features_are_those_that_linux_reports(hwcap, hwcap2, features):
    core = "CPU implementer\t: 0x41\nCPU variant\t: 0x1\nCPU part\t: {}\n\n".format
    device = describe_arm({16: hwcap, 26: hwcap2}.get, core("0xd05") * 2 + core("0xd0b"))
    assert device.features == set(features.split())
    assert device.name == "Arm 0x41:0xd05 + Arm 0x41:0xd0b"
