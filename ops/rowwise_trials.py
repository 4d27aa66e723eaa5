"""The self-checks of the ops that treat each token on its own. Each tries the caller's spec."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..reference.ops.rms_norm import RmsNormSpec
from ..reference.ops.rope import RopeSpec
from ..reference.ops.route import RouteSpec

_POSITIONS = 4100, 300, 2, 1, 0
_TOKENS = len(_POSITIONS)

_Factory = Callable[[Any, torch.device], Any]


def random(dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator, device="cpu") / 4).to(device, dtype)


def _rms_norm(factory: _Factory, spec: RmsNormSpec, device: torch.device) -> Tensor:
    """Into a residual, and then in place and in groups."""
    kernel, weight = factory(spec, device), 4 * random(torch.float32, device, spec.width)
    x = 4 * random(spec.dtype, device, _TOKENS, 3, spec.width)
    out, residual = torch.zeros_like(x[:, :1]), 4 * random(torch.float32, device, *x[:, :1].shape)
    kernel.bind(x[:, :1], weight, out, residual, 0.5)()
    kernel.bind(x[:, 1:], weight, x[:, 1:])()
    return torch.cat([x, out, residual], dim=1)


def _rope(factory: _Factory, spec: RopeSpec, device: torch.device) -> Tensor:
    kernel, x = factory(spec, device), random(spec.dtype, device, 2, _TOKENS, 3, spec.head_dim)
    positions = torch.tensor(_POSITIONS, dtype=torch.int32, device=device)
    table = x.new_zeros(max(_POSITIONS) + 1, spec.head_dim, dtype=torch.float32)
    table[positions] = 4 * random(torch.float32, device, _TOKENS, spec.head_dim)
    kernel.bind(x[0], positions, table)()
    kernel.bind(x[1], positions, table, 2 * random(torch.float32, device, 2, *x.shape[2:]))()
    return x


def _route(factory: _Factory, spec: RouteSpec, device: torch.device) -> Tensor:
    """For each choice, at its expert: its weight plus the mean one, so that a light one counts."""
    kernel, logits = factory(spec, device), random(torch.float32, device, _TOKENS, spec.experts)
    biases = [None, random(torch.float32, device, spec.experts)] if spec.grouping else [None]
    weights = logits.new_zeros(len(biases), _TOKENS, spec.top_k)
    ids = torch.zeros_like(weights, dtype=torch.int32)
    for own in zip(ids, weights, biases, strict=True):
        kernel.bind(4 * logits, *own)()
    chosen = ids[..., None] == torch.arange(spec.experts, device=device)
    return chosen * (weights[..., None] + weights.abs().mean())


ROWWISE_TRIALS: dict[str, Callable[..., Tensor]] = {
    "rms_norm": _rms_norm,
    "rope": _rope,
    "route": _route,
}
