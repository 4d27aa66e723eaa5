from argparse import Namespace
from importlib.metadata import version
from typing import Any

import torch

from ..engine.planning.placement import available_memory
from ..engine.planning.plan import size
from ..ops.catalog import default_backend, describe, kernels, plugins, why_backend_unavailable
from ..registry import Kernel, thread_count, why_unavailable
from ..registry.evidence import described_evidence, evidence_of
from ..registry.plugins import backends
from ..registry.x86 import FEATURES
from . import shared


def run(args: Namespace) -> None:
    cpu = describe()
    blocked = {feature: why for feature, why in cpu.blocked.items() if feature in FEATURES}
    data: dict[str, Any] = {
        "version": version("verikern"),
        "torch": torch.__version__,
        "cpu": cpu.name,
        "features": sorted(cpu.features),
        "blocked_features": blocked,
        "threads": thread_count(),
        "free_memory": available_memory(),
        "default_backend": default_backend(),
        "kernels": [
            row for backend in {**plugins().errors, **backends()} for row in _rows(backend)
        ],
    }
    if args.json:
        shared.print_json(data)
        return
    print(f"verikern {data['version']}, torch {data['torch']}")
    print(f"CPU: {cpu.name}, {data['threads']} threads, {size(data['free_memory'])} free")
    print(f"Features: {' '.join(data['features']) or 'none known'}")
    for feature, why in blocked.items():
        print(f"  not {feature}: {why}")
    print(f"Default backend: {data['default_backend']}\n")
    width = max(len(row["name"]) for row in data["kernels"])
    for row in data["kernels"]:
        state = f"unavailable: {row['unavailable']}" if row["unavailable"] else "available"
        print(f"{row['name']:<{width}} {state}")
        if row["ops"]:
            print(f"{'':<{width}} {', '.join(row['ops'])} (evidence: {row['evidence_from']})")


def _rows(backend: str) -> list[dict[str, Any]]:
    """One for each set of the backend's kernels that share a name, a state and their evidence."""
    ops: dict[tuple[str | None, ...], list[str]] = {}
    for kernel in kernels():
        if kernel.backend == backend:
            key = kernel.name, backend, _why_not(kernel), evidence_of(kernel)
            ops.setdefault((*key, described_evidence(kernel)), []).append(kernel.op)
    if not ops:
        why = plugins().errors.get(backend) or why_backend_unavailable(backend, describe())
        ops[backend, backend, why, None, None] = []
    fields = "name", "backend", "unavailable", "evidence", "evidence_from"
    return [dict(zip(fields, key, strict=True), ops=names) for key, names in ops.items()]


def _why_not(kernel: Kernel) -> str | None:
    device = describe(torch.device(kernel.device_type or "cpu"))
    return "; ".join(why_unavailable(kernel, device)) or None
