"""Launches the small ops that treat each token on its own: routing, RMSNorm and RoPE."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...reference.ops.rms_norm import RmsNormSpec
from ...reference.ops.rope import RopeSpec
from ...reference.ops.route import Grouping, RouteSpec
from ..tensors import dense, rows
from .launch import Bindable
from .route_kernels import Router, route
from .rowwise_kernels import rms_norm, rope

_WARP_ELEMENTS = 256  # 16 bytes of bf16 for each thread
_MOST_WARPS = 16


def tile_for(width: int, elements: int) -> tuple[int, int, int]:
    """The rows, columns and warps of a program that takes whole rows, and `elements` or more."""
    columns = next_power_of_2(max(width, 1))
    height = max(1, elements // columns)
    return height, columns, min(max(1, height * columns // _WARP_ELEMENTS), _MOST_WARPS)


class Route(Bindable):
    spec: RouteSpec

    def bind(
        self, logits: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None = None
    ) -> Callable[[], None]:
        spec, tokens, check = self.spec, len(logits), partial(dense, device=self._device)
        check("logits", logits, torch.float32, tokens, spec.experts)
        check("ids", ids, torch.int32, tokens, spec.top_k)
        check("weights", weights, torch.float32, tokens, spec.top_k)
        if bias is not None:
            check("bias", bias, torch.float32, spec.experts)
        grouping = spec.grouping or Grouping(1, 1, sigmoid=False)
        size = spec.experts // grouping.groups
        router = Router(
            spec.experts,
            spec.top_k,
            spec.renormalize,
            spec.grouping is not None,
            size,
            grouping.top_groups,
            grouping.sigmoid,
        )
        groups, members = next_power_of_2(grouping.groups), next_power_of_2(size)
        # Each choice is a reduction, which within one warp needs no barrier.
        height, _, warps = tile_for(groups * members, _WARP_ELEMENTS // 2)
        arguments = logits, bias, ids, weights, tokens, float(grouping.scale), router
        tile = height, groups, members
        return self._launch(route, cdiv(tokens, height), *arguments, *tile, warps=warps)


class RmsNorm(Bindable):
    spec: RmsNormSpec

    def bind(
        self,
        x: Tensor,
        weight: Tensor,
        out: Tensor,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Callable[[], None]:
        spec, device = self.spec, self._device
        shape = tokens, groups, width = len(x), x.shape[1], spec.width
        rows("x", x, spec.dtype, *shape, device=device)
        rows("out", out, spec.dtype, *shape, device=device)
        dense("weight", weight, torch.float32, width, device=device)
        if residual is not None:
            dense("residual", residual, torch.float32, *shape, device=device)
        height, columns, warps = tile_for(width, 4 * _WARP_ELEMENTS)
        count, tensors = tokens * groups, (x, x.stride(0), weight, residual, out, out.stride(0))
        sizes = count, float(spec.eps), float(scale), groups, width, height, columns
        return self._launch(rms_norm, cdiv(count, height), *tensors, *sizes, warps=warps)


class Rope(Bindable):
    spec: RopeSpec

    def bind(
        self, x: Tensor, positions: Tensor, table: Tensor, affine: Tensor | None = None
    ) -> Callable[[], None]:
        spec, device, (tokens, heads) = self.spec, self._device, x.shape[:2]
        rows("x", x, spec.dtype, tokens, heads, spec.head_dim, device=device)
        dense("positions", positions, torch.int32, tokens, device=device)
        dense("table", table, torch.float32, len(table), spec.head_dim, device=device)
        if affine is not None:
            dense("affine", affine, torch.float32, 2, heads, spec.head_dim, device=device)
        height, columns, warps = tile_for(spec.head_dim // 2, 2 * _WARP_ELEMENTS)
        count, tensors = tokens * heads, (x, x.stride(0), positions, table, affine)
        sizes = count, len(table), heads, spec.head_dim // 2, height, columns
        return self._launch(rope, cdiv(count, height), *tensors, *sizes, warps=warps)
