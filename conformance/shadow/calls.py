"""A real call as a case of its op's record, with the inputs that the record names.

Each function takes a spec and the arguments of the op's `bind`, and is called just before the
kernel runs. A call's inputs are copies, since a kernel may overwrite them, by contract or by fault.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...reference.ops.activation import SILU
from ...reference.ops.attention import AttentionSpec, KvWriteSpec
from ...reference.ops.experts import ExpertsSpec
from ...reference.ops.linear import LinearSpec
from ...reference.ops.quantize import QuantizeSpec
from ...reference.ops.rms_norm import RmsNormSpec
from ...reference.ops.rope import RopeSpec
from ...reference.ops.route import RouteSpec
from ..harness.budget import same_bits
from ..harness.record import Case, Tensors
from ..records.attention import NO_BLOCK, AttentionCase
from ..records.experts import ExpertsCase
from ..records.kv_write import KvWriteCase
from ..records.linear import LinearCase
from ..records.quantize import QuantizeCase
from ..records.rms_norm import RmsNormCase
from ..records.rope import RopeCase
from ..records.route import RouteCase

_QUANTIZED_ROWS = 64


class Call:
    """`kept` reads what the kernel must leave as it is, and `outputs` what it has written.

    `others` are inputs that the kernel cannot reach: weights before packing, and copies. Each
    takes the place of a kept one of its name. For an input of which the call reads only some rows,
    `touched` has a mask of those.
    """

    def __init__(
        self,
        case: Case,
        kept: Callable[[], Tensors],
        outputs: Callable[[], Tensors],
        others: Tensors | None = None,
        touched: Tensors | None = None,
    ) -> None:
        self.case, self.outputs, self.touched = case, outputs, touched or {}
        self._kept, self._before = kept, {name: t.clone() for name, t in kept().items()}
        self.inputs: Tensors = {**self._before, **(others or {})}

    def damage(self) -> str:
        """What the kernel changed that it should not have; empty if nothing."""
        return "; ".join(
            f"the input {name} was changed"
            for name, now in self._kept().items()
            if not same_bits(now, self._before[name]).all()
        )


def linear(spec: LinearSpec, loaded: Tensors, x: Tensor, out: Tensor, scale: float = 1.0) -> Call:
    case = LinearCase(
        spec.dtype,
        len(x),
        spec.out_features,
        spec.in_features,
        bias=bool(loaded["bias"].any()),
        scale=scale,
        fp32_out=out.dtype == torch.float32,
        weights=spec.weights,
        strided=_strided(x, out),
    )
    return Call(case, lambda: {"x": x}, lambda: {"out": out}, loaded)


def lookup(spec: LinearSpec, loaded: Tensors, ids: Tensor, out: Tensor) -> Call:
    shape = len(ids), spec.out_features, spec.in_features
    case = LinearCase(spec.dtype, *shape, weights=spec.weights, lookup=True)
    touched = dict.fromkeys(loaded, _mask(spec.out_features, ids))
    return Call(case, lambda: {"x": ids}, lambda: {"out": out}, loaded, touched)


def experts(
    spec: ExpertsSpec, loaded: Tensors, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor
) -> Call:
    case = ExpertsCase(
        spec.dtype,
        len(x),
        spec.hidden,
        spec.intermediate,
        spec.experts,
        ids.shape[1],
        bias=bool(loaded["gate_up_bias"].any() or loaded["down_bias"].any()),
        weights=spec.weights,
        strided=_strided(x, out),
        **({} if spec.activation == SILU else vars(spec.activation)),
    )
    kept = {"x": x, "ids": ids, "weights": weights}
    touched = dict.fromkeys(loaded, _mask(spec.experts, ids))
    return Call(case, lambda: kept, lambda: {"out": out}, loaded, touched)


def quantize(spec: QuantizeSpec, weight: Tensor, codes: Tensor, scales: Tensor) -> Call:
    """Some rows only: the reference would take many minutes over a model."""
    rows = torch.linspace(0, len(weight) - 1, min(len(weight), _QUANTIZED_ROWS)).long()
    case = QuantizeCase(spec.quantization, weight.dtype, len(rows), weight.shape[1])
    return Call(
        case,
        lambda: {"weight": weight[rows]},
        lambda: {"codes": codes[rows], "scales": scales[rows]},
    )


def route(spec: RouteSpec, logits: Tensor, ids: Tensor, weights: Tensor) -> Call:
    case = RouteCase(tokens=len(logits), **vars(spec))
    return Call(case, lambda: {"logits": logits}, lambda: {"ids": ids, "weights": weights})


def rms_norm(
    spec: RmsNormSpec,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Call:
    case = RmsNormCase(
        spec.dtype,
        len(x),
        spec.width,
        groups=x.shape[1],
        eps=spec.eps,
        scale=None if residual is None else scale,
        in_place=x.data_ptr() == out.data_ptr(),
        strided=_strided(x, out),
    )
    before = torch.zeros(x.shape, dtype=torch.float32) if residual is None else residual.clone()
    outputs = {"out": out} if residual is None else {"out": out, "residual": residual}
    kept = {"weight": weight} if case.in_place else {"x": x, "weight": weight}
    updated = {"x": x.clone()} if case.in_place else {}
    return Call(case, lambda: kept, lambda: outputs, {**updated, "residual": before})


def rope(
    spec: RopeSpec, x: Tensor, positions: Tensor, table: Tensor, affine: Tensor | None = None
) -> Call:
    tokens, heads, head_dim = x.shape
    case = RopeCase(
        spec.dtype, tokens, heads, head_dim, affine=affine is not None, strided=_strided(x)
    )
    table = table[: int(positions.max()) + 1]
    kept = {"positions": positions, "table": table}
    if affine is not None:
        kept["affine"] = affine
    touched = {"table": _mask(len(table), positions)}
    return Call(case, lambda: kept, lambda: {"x": x}, {"x": x.clone()}, touched)


def kv_write(spec: KvWriteSpec, key: Tensor, value: Tensor, slots: Tensor, pages: Tensor) -> Call:
    """On a pool of only the pages that it writes."""
    size = spec.layout.block_size
    blocks, renumbered = (slots.clamp(min=0) // size).unique(return_inverse=True)
    case = KvWriteCase(spec.layout, len(slots), strided=_strided(key, value, pages))
    kept = {"key": key, "value": value, "slots": slots}
    moved = (renumbered * size + slots % size).where(slots >= 0, slots)
    pool = {"slots": moved, "pages": pages[blocks]}
    return Call(case, lambda: kept, lambda: {"pages": pages[blocks]}, pool)


def attention(
    spec: AttentionSpec,
    query: Tensor,
    pages: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    query_lens: Tensor,
    out: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Call:
    """On a pool of only the pages that its queries see."""
    layout, heads = spec.layout, query.shape[1]
    case = AttentionCase(
        layout,
        tuple(seq_lens.tolist()),
        tuple(query_lens.tolist()),
        group=heads // layout.kv_heads,
        window=window,
        sinks=sinks is not None,
        softmax_scale=scale,
        strided=_strided(query, pages, out),
    )
    width = -(-max(case.lengths) // layout.block_size)
    spans = zip(case.lengths, case.query_lens, strict=True)
    seen = torch.stack([_mask(width, case.seen(*span) // layout.block_size) for span in spans])
    blocks, renumbered = block_tables[:, :width][seen].unique(return_inverse=True)
    tables = block_tables.new_full(seen.shape, NO_BLOCK).masked_scatter(seen, renumbered.int())
    kept = {
        "query": query,
        "block_tables": block_tables,
        "seq_lens": seq_lens,
        "query_lens": query_lens,
        "sinks": torch.zeros(heads, dtype=torch.float32) if sinks is None else sinks,
    }
    return Call(
        case,
        lambda: {**kept, "pages": pages[blocks]},
        lambda: {"out": out},
        {"block_tables": tables},
    )


def _mask(count: int, indices: Tensor) -> Tensor:
    return torch.zeros(count, dtype=torch.bool).index_fill(0, indices[indices >= 0].long(), True)


def _strided(*tensors: Tensor) -> bool:
    return not all(tensor.is_contiguous() for tensor in tensors)


#: The ops whose kernels hold no weights.
WEIGHTLESS: Mapping[str, Callable[..., Call]] = {
    describe.__name__: describe
    for describe in (quantize, route, rms_norm, rope, kv_write, attention)
}
