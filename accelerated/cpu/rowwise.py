"""The small ops that treat each token on its own: routing, RMSNorm and RoPE."""

import torch
from torch import Tensor

from ...reference.ops.rms_norm import RmsNormSpec
from ...reference.ops.rope import RopeSpec
from ...reference.ops.route import Grouping, RouteSpec
from ..tensors import dense, rows
from .call import Call, Native

_UNGROUPED = Grouping(0, 0, sigmoid=False)


class Route(Native):
    spec: RouteSpec

    def bind(
        self, logits: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None = None
    ) -> Call:
        spec, tokens = self.spec, len(logits)
        if bias is not None:
            dense("bias", bias, torch.float32, spec.experts)
        return self.call(
            "RouteArgs",
            logits=dense("logits", logits, torch.float32, tokens, spec.experts),
            bias=bias,
            ids=dense("ids", ids, torch.int32, tokens, spec.top_k),
            weights=dense("weights", weights, torch.float32, tokens, spec.top_k),
            tokens=tokens,
            experts=spec.experts,
            top_k=spec.top_k,
            renormalize=spec.renormalize,
            **vars(spec.grouping or _UNGROUPED),
        )


class RmsNorm(Native):
    spec: RmsNormSpec

    def bind(
        self,
        x: Tensor,
        weight: Tensor,
        out: Tensor,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Call:
        spec = self.spec
        shape = tokens, groups, width = len(x), x.shape[1], spec.width
        if residual is not None:
            dense("residual", residual, torch.float32, *shape)
        return self.call(
            "RmsNormArgs",
            x=rows("x", x, spec.dtype, *shape),
            weight=dense("weight", weight, torch.float32, width),
            residual=residual,
            out=rows("out", out, spec.dtype, *shape),
            tokens=tokens,
            groups=groups,
            width=width,
            dtype=spec.dtype,
            eps=spec.eps,
            scale=scale,
        )


class Rope(Native):
    spec: RopeSpec

    def bind(
        self, x: Tensor, positions: Tensor, table: Tensor, affine: Tensor | None = None
    ) -> Call:
        spec = self.spec
        if affine is not None:
            dense("affine", affine, torch.float32, 2, x.shape[1], spec.head_dim)
        return self.call(
            "RopeArgs",
            x=rows("x", x, spec.dtype, len(x), x.shape[1], spec.head_dim),
            positions=dense("positions", positions, torch.int32, len(x)),
            table=dense("table", table, torch.float32, len(table), spec.head_dim),
            affine=affine,
            tokens=len(x),
            heads=x.shape[1],
            head_dim=spec.head_dim,
            table_rows=len(table),
            dtype=spec.dtype,
        )
