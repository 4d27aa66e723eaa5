"""Cuts a rank's share out of a checkpoint's tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...reference.formats.weight_formats import Weight as Matrix
from ..models.common.config import Share
from ..models.common.weight_names import Weight


def slabs(
    share: Share, weight: Weight, whole: Iterable[tuple[int, Matrix]]
) -> Iterator[tuple[int, Matrix]]:
    """(first row, rows), of a linear layer or the embedding."""
    kept = _rows(share, weight)
    for first, slab in whole:
        start, stop = max(kept.start, first), min(kept.stop, first + len(slab))
        if start < stop:
            rows = slab[start - first : stop - first]
            if weight.role == "out":
                rows = _columns(rows, _features(share, share.heads))
            yield start - kept.start, rows


def expert(share: Share, layer: int, part: str, whole: Matrix) -> Matrix:
    kept = share.widths[layer]
    return _columns(whole, kept) if part == "down" else whole[kept.start : kept.stop]


def vector(share: Share, weight: Weight, whole: Tensor) -> Tensor:
    if weight.role in ("out_bias", "down_bias"):  # the ranks' outputs are summed
        return torch.zeros_like(whole) if share.rank else whole
    if weight.role == "gate_up_bias" and weight.layer is not None:
        kept, width = share.widths[weight.layer], share.whole.layers[weight.layer].width
        return whole.reshape(-1, width)[:, kept.start : kept.stop]
    kept = _rows(share, weight)
    return whole[kept.start : kept.stop]


def _rows(share: Share, weight: Weight) -> range:
    if weight.role in ("qkv", "qkv_bias"):
        return _features(share, share.kv_heads if weight.first else share.heads)
    kept = {"embedding": share.vocabulary, "head": share.vocabulary, "sinks": share.heads}
    return kept.get(weight.role, range(weight.shape[0]))


def _features(share: Share, heads: range) -> range:
    return range(heads.start * share.whole.head_dim, heads.stop * share.whole.head_dim)


def _columns(matrix: Matrix, kept: range) -> Matrix:
    """A quantized matrix keeps its codes and scales. `split` cuts it between bytes and groups."""
    if isinstance(matrix, Tensor):
        return matrix[:, kept.start : kept.stop]
    format, groups = matrix.format, slice(None)
    if matrix.scales.shape[-1] > 1:
        groups = slice(kept.start // format.group, format.groups(kept.stop))
    return replace(
        matrix,
        in_features=len(kept),
        codes=matrix.codes[:, format.code_bytes(kept.start) : format.code_bytes(kept.stop)],
        scales=matrix.scales[:, groups],
        zeros=None if matrix.zeros is None else matrix.zeros[:, groups],
    ).map(Tensor.contiguous)
