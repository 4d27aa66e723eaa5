"""Chooses the kernel for each of a model's calls, and builds it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ...ops.catalog import CPU, OPS, describe, select, why_backend_unavailable
from ...reference.ops.quantize import QuantizeSpec
from ...registry import Selection, Spec
from ...registry.selection import check_backend_name

_HOST_BACKENDS = "avx512", "avx2", "neon", "portable", "reference"


class Kernels:
    """Selects a kernel for each spec, once. `backend` is preferred; an op's own runs or raises."""

    def __init__(
        self, backend: str, op_backends: Mapping[str, str] | None, device: torch.device = CPU
    ) -> None:
        if not isinstance(op_backends, Mapping | None):
            raise ValueError("op_backends must map ops to backends, as {'experts': 'reference'}")
        self._backend, self._op_backends = backend, dict(op_backends or {})
        for name in (backend, *self._op_backends.values()):
            check_backend_name(name)
        if unknown := [op for op in self._op_backends if op not in OPS]:
            raise ValueError(
                f"unknown op {unknown[0]!r} in op_backends; choose from {', '.join(OPS)}"
            )
        self.device = device
        self._selections: dict[Spec, Selection] = {}

    def select(self, spec: Spec) -> Selection:
        if spec not in self._selections:
            backend = self._op_backends.get(spec.op, self._backend)
            or_below = spec.op not in self._op_backends
            if or_below and self._device_of(spec) != self.device and backend != "reference":
                backend = next(
                    b for b in _HOST_BACKENDS if not why_backend_unavailable(b, describe())
                )
            self._selections[spec] = select(spec, self._device_of(spec), backend, or_below=or_below)
        return self._selections[spec]

    def build(self, spec: Spec, role: str, layer: int | None) -> Any:
        """`role` and `layer` say where in the model it is."""
        return self.select(spec).require().factory(spec, self._device_of(spec))

    def _device_of(self, spec: Spec) -> torch.device:
        """Weights are converted on their way from the files, so a GPU never holds them twice."""
        return CPU if isinstance(spec, QuantizeSpec) else self.device

    def select_all(self, specs: Iterable[Spec]) -> list[Selection]:
        """One selection for each distinct call, in the order of the ops."""
        distinct = sorted(dict.fromkeys(specs), key=lambda spec: OPS.index(spec.op))
        return list(map(self.select, distinct))
