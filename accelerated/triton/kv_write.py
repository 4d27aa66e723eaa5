"""Scatters keys and values into pages, in the formats that store one code for each element."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...reference.ops.attention import KvWriteSpec
from ...reference.ops.latent_attention import LatentWriteSpec
from ..tensors import check_gpu_pages, check_latents, check_vectors
from .attention.pages import E4M3, PLAIN
from .attention.shape import shape_for
from .bindable import Bindable
from .interpreter_safe import widen

_TOKENS_AT_ONCE = 16  # a page's usual length, so that a prefill writes whole runs of keys
_LATENT_SPAN = tl.constexpr(64)


class KvWrite(Bindable):
    spec: KvWriteSpec

    def bind(self, key: Tensor, value: Tensor, slots: Tensor, pages: Tensor) -> Callable[[], None]:
        layout, device, tokens = self.spec.layout, self._device, len(key)
        check_vectors(layout, key, value, slots, device)
        check_gpu_pages(layout, pages, device)
        shape = shape_for(layout, layout.kv_heads, even_pages=True, decode=True)
        return self._launch(
            kv_write,
            cdiv(tokens, _TOKENS_AT_ONCE) * layout.kv_heads,
            *(key, key.stride(0), value, value.stride(0), slots, pages, pages.stride(0)),
            *(tokens, len(pages), float(layout.key.scale), float(layout.value.scale)),
            shape,
            _TOKENS_AT_ONCE,
            warps=4 if shape.width <= 128 else 8,
        )


class LatentWrite(Bindable):
    spec: LatentWriteSpec

    def bind(self, latent: Tensor, slots: Tensor, pages: Tensor) -> Callable[[], None]:
        layout, tokens = self.spec.layout, len(latent)
        check_latents(layout, latent, slots, self._device)
        check_gpu_pages(layout, pages, self._device)
        return self._launch(
            latent_write,
            cdiv(tokens, _TOKENS_AT_ONCE) * cdiv(layout.head_dim, _LATENT_SPAN.value),
            *(latent, latent.stride(0), slots, pages, pages.stride(0)),
            *(tokens, len(pages), float(layout.key.scale)),
            shape_for(layout, 1, even_pages=True, decode=True),
            _TOKENS_AT_ONCE,
            warps=4,
        )


@triton.jit(do_not_specialize=("count", "blocks"))
def latent_write(
    latent: tl.tensor,
    latent_stride: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes one span of `ROWS` tokens. A slot outside the pages is skipped."""
    SPANS: tl.constexpr = (S.head_dim + S.rope_dim + _LATENT_SPAN - 1) // _LATENT_SPAN
    tokens = ((tl.program_id(0) // SPANS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[None, :]
    dims = (tl.program_id(0) % SPANS * _LATENT_SPAN + tl.arange(0, _LATENT_SPAN))[:, None]
    slot = tl.load(slots + tokens, mask=tokens < count, other=-1)
    live = (slot >= 0) & (slot // S.block_size < blocks) & (dims < S.head_dim + S.rope_dim)
    codes = _codes(tl.load(latent + tokens * latent_stride + dims, mask=live), scale, S.key_kind)
    to = (pages + slot // S.block_size * page_stride).to(tl.pointer_type(codes.dtype))
    tl.store(to + dims * S.block_size + slot % S.block_size, codes, mask=live)


@triton.jit(do_not_specialize=("count", "blocks"))
def kv_write(
    key: tl.tensor,
    key_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes one head of `ROWS` tokens. A slot outside the pages is skipped."""
    head = (tl.program_id(0) % S.kv_heads).to(tl.int64)
    tokens = ((tl.program_id(0) // S.kv_heads).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    dims = tl.arange(0, S.width)[None, :]
    slot = tl.load(slots + tokens, mask=tokens < count, other=-1)
    live = (slot >= 0) & (slot // S.block_size < blocks) & (dims < S.head_dim)
    start = slot // S.block_size * page_stride + head * S.head_bytes
    place, at = slot % S.block_size, head * S.head_dim + dims

    keys = _codes(tl.load(key + tokens * key_stride + at, mask=live), key_scale, S.key_kind)
    # Transposed, so that neighbouring threads take neighbouring tokens, as a page does.
    to = (pages + tl.trans(start)).to(tl.pointer_type(keys.dtype))
    tl.store(to + tl.trans(dims * S.block_size + place), tl.trans(keys), mask=tl.trans(live))
    values = tl.load(value + tokens * value_stride + at, mask=live)
    values = _codes(values, value_scale, S.value_kind)
    to = (pages + start + S.values_at).to(tl.pointer_type(values.dtype))
    tl.store(to + place * S.head_dim + dims, values, mask=live)


@triton.jit
def _codes(x: tl.tensor, scale: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == PLAIN:
        codes = x
    elif KIND == E4M3:
        codes = _fp8(tl.div_rn(widen(x), scale), 3, 448.0)
    else:
        codes = _fp8(tl.div_rn(widen(x), scale), 2, 57344.0)
    return codes


@triton.jit
def _fp8(x: tl.tensor, MANTISSA: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """Rounds to nearest, ties to even, and saturates. With no fp8 instruction: sm_80 has none."""
    BIAS: tl.constexpr = (1 << 6 - MANTISSA) - 1
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED
    normal = rounded - (127 - BIAS << MANTISSA)
    # In a sum with this power of two, fp32's last place is a step between subnormals.
    subnormal = (size + 1.0 * (1 << DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 0x7F
    code = tl.where(bits >> 23 > 127 - BIAS, normal, subnormal)
    return (tl.where(x == x, code, 0x7F) | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
