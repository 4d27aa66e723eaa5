"""Launches Triton's KV write, for the formats that store one code for each element."""

from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv

from ...reference.ops.attention import KvWriteSpec
from ..tensors import dense, rows
from .attention_shape import shape_for
from .kv_write_kernels import kv_write
from .launch import Bindable

_TOKENS_AT_ONCE = 16  # a page's usual length, so that a prefill writes whole runs of keys


class KvWrite(Bindable):
    spec: KvWriteSpec

    def bind(self, key: Tensor, value: Tensor, slots: Tensor, pages: Tensor) -> Callable[[], None]:
        layout, device, tokens = self.spec.layout, self._device, len(key)
        for name, tensor in (("key", key), ("value", value)):
            rows(
                name, tensor, layout.dtype, tokens, layout.kv_heads, layout.head_dim, device=device
            )
        dense("slots", slots, torch.int64, tokens, device=device)
        rows("pages", pages, torch.uint8, len(pages), layout.page_bytes, device=device)
        if not layout.format.quantized and (pages.data_ptr() | pages.stride(0)) % 2:
            raise ValueError("pages must be aligned to the elements that they hold")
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
