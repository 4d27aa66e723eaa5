"""What every kernel of an op provides, and the reference's implementation of it.

`Kernel.factory(spec, device)` makes one of these. `load` takes weights a piece at a time, so that
a checkpoint never has to be in memory twice. `bind` returns a call that can be replayed after the
tensors' contents change; it writes its result into the tensors it was given. Rows may be strided,
and everything else is contiguous. The reference functions say what each op computes.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..reference.formats.weight_formats import Weight, empty_weight, values_of
from ..reference.ops.attention import AttentionSpec, KvWriteSpec, paged_attention
from ..reference.ops.experts import ExpertsSpec, experts
from ..reference.ops.linear import LinearSpec, linear
from ..reference.ops.quantize import QuantizeSpec, quantize
from ..reference.ops.rms_norm import RmsNormSpec, rms_norm
from ..reference.ops.rope import RopeSpec, rope
from ..reference.ops.route import RouteSpec, route, route_in_groups
from ..reference.ops.sample import Logprob, SampleOutput, SampleSpec, logprobs, sample
from ..reference.sampling.sample_row import SampleRow
from ..registry import Kernel
from .kv_move_interfaces import KV_MOVES

Bound = Callable[[], object]


class LinearKernel:
    def __init__(self, spec: LinearSpec, device: torch.device) -> None:
        self.spec = spec
        shape = spec.out_features, spec.in_features
        self._weight = empty_weight(spec.weights, spec.dtype, shape, device)
        self._bias: Tensor | None = None

    def load(self, weight: Weight, first: int = 0) -> None:
        """Takes the weight's rows, in the spec's format, from row `first` on."""
        self._weight[first : first + len(weight)] = weight

    def load_bias(self, bias: Tensor) -> None:
        self._bias = bias.clone()

    def rows(self, ids: Tensor) -> Tensor:
        """These rows of the weight: a tied embedding needs no second copy."""
        return values_of(self._weight[ids])

    def bind(self, x: Tensor, out: Tensor, scale: float = 1.0) -> Bound:
        """`out` has the spec's dtype, or is fp32."""
        return lambda: out.copy_(linear(x, self._weight, self._bias, scale))


class ExpertsKernel:
    def __init__(self, spec: ExpertsSpec, device: torch.device) -> None:
        self.spec = spec
        e, h, i = spec.experts, spec.hidden, spec.intermediate
        self._gate_up = empty_weight(spec.weights, spec.dtype, (e, 2 * i, h), device)
        self._down = empty_weight(spec.weights, spec.dtype, (e, h, i), device)
        self._biases: list[Tensor | None] = [None, None]

    def load(self, expert: int, part: str, weight: Weight) -> None:
        """Takes one expert's "gate" or "up" [I, H], or its "down" [H, I]."""
        if part == "down":
            self._down[expert] = weight
        else:
            first = {"gate": 0, "up": self.spec.intermediate}[part]
            self._gate_up[expert, first : first + self.spec.intermediate] = weight

    def load_bias(self, gate_up: Tensor | None, down: Tensor | None) -> None:
        self._biases = [None if bias is None else bias.clone() for bias in (gate_up, down)]

    def dequantized(self) -> tuple[Tensor, Tensor]:
        return values_of(self._gate_up).clone(), values_of(self._down).clone()

    def bind(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Bound:
        """ids are int32, and weights fp32."""

        def call() -> None:
            gate_up_bias, down_bias = self._biases
            layer = self._gate_up, self._down, gate_up_bias, down_bias, self.spec.activation
            out.copy_(experts(x, ids, weights, *layer))

        return call


class QuantizeKernel:
    def __init__(self, spec: QuantizeSpec, device: torch.device) -> None:
        self.spec = spec

    def bind(self, weight: Tensor, codes: Tensor, scales: Tensor) -> Bound:
        """Fills the parts of a quantized weight from a finite one in bf16, fp16 or fp32."""

        def call() -> None:
            codes[:], scales[:] = quantize(weight, self.spec.quantization).parts

        return call


class RouteKernel:
    def __init__(self, spec: RouteSpec, device: torch.device) -> None:
        self.spec = spec

    def bind(
        self, logits: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None = None
    ) -> Bound:
        """Fills int32 `ids` and fp32 `weights` from fp32 `logits`. A grouping may have a bias."""
        spec = self.spec

        def call() -> None:
            given = logits, spec.top_k, spec.renormalize
            ids[:], weights[:] = (
                route_in_groups(*given, spec.grouping, bias) if spec.grouping else route(*given)
            )

        return call


class RmsNormKernel:
    def __init__(self, spec: RmsNormSpec, device: torch.device) -> None:
        self.spec = spec

    def bind(
        self,
        x: Tensor,
        weight: Tensor,
        out: Tensor,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Bound:
        """`weight` and `residual` are fp32. `out` may be `x`."""
        return lambda: out.copy_(rms_norm(x, weight, self.spec.eps, residual, scale))


class RopeKernel:
    def __init__(self, spec: RopeSpec, device: torch.device) -> None:
        self.spec = spec

    def bind(
        self, x: Tensor, positions: Tensor, table: Tensor, affine: Tensor | None = None
    ) -> Bound:
        """Rotates `x` in place. positions are int32, and the table and affine fp32."""
        return lambda: x.copy_(rope(x, positions, table, affine))


class KvWriteKernel:
    def __init__(self, spec: KvWriteSpec, device: torch.device) -> None:
        self.spec = spec

    def bind(self, key: Tensor, value: Tensor, slots: Tensor, pages: Tensor) -> Bound:
        """slots are int64."""
        return lambda: self.spec.layout.write(pages, key, value, slots)


class AttentionKernel:
    def __init__(self, spec: AttentionSpec, device: torch.device) -> None:
        self.spec = spec

    def bind(
        self,
        query: Tensor,
        pages: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        query_lens: Tensor,
        out: Tensor,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Bound:
        """Tables and lengths are int32, and sinks fp32."""
        cache = self.spec.layout, pages, block_tables, seq_lens, query_lens
        return lambda: out.copy_(paged_attention(query, *cache, scale, window, sinks))


class SampleKernel:
    """Its work differs from step to step, so it is called and not bound."""

    def __init__(self, spec: SampleSpec, device: torch.device) -> None:
        self.spec = spec

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> SampleOutput:
        return sample(logits, rows)

    def logprobs(self, logits: Tensor, tokens: Sequence[int], top: int) -> list[dict[int, Logprob]]:
        return [logprobs(row, token, top) for row, token in zip(logits, tokens, strict=True)]


_CLASSES: dict[str, Callable[..., object]] = {
    "linear": LinearKernel,
    "experts": ExpertsKernel,
    "quantize": QuantizeKernel,
    "route": RouteKernel,
    "rms_norm": RmsNormKernel,
    "rope": RopeKernel,
    "kv_write": KvWriteKernel,
    "attention": AttentionKernel,
    "sample": SampleKernel,
    **KV_MOVES,
}
KERNELS = tuple(
    Kernel(op, "reference", "reference", factory, evidence="hardware")
    for op, factory in _CLASSES.items()
)
