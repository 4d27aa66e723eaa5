"""The KV layout ops on CUDA. An index outside the cache is treated as -1."""

from typing import Any

import torch
from torch import Tensor

from ...reference.ops.attention import KvSpec
from ..native.kv_cache import cache_fields, vector_fields
from ..tensors import check_gpu_pages, dense
from .call import Launch


class _Kernel:
    def __init__(self, spec: KvSpec, device: torch.device) -> None:
        self.spec = spec
        self._device = torch.empty(0, device=device).device  # with its index
        # Uploads the codec's tables now, so that even binding can happen during a capture.
        no_pages = torch.empty(0, spec.layout.page_bytes, dtype=torch.uint8, device=device)
        cache_fields(spec.layout, no_pages, self._device)

    def _launch(self, struct: str, pages: Tensor, **fields: Any) -> Launch:
        check_gpu_pages(self.spec.layout, pages, self._device)
        cache = cache_fields(self.spec.layout, pages, self._device)
        return Launch(self.spec.op, struct, self._device, **cache, **fields)

    def _indices(self, name: str, tensor: Tensor, count: int) -> Tensor:
        return dense(name, tensor, torch.int64, count, device=self._device)

    def _vectors(self, key: Tensor, value: Tensor, slots: Tensor) -> dict[str, Any]:
        return vector_fields(self.spec.layout, key, value, slots, self._device)


class KvWrite(_Kernel):
    def bind(self, key: Tensor, value: Tensor, slots: Tensor, pages: Tensor) -> Launch:
        return self._launch("KvWriteArgs", pages, **self._vectors(key, value, slots))


class KvGather(_Kernel):
    def bind(self, pages: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> Launch:
        return self._launch("KvGatherArgs", pages, **self._vectors(key, value, slots))


class KvCopy(_Kernel):
    def bind(self, pages: Tensor, sources: Tensor, targets: Tensor) -> Launch:
        return self._launch(
            "KvCopyArgs",
            pages,
            sources=self._indices("sources", sources, len(sources)),
            targets=self._indices("targets", targets, len(sources)),
            count=len(sources),
        )


class KvConvert(_Kernel):
    """Exports or imports, as its spec says."""

    def bind(self, pages: Tensor, blocks: Tensor, token_major: Tensor) -> Launch:
        layout = self.spec.layout
        shape = len(blocks), layout.block_size, layout.kv_heads, layout.slot_bytes
        return self._launch(
            "KvConvertArgs",
            pages,
            token_major=dense("token_major", token_major, torch.uint8, *shape, device=self._device),
            blocks=self._indices("blocks", blocks, len(blocks)),
            count=len(blocks),
        )
