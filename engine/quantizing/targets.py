"""Which tensors the new checkpoint has quantized, under what names and in which formats."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ...reference.formats.weight_codes import CODES, INT8
from ...reference.formats.weight_formats import WeightFormat
from ..blocks.param import Origin, Param
from ..blocks.parts import Bank
from ..planning.plan import Plan
from ..planning.weights import conversions

#: In order of preference; the file's groups must all be full. Below 128, `int8` also rounds its
#: activations in shorter blocks.
_GROUPS = 64, 32


class Target(NamedTuple):
    name: str
    format: WeightFormat
    #: Whether it belongs to one of several experts.
    routed: bool
    #: For an embedding, the tensors that it stands for: itself, and any head that is tied to it.
    shared: tuple[str, ...]


#: By `Param.key`.
Targets = Mapping[Origin, Target]


def plan_targets(plan: Plan) -> Targets:
    """By the rule of `quantization="int4"`. What is decoded as it loads stays unquantized."""
    parts = [part for one in plan.blocks for part in one.parts.values()]
    codes = conversions((param for part in parts for param in part.params()), "int4")
    targets = {}
    for part in parts:
        params = [p for p in part.params() if p.precision in codes and p.precision != "decoded"]
        names = {param.key: _name(plan, param) for param in params}
        # A tensor has one format: that of most of its rows. So has an MLP, for transformers' sake.
        owners = {key: "" if isinstance(part, Bank) else name for key, name in names.items()}
        votes: dict[str, Counter[str]] = {owner: Counter() for owner in owners.values()}
        for param in params:
            votes[owners[param.key]][codes[param.precision]] += param.size
        width = math.gcd(*(param.shape[1] for param in params))
        group = next((size for size in _GROUPS if width % size == 0), 0)
        for param in params:
            code = CODES[votes[owners[param.key]].most_common(1)[0][0]]
            format = WeightFormat(code if group else INT8, group, plan.dtype)
            shared = tuple(origin.name for origin in param.origins if param.key.kind == "Embedding")
            routed = param.precision == "routed"
            targets[param.key] = Target(names[param.key], format, routed, shared)
    return targets


def _name(plan: Plan, param: Param) -> str:
    """compressed-tensors has no stacked experts, so each gets modules of its own."""
    found = plan.weights.found[param.key].origin
    if param.precision == "routed" or found.expert is not None:
        return next(origin.name for origin in param.origins if origin.kind == "Linear")
    return found.name
