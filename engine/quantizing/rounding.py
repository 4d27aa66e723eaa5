"""Rounds weights to integer codes, so that their products with typical inputs change least.

For a row's error e, that change is e M eᵀ, where M holds the inputs' second moments. With M = L Lᵀ
it is a sum of squares, of which the j-th depends only on the columns from j on. So columns are
rounded from the last to the first, and each is moved to cancel the errors before it. This is GPTQ.
"""

import torch
from torch import Tensor

from ...reference.formats.weight_formats import NEGLIGIBLE, QuantizedWeight, WeightFormat

#: The sizes of code that a group's extreme weight may get, as shares of the lowest code's.
_REACHES = tuple(1 + step / 32 for step in range(-4, 6))
_MOST_RESIZED = 0.05


def to_nearest(weight: Tensor, format: WeightFormat) -> QuantizedWeight:
    """weight: [rows, columns]. At 8 bits the activations' own rounding is the larger error."""
    groups = weight.float().unflatten(1, (-1, format.group or weight.shape[1]))
    scales = _stored(groups.abs().amax(2, keepdim=True) / format.code.highest, format)
    return _packed((groups / scales).flatten(1), scales.squeeze(2), format)


def with_feedback(weights: Tensor, moments: Tensor, format: WeightFormat) -> QuantizedWeight:
    """weights: fp32 [matrices, rows, columns]; moments: [matrices, columns, columns], definite."""
    (count, rows, width), size = weights.shape, format.group
    order, each = _order(moments.diagonal(dim1=1, dim2=2), size), torch.arange(count)[:, None]
    ordered = torch.stack([m[o][:, o] for m, o in zip(moments, order, strict=True)])
    feedback = torch.linalg.cholesky(ordered, upper=True)
    pivots = feedback.diagonal(dim1=1, dim2=2).clone()
    feedback /= pivots[:, :, None]
    columns = weights.mT[each, order].contiguous()
    # What earlier errors add to a column, until it is rounded. From then on, its own error.
    errors, codes = torch.zeros_like(columns), torch.empty_like(columns)
    scales = columns.new_empty(count, width // size, rows)

    def sweep(start: int, stop: int) -> None:
        scale = scales[:, start // size]
        if stop - start == size:
            within = feedback[:, start:stop, start:stop]
            moves = torch.linalg.solve_triangular(within, errors[:, start:stop], upper=True)
            importance = pivots[:, None, start:stop].square()
            scale.copy_(_best_scales(columns[:, start:stop] + moves, importance, format))
        if stop - start == 1:
            column, error, code = columns[:, start], errors[:, start], codes[:, start]
            torch.div(error.add_(column), scale, out=code)
            code.round_().clamp_(format.code.lowest, format.code.highest)
            torch.addcmul(column, code, scale, value=-1, out=error)
            return
        unit = size if stop - start > size else 1
        middle = start + (stop - start) // unit // 2 * unit
        sweep(middle, stop)
        errors[:, start:middle] += feedback[:, start:middle, middle:stop] @ errors[:, middle:stop]
        sweep(start, middle)

    sweep(0, width)
    # Least squares clips large weights, and so shrinks every row. Unlike noise, that adds up.
    energy = columns.square().sum(1, keepdim=True).clamp_(min=NEGLIGIBLE)
    lost = (columns * errors).sum(1, keepdim=True) / energy
    scales = _stored(scales / (1 - lost.clamp_(-_MOST_RESIZED, _MOST_RESIZED)), format)
    places = order.argsort(1)
    return _packed(codes[each, places].mT, scales[each, places[:, ::size] // size].mT, format)


def _order(importance: Tensor, size: int) -> Tensor:
    """Least important first, so rounded last. Groups stay whole, which keeps the file ordinary."""
    groups = importance.unflatten(1, (-1, size))
    columns: Tensor = (
        groups.argsort(stable=True) + torch.arange(0, importance.shape[1], size)[:, None]
    )
    return columns.take_along_dim(groups.sum(2).argsort(stable=True)[..., None], 1).flatten(1)


def _best_scales(group: Tensor, importance: Tensor, format: WeightFormat) -> Tensor:
    """group: [matrices, size, rows]. The extreme goes to the side that has more codes."""
    code, high, low = format.code, group.amax(1, keepdim=True), group.amin(1, keepdim=True)
    plain = _stored(torch.where(high >= -low, high, low) / code.lowest, format)
    steps, errors = group / plain, []
    for reach in _REACHES:
        miss = steps * reach
        miss -= miss.round().clamp_(code.lowest, code.highest)
        errors.append(importance @ miss.square_() / reach**2)
    best = torch.tensor(_REACHES)[torch.stack(errors, -1).argmin(-1)]
    return _stored(plain / best, format).squeeze(1)


def _stored(scales: Tensor, format: WeightFormat) -> Tensor:
    """As the file will have them, and never zero."""
    limits = torch.finfo(format.scale_dtype)
    least = max(NEGLIGIBLE, limits.tiny * limits.eps)
    return scales.abs().clamp_(min=least).copysign_(scales).to(format.scale_dtype).float()


def _packed(codes: Tensor, scales: Tensor, format: WeightFormat) -> QuantizedWeight:
    code = format.code
    packed = code.pack(code.encode(codes).contiguous())
    return QuantizedWeight(format, codes.shape[-1], packed, scales.to(format.scale_dtype))
