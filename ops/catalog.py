"""Every kernel, and the choice among them on this machine."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace

import torch

from .. import accelerated
from ..accelerated.cpu.device import describe_cpu
from ..accelerated.cuda.device import describe_gpu
from ..accelerated.triton import kernels as triton_kernels
from ..registry import Device, Kernel, Selection, Spec, UnsupportedError, resolve, warn_once
from ..registry import plugins as _plugins
from ..registry import why_unavailable as _why_unavailable
from ..registry.selection import check_backend_name
from . import selfcheck
from .definitions import DEFINITIONS, REFERENCE
from .plugin_samplers import with_masks

#: Ours; `kernels` adds the plug-ins'.
KERNELS = (*accelerated.KERNELS, *REFERENCE.values())
#: The ops that a model runs.
OPS = tuple(name for name, op in DEFINITIONS.items() if op.in_models)
CPU = torch.device("cpu")


@functools.cache
def plugins() -> _plugins.Plugins:
    """Loaded on first use and not on import, as a plug-in may import any of verikern."""
    loaded = _plugins.load(KERNELS)
    return replace(loaded, kernels=tuple(map(with_masks, loaded.kernels)))


def kernels() -> tuple[Kernel, ...]:
    return *plugins().kernels, *KERNELS


@functools.cache
def describe(device: torch.device = CPU) -> Device:
    """One of this machine's devices."""
    if device.type == "cuda":
        return triton_kernels.describe(describe_gpu(device))
    found = describe_cpu() if device.type == "cpu" else Device(device.type)
    return triton_kernels.describe(found)


def as_seen_by(backend: str, device: Device) -> Device:
    """`device`, with what only a caller who names `backend` may use."""
    return triton_kernels.with_interpreter(device) if backend == "triton" else device


def select(
    spec: Spec, device: torch.device = CPU, backend: str = "auto", *, or_below: bool = False
) -> Selection:
    """The selection for a call here. It has a winner, or this raises `UnsupportedError`.

    "auto" stands for `VERIKERN_BACKEND` and the tiers below it, where that is set.
    """
    if backend == "auto":
        backend, or_below = default_backend(), True
    described = as_seen_by(backend, describe(device))
    whole = backend != "auto" and (or_below or backend in plugins().errors)
    if whole and (why := why_backend_unavailable(backend, described)):
        raise UnsupportedError(f"backend {backend!r} is not available: {why}")
    if backend == "auto":
        for name, error in plugins().errors.items():
            warn_once(f"The plug-in {name} is unavailable: {error}")
    selection = _trusted(kernels(), spec, device, backend, or_below)
    if selection.require().backend == "reference" and backend != "reference":
        _warn_of_reference(selection, described)
    return selection


def best_on_cpu(spec: Spec) -> Kernel:
    """One of ours, whatever backend was asked for."""
    return _trusted(KERNELS, spec, CPU, "auto", or_below=False).require()


def select_together(specs: Sequence[Spec], device: torch.device, backend: str) -> list[Kernel]:
    """A kernel for each op of one object, such as a cache.

    A named backend runs or raises for the ops that it has, and the rest get the best kernel there
    is. One that has none of them raises.
    """
    offered = {kernel.op for kernel in kernels() if kernel.backend == backend}
    if backend == "triton" and any(map(triton_kernels.leaves_writing, specs)):
        offered.remove("kv_write")
    named = [spec for spec in specs if spec.op in offered] or specs
    chosen = {spec.op: select(spec, device, backend).require() for spec in named}
    return [chosen.get(spec.op) or select(spec, device).require() for spec in specs]


def default_backend() -> str:
    backend = os.environ.get("VERIKERN_BACKEND") or "auto"
    try:
        check_backend_name(backend)
    except ValueError as error:
        raise ValueError(f"VERIKERN_BACKEND: {error}") from None
    return backend


def why_backend_unavailable(backend: str, device: Device) -> str | None:
    """Why none of the backend's kernels can run on `device`; None if one can."""
    check_backend_name(backend)
    own = [k for k in kernels() if k.backend == backend]
    own.sort(key=lambda k: k.device_type != device.type)
    reasons = [_why_unavailable(k, as_seen_by(backend, device)) for k in own]
    if not reasons:
        return plugins().errors.get(backend) or "this version has no kernels for it"
    fewest = min(reasons, key=len)
    return "; ".join(fewest) or None


def _trusted(
    offered: Sequence[Kernel], spec: Spec, device: torch.device, backend: str, or_below: bool
) -> Selection:
    """Sets winners aside until one passes its self-check, or is the reference itself."""
    described = as_seen_by(backend, describe(device))
    while True:
        selection = resolve(offered, spec, described, backend, or_below=or_below)
        kernel = selection.require()
        if kernel == REFERENCE[kernel.op] or not (why := selfcheck.failure(kernel, spec, device)):
            return selection
        warn_once(f"The {kernel.name} kernel for {kernel.op} is not used: {why}.")
        described = replace(described, unavailable={**described.unavailable, kernel.id: why})


def _warn_of_reference(selection: Selection, device: Device) -> None:
    """The message names the cause and not the op, so that one cause gives one warning."""
    rivals = [loser for loser in selection.losers if loser.kernel.device_type == device.type]
    if rivals:
        cause = rivals[-1].reasons[0].text
    else:
        cause = f"there is no kernel for {device.type} tensors"
    warn_once(f"Running on the PyTorch reference, which is much slower: {cause}.")
