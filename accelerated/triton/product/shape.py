"""What the matrix products are compiled for: a weight's format, and the sizes of their tiles."""

import struct
from dataclasses import dataclass

import torch

from ....reference.formats.weight_codes import FP8, INT8, MXFP4, TableCode
from ....reference.formats.weight_formats import WeightFormat

#: UNSIGNED codes have 4 to 6 bits.
PLAIN, E4M3, E2M1, SIGNED8, UNSIGNED, TABLED = range(6)
_KINDS = {FP8: E4M3, MXFP4: E2M1, INT8: SIGNED8}
_PLAIN_BLOCK = 64
#: Tensor cores would round fp32. Without them a thread holds whole blocks, so the tile is small.
_FP32_TILING = 32, 8, 1, 8, 2

#: Rows of activations have a multiple of this many elements, so that they load as vectors. A tile
#: has at least twice as many features, so that `gate_up` leaves none of a row unwritten.
ALIGNMENT = 16
#: The most tokens for each matrix at which the small tile is used, and the middle one.
TILE_LIMITS = 12, 64


@dataclass(frozen=True)
class Shape:
    """A compile-time argument. No field may be called `value` or `type`; see attention's."""

    kind: int
    #: The input features that are summed before a scale is applied.
    block: int
    #: The elements that store one row's block: plain weights, int8, or else words of codes.
    stored: int
    #: The blocks that share a scale; 0 is the whole row.
    group: int
    zero_points: bool
    minimums: bool
    #: The subscales of a block: 0, 1 or 2.
    subscales: int
    #: The bits of a code beyond its nibble.
    high_bits: int
    #: The unsigned value that stands for zero, and TABLED's values as the bytes of four int32.
    zero: int
    table: tuple[int, ...]
    #: A program multiplies `features` rows of the weight by `tokens` tokens, `lanes` blocks at a
    #: time. Each lane has its own sums, so the warps of a narrow tile share out the depth.
    features: int
    tokens: int
    lanes: int
    warps: int
    stages: int

    @property
    def integer(self) -> bool:
        return self.kind not in (PLAIN, E4M3)

    def options(self) -> dict[str, int]:
        """AMD's shared memory has no room for tiles in flight."""
        stages = 1 if torch.version.hip else self.stages
        return {"num_warps": self.warps, "num_stages": stages, "enable_fp_fusion": True}


def shape_for(format: WeightFormat | None, dtype: torch.dtype, tokens: float) -> Shape:
    """For a call that multiplies each matrix by about this many tokens."""
    wide = dtype == torch.float32 and not (format and format.quantizes_activations)
    if not format:
        plain = PLAIN, _PLAIN_BLOCK, _PLAIN_BLOCK, 0, False, False, 0, 0, 0, ()
        return Shape(*plain, *(_FP32_TILING if wide else _tiling(16, tokens)))
    code, block, table = format.code, format.block, tuple[int, ...]()
    if isinstance(code, TableCode):
        table = struct.unpack("<4i", bytes(value - code.lowest for value in code.table))
    kind = _KINDS.get(code, TABLED if table else UNSIGNED)
    return Shape(
        kind,
        block,
        block if kind == SIGNED8 else block * (8 if kind == E4M3 else 4) // 32,
        format.group // block,
        format.zero_points,
        format.minimums,
        block // format.subgroup if format.subgroup else 0,
        code.bits % 4,
        -code.lowest,
        table,
        *(_FP32_TILING if wide else _tiling(8 if block > 32 else 4, tokens)),
    )


def _tiling(bits: int, tokens: float) -> tuple[int, int, int, int, int]:
    """Features, tokens, lanes, warps and stages. Every format with short blocks counts as 4 bits.

    Few tokens wait for memory, so their tiles are narrow and deep: that gives many programs, each
    with several steps' weights in flight. Many tokens wait for the tensor cores.
    """
    if tokens <= TILE_LIMITS[0]:
        narrowest = 16 if torch.version.hip else 8  # that the matrix instructions take
        return 32, narrowest, 8 if bits == 4 else 4, 4, 3 if bits == 8 else 4
    if tokens <= TILE_LIMITS[1]:
        return (32, 16, 4, 4, 3) if bits == 8 else (32, 32, 4, 4, 3)
    return 128, 128 if bits == 16 else 64, 1, 8, 3


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT
