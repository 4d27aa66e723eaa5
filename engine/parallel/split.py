"""Divides a model among ranks: attention by heads, every MLP and expert by its width, and the
embedding and the LM head by tokens. Shares need not be equal; the first ranks get the larger ones.
"""

import math
from dataclasses import replace

from ...reference.formats.weight_formats import WeightFormat
from ...registry import UnsupportedError
from ..models.common.config import ModelConfig, Share

_WHOLE_BYTES = 2  # of codes
_WHOLE_VECTORS = 32


def share_of(whole: ModelConfig, rank: int, ranks: int) -> ModelConfig:
    """The config of one rank's share. If any rank's cannot be made, every rank raises."""
    if ranks == 1:
        return whole
    try:
        heads, kv_heads = _heads(whole, ranks)[rank]
        widths = tuple(_widths(whole, index, ranks)[rank] for index in range(len(whole.layers)))
        vocabulary = _dealt("tokens in the vocabulary", range(whole.vocab_size), 1, ranks)[rank]
    except UnsupportedError as error:
        raise UnsupportedError(f"tensor_parallel_size={ranks}: {error}") from None
    layers = (replace(one, width=len(w)) for one, w in zip(whole.layers, widths, strict=True))
    return replace(
        whole,
        heads=len(heads),
        kv_heads=len(kv_heads),
        layers=tuple(layers),
        share=Share(whole, rank, heads, kv_heads, widths, vocabulary),
    )


def _heads(config: ModelConfig, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. With too few KV heads, several ranks hold each."""
    columns, group = config.heads * config.head_dim, config.heads // config.kv_heads
    kept = math.lcm(*(_uncut(config, layer.out_format, columns) for layer in config.layers))
    unit = kept // math.gcd(kept, config.head_dim)
    if ranks <= config.kv_heads:
        dealt = _dealt("attention heads", range(config.heads), math.lcm(unit, group), ranks)
        return [(heads, range(heads.start // group, heads.stop // group)) for heads in dealt]
    if ranks % config.kv_heads or group % unit:
        raise UnsupportedError(f"{config.kv_heads} KV heads cannot be shared by {ranks} ranks")
    what, holders = "attention heads of a KV head", ranks // config.kv_heads
    return [
        (heads, range(kv, kv + 1))
        for kv in range(config.kv_heads)
        for heads in _dealt(what, range(kv * group, (kv + 1) * group), unit, holders)
    ]


def _widths(config: ModelConfig, index: int, ranks: int) -> list[range]:
    """Cuts between the format's blocks where it can, so that rounding is as it is unsplit."""
    width, format = config.layers[index].width, config.layers[index].experts_format
    unit = max(format.group, format.block) if format else _WHOLE_VECTORS
    if -(-width // unit) < ranks:
        unit = _uncut(config, format, width)
    return _dealt(f"intermediate features of layer {index}", range(width), unit, ranks)


def _uncut(config: ModelConfig, format: WeightFormat | None, columns: int) -> int:
    """How many columns must stay together. A conversion comes after the cut, and has no say."""
    if not (format and config.quantization):
        return 1
    return format.group if format.groups(columns) > 1 else _WHOLE_BYTES


def _dealt(what: str, whole: range, unit: int, ranks: int) -> list[range]:
    units = -(-len(whole) // unit)
    if units < ranks:
        together = f", which stay together in groups of {unit}," * (unit > 1)
        raise UnsupportedError(f"{len(whole)} {what}{together} are too few for {ranks} ranks")
    each, extra = divmod(units, ranks)
    starts = [(rank * each + min(rank, extra)) * unit for rank in range(ranks + 1)]
    return [whole[starts[rank] : starts[rank + 1]] for rank in range(ranks)]
