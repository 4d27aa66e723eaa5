import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor


@dataclass(frozen=True)
class ClampedSwiGLU:
    """g * sigmoid(alpha * g) * (u + beta), with g = min(gate, limit) and u = up within ±limit.

    The defaults are gpt-oss's. NaN stays NaN.
    """

    limit: float = 7.0
    alpha: float = 1.702
    beta: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, Real):
                raise ValueError(f"{name} must be a number, not {value!r}")
        if not self.limit > 0:
            raise ValueError(f"limit must be positive, not {self.limit}")
        if not (0 < self.alpha < math.inf and math.isfinite(self.beta)):
            raise ValueError(f"alpha must be positive, and it and beta finite, not in {self}")

    @property
    def name(self) -> str:
        return "silu" if self == SILU else f"swiglu({self.limit:g}/{self.alpha:g}/{self.beta:g})"

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.beta)


SILU = ClampedSwiGLU(math.inf, 1.0, 0.0)
ACTIVATIONS = {"silu": SILU, "swigluoai": ClampedSwiGLU()}
