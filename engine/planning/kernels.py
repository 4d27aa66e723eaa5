"""Every call that a model makes, as the specs that kernels are selected by."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...ops.catalog import CPU, OPS, describe, select, why_backend_unavailable
from ...reference.formats.kv_layout import KvLayout
from ...reference.ops.attention import AttentionSpec, KvWriteSpec
from ...reference.ops.experts import ExpertsSpec
from ...reference.ops.linear import LinearSpec
from ...reference.ops.quantize import QuantizeSpec
from ...reference.ops.rms_norm import RmsNormSpec
from ...reference.ops.rope import RopeSpec
from ...reference.ops.route import RouteSpec
from ...reference.ops.sample import SampleSpec
from ...registry import Selection, Spec
from ...registry.selection import check_backend_name
from ..models.common.config import LayerConfig, ModelConfig

_HOST_BACKENDS = "avx512", "avx2", "portable", "reference"


def model_specs(config: ModelConfig, dtype: torch.dtype) -> dict[str, Spec]:
    return {
        "norm": RmsNormSpec(config.hidden, config.eps, dtype),
        "head": LinearSpec(config.hidden, len(config.vocabulary), dtype, config.head_format),
        "sampler": SampleSpec(config.vocab_size, torch.float32),
    }


def layer_specs(config: ModelConfig, layer: LayerConfig, dtype: torch.dtype) -> dict[str, Spec]:
    specs: dict[str, Spec] = {
        "norm": RmsNormSpec(config.hidden, config.eps, dtype),
        "qkv": LinearSpec(config.hidden, config.qkv_width, dtype, layer.qkv_format),
        "rope": RopeSpec(config.head_dim, dtype),
        "out": LinearSpec(config.heads * config.head_dim, config.hidden, dtype, layer.out_format),
        "experts": ExpertsSpec(
            layer.experts,
            config.hidden,
            layer.width,
            dtype,
            layer.experts_format,
            config.activation,
        ),
    }
    if config.family.qk_norm:
        specs["qk_norm"] = RmsNormSpec(config.head_dim, config.eps, dtype)
    if layer.routed:
        specs["router"] = LinearSpec(config.hidden, layer.experts, dtype)
        specs["route"] = RouteSpec(layer.experts, layer.top_k, config.renormalize)
    return specs


def conversion_specs(config: ModelConfig) -> dict[str, Spec]:
    return {name: QuantizeSpec(name) for name in config.conversions}


def cache_specs(layout: KvLayout) -> dict[str, Spec]:
    return {"write": KvWriteSpec(layout), "attention": AttentionSpec(layout)}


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

    def build(self, specs: Mapping[str, Spec]) -> dict[str, Any]:
        return {
            role: self.select(s).require().factory(s, self._device_of(s))
            for role, s in specs.items()
        }

    def _device_of(self, spec: Spec) -> torch.device:
        """Weights are converted on their way from the files, so a GPU never holds them twice."""
        return CPU if isinstance(spec, QuantizeSpec) else self.device

    def select_all(
        self, config: ModelConfig, dtype: torch.dtype, layouts: Sequence[KvLayout]
    ) -> list[Selection]:
        """One selection for each distinct call of the model, in the order of the ops."""
        groups = [
            *(layer_specs(config, layer, dtype) for layer in config.layers),
            *map(cache_specs, layouts),
            model_specs(config, dtype),
            conversion_specs(config),
        ]
        specs = dict.fromkeys(spec for group in groups for spec in group.values())
        return [self.select(spec) for spec in sorted(specs, key=lambda spec: OPS.index(spec.op))]
