"""One measurement for benchmarks/gpu.sh, printed as JSON with its table under "text"."""

import argparse
import contextlib
import json
import sys
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch

import verikern as vk
from verikern.bench import kv, moe, sampler
from verikern.conformance.harness.small_cases import small_calls
from verikern.conformance.harness.stretched import stretched
from verikern.conformance.records import RECORDS
from verikern.engine.planning.options import Options
from verikern.ops.catalog import KERNELS, describe
from verikern.registry import Kernel

Measured = tuple[str, dict[str, Any]]


def machine(device: str, small: bool) -> Measured:
    """With the number of cases that `verikern conform --all` shares out for each GPU kernel."""
    cases = {kernel.id: _case_count(kernel) for kernel in KERNELS if kernel.device_type == "cuda"}
    packages = (
        f"{name} {version(name)}" for name in ("verikern", "torch", "triton", "transformers")
    )
    return f"{describe(torch.device(device)).name}; {', '.join(packages)}.", {"cases": cases}


def _case_count(kernel: Kernel) -> int:
    record, real_sizes = RECORDS[kernel.op], {case for _, case in stretched(kernel, True)}
    return len([*record.cases(), *record.slow_cases(), *real_sizes, *small_calls(kernel.op)])


def measure_kv(device: str, small: bool) -> Measured:
    rows = kv.run(device, kv.Sizes(seqs=2, context=32, calls=1) if small else None)
    return kv.format(rows), {"rows": rows}


def measure_sampler(device: str, small: bool) -> Measured:
    rows = sampler.run(device, **({"rows": 2, "vocab_size": 500} if small else {}))
    return sampler.format(rows), {"rows": rows}


def measure_moe(device: str, small: bool) -> Measured:
    if small:
        for name, (spec, top_k) in moe.LAYERS.items():
            moe.LAYERS[name] = replace(spec, experts=top_k, hidden=64, intermediate=64), top_k
    rows = moe.run(Options(device=device))
    return moe.format(rows), {"rows": rows}


def measure_decode(device: str, small: bool) -> Measured:
    from gpu import decode  # only it needs transformers' models, which are slow to import

    result = decode.run(device, small)
    return decode.format(result), result


MEASUREMENTS = {
    "machine": machine,
    "kv": measure_kv,
    "sampler": measure_sampler,
    "moe": measure_moe,
    "decode": measure_decode,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=MEASUREMENTS)
    parser.add_argument("--rehearse", action="store_true", help="small, and on the CPU")
    args = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        text, data = MEASUREMENTS[args.what]("cpu" if args.rehearse else "cuda", args.rehearse)
    print(json.dumps({"text": text, "notices": vk.notices(), **data}))


if __name__ == "__main__":
    main()
