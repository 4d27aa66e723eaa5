"""What the attention kernels are compiled for: a layout's bytes, and the sizes of their tiles."""

import functools
from dataclasses import dataclass

import torch

from ....reference.formats.kv_codecs import Rotated, Uniform
from ....reference.formats.kv_formats import KvFormat
from ....reference.formats.latent_layout import Layout
from ....reference.formats.turboquant import centroids

#: The codecs' kinds, by the names in `reference.kv_codecs`. Their widths come from the codec.
PLAIN, E4M3, E5M2, UNIFORM, ROTATED = range(5)
_KINDS = {
    "bfloat16": PLAIN,
    "float16": PLAIN,
    "float8_e4m3fn": E4M3,
    "float8_e5m2": E5M2,
    "uniform8": UNIFORM,
    "uniform4": UNIFORM,
    "uniform3": UNIFORM,
    "rotated4": ROTATED,
    "rotated3": ROTATED,
}
_SMALLEST_DOT, _MOST_REGISTERS = 16, 255


@dataclass(frozen=True)
class Shape:
    """A compile-time argument. Offsets are in bytes, from the start of one head of a page.

    No field may be called `value` or `type`: the compiler, unlike the interpreter, takes those for
    attributes of the constant that wraps this.
    """

    block_size: int
    kv_heads: int
    #: Query heads for each KV head.
    group: int
    #: In latent pages, a key's first `head_dim` elements are its value, and `rope_dim` follow.
    head_dim: int
    rope_dim: int
    key_kind: int
    key_bits: int
    key_bytes: int
    key_unit: int
    #: The positive centroids of rotated keys; the others mirror them. Each is an int32 of two fp16
    #: numbers that add up to it, with the larger in its top half.
    levels: tuple[int, ...]
    value_kind: int
    value_bits: int
    value_bytes: int
    values_at: int
    key_parameters_at: int
    value_parameters_at: int
    head_bytes: int
    #: Whether every 16-bit field lies at an even address.
    aligned: bool
    #: A program holds `rows` queries (a row is one head of one token) and `tile` cached tokens at a
    #: time, each padded to `width` elements.
    rows: int
    tile: int
    width: int
    rope_width: int
    warps: int

    def options(self, *, amd: bool) -> dict[str, int]:
        """Three stages keep two tiles in flight. AMD's shared memory has no room for them."""
        usual = {"num_warps": self.warps, "num_stages": 1 if amd else 3, "enable_fp_fusion": True}
        # Left to itself, ptxas spills a few of a latent's registers to fit two programs at once.
        return usual | {"maxnreg": _MOST_REGISTERS} if self.rope_dim and not amd else usual


def can_read(kv_format: KvFormat) -> bool:
    key, value = _kinds(kv_format)
    return key is not None and value not in (None, ROTATED)


def can_write(kv_format: KvFormat) -> bool:
    return all(kind in (PLAIN, E4M3, E5M2) for kind in _kinds(kv_format))


def _kinds(kv_format: KvFormat) -> list[int | None]:
    return [_KINDS.get(c.name) if c else PLAIN for c in (kv_format.key, kv_format.value)]


def shape_for(layout: Layout, heads: int, *, even_pages: bool, decode: bool) -> Shape:
    """`even_pages` says that every page starts at an even address."""
    size, dim, key, value = layout.block_size, layout.value_dim, layout.key, layout.value
    values_at = size * key.code_bytes(dim)
    parameters_at = values_at + size * value.code_bytes(dim)
    rope_dim = layout.head_dim - dim
    width, rope_width = (max(_SMALLEST_DOT, 1 << (n - 1).bit_length()) for n in (dim, rope_dim))
    rows, tile, warps = _tiling(layout, width, decode)
    return Shape(
        block_size=size,
        kv_heads=layout.kv_heads,
        group=heads // layout.kv_heads,
        head_dim=dim,
        rope_dim=rope_dim,
        key_kind=_KINDS[key.name],
        key_bits=key.bits,
        key_bytes=key.code_bytes(dim),
        key_unit=key.unit_bytes(dim),
        levels=_levels(key.bits) if isinstance(key, Rotated) else (),
        value_kind=_KINDS[value.name],
        value_bits=value.bits,
        value_bytes=value.code_bytes(dim),
        values_at=values_at,
        key_parameters_at=parameters_at,
        value_parameters_at=parameters_at + 2 * size * key.parameters,
        head_bytes=layout.page_bytes // layout.kv_heads,
        aligned=even_pages and parameters_at % 2 == 0,
        rows=rows,
        tile=tile,
        width=width,
        rope_width=rope_width,
        warps=warps,
    )


def _tiling(layout: Layout, width: int, decode: bool) -> tuple[int, int, int]:
    """The rows, tile and warps with which a program stays in registers."""

    def fitting(elements: int, most: int = 64) -> int:
        return max(_SMALLEST_DOT, min(most, elements // width))

    warps = 4 if width <= 256 else 8
    if decode and layout.key.parameters:
        return _SMALLEST_DOT, fitting(4096), 8 if width >= 64 else 4
    if decode:
        return _SMALLEST_DOT, fitting(8192), warps
    if isinstance(layout.value, Uniform):
        return fitting(4096, most=32), fitting(4096, most=32), 8 if width >= 64 else 4
    return fitting(8192), fitting(4096), warps


@functools.cache
def _levels(bits: int) -> tuple[int, ...]:
    positive = centroids(bits).chunk(2)[1]
    high = positive.half()
    both = torch.stack([(positive - high).half(), high], 1)
    return tuple(both.view(torch.int32).flatten().tolist())
