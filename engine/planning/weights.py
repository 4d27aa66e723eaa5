"""Where each parameter comes from, and which format it is kept in."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from ...reference.formats.weight_formats import WeightFormat
from ...reference.ops.quantize import CONVERSIONS
from ..blocks.param import Formats, Origin, Param, Precision
from ..blocks.parts import Part
from ..checkpoint.checkpoint import Checkpoint, Stored


class Found(NamedTuple):
    origin: Origin
    tensor: Stored


@dataclass(frozen=True)
class WeightPlan:
    #: Both by `Param.key`.
    found: Mapping[Origin, Found]
    formats: Formats
    #: The formats that unquantized tensors are converted to while they load.
    conversions: tuple[str, ...]

    @property
    def tensors(self) -> list[Stored]:
        return list({one.tensor.name: one.tensor for one in self.found.values()}.values())


def plan_weights(parts: Iterable[Part], checkpoint: Checkpoint, asked: str | None) -> WeightPlan:
    """`asked` is `quantization=`."""
    each_part = [part.params() for part in parts]
    conversion = _conversion(checkpoint, asked)
    converted = conversions(chain(*each_part), conversion) if conversion else {}
    found: dict[Origin, Found] = {}
    formats: dict[Origin, WeightFormat | None] = {}
    for params in each_part:
        origins = _spelled(params, checkpoint)
        tensors = [checkpoint.find(o.name, o.shape, o.kind, o.transposed) for o in origins]
        for param, origin, tensor in zip(params, origins, checkpoint.alike(tensors), strict=True):
            found[param.key], format = Found(origin, tensor), tensor.format
            if param.precision in converted:
                format = CONVERSIONS[converted[param.precision]]
            elif param.precision in ("decoded", "exact"):
                format = None
            formats[param.key] = format
    return WeightPlan(found, formats, tuple(dict.fromkeys(converted.values())))


def conversions(params: Iterable[Param], asked: str) -> dict[Precision, str]:
    """The format for each kind of a model's parameters.

    At 4 bits, 8 go to the matrices that lose most for their size. In a mixture those are all that
    every token passes through, as they are a small share of its weights.
    """
    wide = "int8" if CONVERSIONS[asked].code.bits < 8 else asked
    usual = wide if any(param.precision == "routed" for param in params) else asked
    return {"routed": asked, "usual": usual, "sensitive": wide, "int8": "int8", "decoded": "int8"}


def _spelled(params: Sequence[Param], checkpoint: Checkpoint) -> list[Origin]:
    """The spelling of which the checkpoint has most, so that a missing tensor is named in it."""
    votes = Counter(
        index
        for param in params
        if len(param.origins) > 1
        for index, origin in enumerate(param.origins)
        if checkpoint.has(origin.name)
    )
    best = min(votes, key=lambda index: (-votes[index], index), default=0)
    return [param.origins[best if len(param.origins) > 1 else 0] for param in params]


def _conversion(checkpoint: Checkpoint, asked: str | None) -> str | None:
    """A ready-quantized checkpoint stays as it is, and `asked` can only name what it has."""
    stored = checkpoint.quantization
    if asked in (None, checkpoint.file_format) or (stored and asked in stored.names):
        return None
    if stored:
        raise ValueError(
            f"the checkpoint is already quantized ({', '.join(stored.names)}), and is not "
            f"converted to {asked}; leave quantization unset"
        )
    if asked not in CONVERSIONS:
        raise ValueError(
            f"quantization is {asked!r}, but config.json has no such quantization_config; "
            f"unquantized weights can be converted to {', '.join(CONVERSIONS)}"
        )
    return asked
