"""Error budgets, and the terms that records derive theirs from.

A row is an output's last dimension. Its error is its largest distance from the fp64 oracle, and
each row has its own budget, so neither a wrong element nor a small row can hide in a mean.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

#: The unit roundoff of fp32, which every kernel computes in.
U32 = 2.0**-24


@dataclass(frozen=True)
class Expected:
    value: Tensor
    #: The error allowed in each row, [..., 1]. None asks for the same bits as `value`.
    budget: Tensor | None = None

    def used(self, actual: Tensor) -> Tensor:
        """The share of its budget that each row of `actual` takes; over 1 is a failure.

        Where the oracle rounds to infinity or is NaN, only the same counts as right.
        """
        if self.budget is None:
            return torch.where(same_bits(actual, self.value).all(-1), 0.0, torch.inf)
        rounded = self.value.to(actual.dtype)
        error = (actual.double() - self.value).abs().nan_to_num(torch.inf, torch.inf)
        matches = (actual == rounded) | (actual.isnan() & rounded.isnan())
        error = torch.where(rounded.isfinite(), error, torch.where(matches, 0.0, torch.inf))
        return (error / self.budget).amax(-1)


def judge(expected: Mapping[str, Expected], outputs: Mapping[str, Tensor]) -> tuple[float, str]:
    """The largest share of its budget that any row takes, and what is wrong, if anything."""
    worst, problem = 0.0, ""
    for name, actual in outputs.items():
        used = expected[name].used(actual).nan_to_num(torch.inf, torch.inf)
        if not problem and len(wrong := (used > 1).nonzero()):
            share = float(used[tuple(wrong[0])])
            how = "is wrong" if share == torch.inf else f"is {share:.3g}x over its error budget"
            problem = (
                f"row {wrong[0].tolist()} of {name} {how} ({len(wrong)} of {used.numel()} rows)"
            )
        worst = max(worst, float(used.max()) if used.numel() else 0.0)
    return worst, problem


def rounded_once(exact: Tensor, dtype: torch.dtype, arithmetic: Tensor) -> Expected:
    """For a result that errs by up to `arithmetic` in fp32, and is then rounded to `dtype`."""
    bound = rounding_error(exact, dtype) + arithmetic
    bound = torch.where(exact.to(dtype).isfinite() & bound.isfinite(), bound, 0.0)
    return Expected(exact, bound.amax(-1, keepdim=True).clamp(min=underflow_error(dtype)))


def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def rounding_error(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The most that rounding `x` to the nearest `dtype` loses."""
    return (roundoff(dtype) * x.abs()).clamp(min=underflow_error(dtype))


def underflow_error(dtype: torch.dtype) -> float:
    """fp16 must keep its subnormals. Those of bf16 and fp32 may be flushed, as hardware does."""
    tiny = torch.finfo(dtype).tiny
    return tiny * roundoff(dtype) if dtype == torch.float16 else tiny


def sum_error(terms: int | Tensor, squares: Tensor, total: Tensor) -> Tensor:
    """What an fp32 sum loses, given the sum of its terms' squares and its exact total.

    Take the worst order, one running sum. Each addition errs independently, by about 0.42 U32 of
    the partial sum, and the partial sums are of the size s = sqrt(squares + total²) whether or not
    the terms cancel. That makes a standard deviation of at most about 0.3 U32 sqrt(terms) s; the
    bound is nearly seven of those.
    """
    return 2 * U32 * (terms * (squares + total.square())).sqrt()


def same_bits(a: Tensor, b: Tensor) -> Tensor:
    """Elementwise, so that NaN equals the same NaN and 0 differs from -0."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return a.view(integers) == b.view(integers)
