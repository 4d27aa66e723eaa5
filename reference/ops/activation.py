import math
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

from torch import Tensor


@dataclass(frozen=True)
class ClampedSwiGLU:
    """g * sigmoid(alpha * g) * (u + beta), with g = min(gate, limit) and u = up within ±limit.

    The defaults are gpt-oss's. With `cubic`, the sigmoid's argument is also multiplied by
    1 + cubic * g², as in GELU's tanh form. NaN stays NaN.
    """

    #: The projections that it takes.
    inputs: ClassVar[tuple[str, ...]] = "gate", "up"
    limit: float = 7.0
    alpha: float = 1.702
    beta: float = 1.0
    cubic: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, Real):
                raise ValueError(f"{name} must be a number, not {value!r}")
        if not self.limit > 0:
            raise ValueError(f"limit must be positive, not {self.limit}")
        if not (0 < self.alpha < math.inf and math.isfinite(self.beta)):
            raise ValueError(f"alpha must be positive, and it and beta finite, not in {self}")
        if not 0 <= self.cubic < math.inf:
            raise ValueError(f"cubic must be finite and not negative, not {self.cubic}")

    @property
    def name(self) -> str:
        numbers = "/".join(f"{n:g}" for n in list(vars(self).values())[: 3 + bool(self.cubic)])
        return {SILU: "silu", GELU: "gelu_tanh"}.get(self, f"swiglu({numbers})")

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        z = self.alpha * gate
        if self.cubic:
            z = z * (1 + self.cubic * gate * gate)
        return gate * z.sigmoid() * (up + self.beta)


@dataclass(frozen=True)
class SquaredRelu:
    """max(up, 0)², with no gate. NaN stays NaN."""

    inputs: ClassVar[tuple[str, ...]] = ("up",)
    name: ClassVar[str] = "relu2"

    def __call__(self, up: Tensor) -> Tensor:
        return up.relu().square()


Activation = ClampedSwiGLU | SquaredRelu
SQUARED_RELU = SquaredRelu()
SILU = ClampedSwiGLU(math.inf, 1.0, 0.0)
GELU = ClampedSwiGLU(math.inf, 2 * math.sqrt(2 / math.pi), 0.0, 0.044715)
ACTIVATIONS = {"silu": SILU, "gelu_tanh": GELU, "swigluoai": ClampedSwiGLU()}
