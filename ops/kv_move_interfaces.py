"""The interfaces of the ops that move KV pages, as in interfaces.py. Indices are int64."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..reference.ops.attention import KvSpec
from ..reference.ops.kv_moves import copy_blocks, export_blocks, gather, import_blocks


class _KvMoveKernel:
    def __init__(self, spec: KvSpec, device: torch.device) -> None:
        self.spec = spec


class KvGatherKernel(_KvMoveKernel):
    def bind(
        self, pages: Tensor, slots: Tensor, key: Tensor, value: Tensor
    ) -> Callable[[], object]:
        def call() -> None:
            key[:], value[:] = gather(self.spec.layout, pages, slots)

        return call


class KvCopyKernel(_KvMoveKernel):
    def bind(self, pages: Tensor, sources: Tensor, targets: Tensor) -> Callable[[], object]:
        return lambda: copy_blocks(pages, sources, targets)


class KvExportKernel(_KvMoveKernel):
    def bind(self, pages: Tensor, blocks: Tensor, token_major: Tensor) -> Callable[[], object]:
        return lambda: token_major.copy_(export_blocks(self.spec.layout, pages, blocks))


class KvImportKernel(_KvMoveKernel):
    def bind(self, pages: Tensor, blocks: Tensor, token_major: Tensor) -> Callable[[], object]:
        return lambda: import_blocks(self.spec.layout, pages, blocks, token_major)


KV_MOVES: dict[str, Callable[..., object]] = {
    "kv_gather": KvGatherKernel,
    "kv_copy": KvCopyKernel,
    "kv_export": KvExportKernel,
    "kv_import": KvImportKernel,
}
