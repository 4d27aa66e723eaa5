"""Prints, as JSON, what layers do on the tile model: report_tile_work.py TRAP FEATURES"""

import ctypes
import json
import sys
from itertools import product

import torch
from conform_library import use_library

import verikern as vk
from verikern.accelerated.cpu.ceiling import stream_and_multiply
from verikern.accelerated.native import build
from verikern.ops.catalog import CPU, KERNELS, select
from verikern.ops.random_weights import random_weight
from verikern.reference.ops.linear import LinearSpec
from verikern.reference.ops.quantize import CONVERSIONS
from verikern.registry.threads import forced_threads

TOKENS, IN_FEATURES, OUT_FEATURES = 160, 1120, 64  # two blocks of rows, and two slabs


class Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("loads", "multiplies", "threads_with_tiles")]


def counted(counts, call, *args):
    counts.loads = counts.multiplies = 0
    with forced_threads(2):
        result = call(*args)
    return result, {name: getattr(counts, name) for name, _ in Counts._fields_}


def on_avx512(spec, weight, x):
    """Selection would give a variant, whose instructions are modelled too."""
    kernel = next(k for k in KERNELS if k.id == "linear/avx512").factory(spec, CPU)
    kernel.load(weight)
    out = x.new_empty(len(x), spec.out_features)
    kernel.bind(x, out)()
    return out


def prefill(counts, quantization, dtype):
    spec = LinearSpec(IN_FEATURES, OUT_FEATURES, dtype, CONVERSIONS.get(quantization))
    rng = torch.Generator().manual_seed(0)
    weight = random_weight(rng, spec.weights, dtype, (OUT_FEATURES, IN_FEATURES), std=0.05)
    x = torch.randn(TOKENS, IN_FEATURES, generator=rng).to(dtype)
    x[0, 0], x[1, 1] = torch.inf, -torch.inf
    y, work = counted(counts, vk.Linear(weight, dtype=dtype), x)
    expected = on_avx512(spec, weight, x)
    return work | {
        "kernel": select(spec).winner.name,
        "quantization": quantization,
        "dtype": str(dtype),
        "same_bits_as_avx512": torch.equal(y[2:], expected[2:]),
        "same_infinities": torch.allclose(y[:2], expected[:2], 0, 0, equal_nan=True),
    }


if __name__ == "__main__":
    counts = Counts.in_dll(ctypes.CDLL(sys.argv[1]), "model_counts")
    use_library(build.CPU.folder, sys.argv[2])
    kinds = product((None, *CONVERSIONS), (torch.bfloat16, torch.float16))
    layers = [prefill(counts, *kind) for kind in kinds]
    flops, work = counted(counts, stream_and_multiply, "amx", torch.zeros(64, dtype=torch.uint8), 9)
    print(json.dumps({"layers": layers, "ceiling": work | {"flops": flops}}))
