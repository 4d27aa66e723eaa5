"""Each kernel must pass its op's small case on this machine, before it is trusted."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, cast

import torch

from ..registry import Kernel, Spec, accepts, nearest_allowed
from .definitions import DEFINITIONS

# Two bf16 roundings of the largest output. This catches a broken kernel, not an imprecise one.
_TOLERANCE = 2**-6
_CPU = torch.device("cpu")


def failure(kernel: Kernel, spec: Spec, device: torch.device) -> str | None:
    """How `kernel` differs from the reference in the spec's dtype and format; None if it agrees."""
    # A kernel is never given a call that its limits refuse.
    fitted = (_fitted(kernel, small) for small in DEFINITIONS[kernel.op].stand_ins(spec))
    stand_ins = [small for small in fitted if accepts(kernel, small)] or [spec]
    failures = (_failure(kernel, cast(Hashable, small), device) for small in stand_ins)
    return next(filter(None, failures), None)


def _fitted(kernel: Kernel, spec: Any) -> Any:
    """With the nearest sizes that the kernel's limits allow."""
    sizes = {name: size for name, size in vars(spec).items() if type(size) is int}
    return replace(spec, **{name: nearest_allowed(kernel, name, n) for name, n in sizes.items()})


@functools.cache
def _failure(kernel: Kernel, spec: Spec, device: torch.device) -> str | None:
    op = DEFINITIONS[kernel.op]
    right = op.run_small_case(op.reference(spec, _CPU), spec, _CPU)  # where it is known to work
    try:
        with torch.random.fork_rng(devices=[]):  # a plug-in may draw from it, as nn.Linear does
            actual = op.run_small_case(kernel.factory(spec, device), spec, device)
        misses = {name: (actual[name].double() - right[name]).abs().max() for name in right}
    except Exception as error:  # whatever went wrong, the answer is to use another kernel
        return f"its self-check raised {error!r}"
    for name, expected in right.items():
        miss, largest = misses[name], expected.double().abs().max()
        if not miss <= (_TOLERANCE * largest if expected.is_floating_point() else 0):  # or NaN
            share = f"relative error {miss / largest:.2g} in {name}"
            return f"it failed its self-check against the reference ({share})"
    return None
