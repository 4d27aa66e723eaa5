"""The second moments of a matrix's inputs, estimated from few tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 512, 128
#: What even a long text leaves in doubt about other texts.
_LEAST_DAMPING = 0.5
#: A sample of this many tokens is trusted as much as what was assumed without it.
_TRUSTED = 512


class Moments(NamedTuple):
    #: The mean of xᵀx.
    mean: Tensor
    #: How many equally weighted tokens would tell as much.
    tokens: float

    def backed_by(self, others: "Moments") -> "Moments":
        """An expert that saw few tokens leans on what all of its layer's saw."""
        tokens = self.tokens + _TRUSTED
        return Moments(others.mean.lerp(self.mean, self.tokens / tokens), tokens)

    def damped(self) -> Tensor:
        """Positive definite. The fewer the tokens, the nearer it is to a multiple of the identity,
        under which each weight is simply rounded to nearest.
        """
        diagonal = self.mean.diagonal()
        if not (size := float(diagonal.mean())) > 0:
            return torch.eye(len(diagonal))
        damped, diagonal = self.mean / size, diagonal / size
        typical = diagonal.median().clamp(min=0.01)  # a few features may be vastly larger
        trust = self.tokens / (self.tokens + _TRUSTED)
        damping = _LEAST_DAMPING + len(diagonal) / self.tokens
        damped.diagonal().add_(typical.lerp(diagonal, trust / 2), alpha=damping)
        return damped


def moments_of(
    x: Tensor, weights: Tensor | None = None, through: Callable[[Tensor], Tensor] = lambda x: x
) -> Moments:
    """Of through(x). x: [tokens, features]; weights: how much each token counts."""
    weights = torch.ones(len(x)) if weights is None else weights.abs()
    shares = weights / weights.sum().clamp(min=1e-30)
    width = through(x[:0].float()).shape[1]
    mean = torch.zeros(width, width)
    for rows, share in zip(x.split(_TOKENS_AT_ONCE), shares.split(_TOKENS_AT_ONCE), strict=True):
        y = through(rows.float()) * share.sqrt()[:, None]
        for first in range(0, width, _ROWS_AT_ONCE):  # it is symmetric, so half is enough
            strip = slice(first, first + _ROWS_AT_ONCE)
            mean[strip, first:].addmm_(y[:, strip].T, y[:, first:])
    mean = mean.triu_() + mean.triu(1).T
    return Moments(mean, 1 / spread if (spread := float(shares.square().sum())) else 0)
