"""Launches Triton's paged attention.

Every grid and scratch size follows from the tensors' shapes, so a bound call can be captured in a
graph once it has run. It cannot raise for a bad index either: a block id outside the pages, or a
length that does not fit its table or its queries, gives NaN to the rows that depend on it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....reference.formats.kv_codecs import Rotated
from ....reference.formats.turboquant import rotation
from ....reference.ops.attention import AttentionSpec
from ....reference.ops.latent_attention import LatentAttentionSpec
from ...tensors import check_attention, rows
from ..interpreter_safe import launching_on
from . import kernels
from .kernels import Batch, Partials
from .pages import E4M3_GAIN
from .shape import E4M3, Shape, shape_for
from .softmax import Cache, Output

_NO_WINDOW = 2**31 - 1
# Several programs are resident on a multiprocessor, and several rounds of them even out the tail.
_PROGRAMS_PER_PROCESSOR = 16
# Even in a large batch, or one long context among short ones would be left to a single program.
_FEWEST_SPLITS = 4


class _Attending:
    def __init__(self, spec: AttentionSpec | LatentAttentionSpec, device: torch.device) -> None:
        self.spec = spec
        layout = spec.layout
        self._rotation: Tensor | None = None
        if isinstance(layout.key, Rotated):
            self._rotation = rotation(layout.head_dim).to(device, torch.float32)
        self._device = torch.empty(0, device=device).device  # with its index
        self.processors = 1
        if device.type == "cuda":
            self.processors = torch.cuda.get_device_properties(device).multi_processor_count

    def _bind(
        self,
        query: Tensor,
        rope_query: Tensor | None,
        pages: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        query_lens: Tensor,
        out: Tensor,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Callable[[], None]:
        layout, device = self.spec.layout, self._device
        tokens, heads = query.shape[:2]
        seqs, table_width = block_tables.shape
        check_attention(
            layout,
            query,
            rope_query,
            block_tables,
            seq_lens,
            query_lens,
            out,
            window,
            sinks,
            device,
        )
        rows("pages", pages, torch.uint8, len(pages), layout.page_bytes, device=device)
        if sinks is None:
            sinks = torch.full((heads,), -math.inf, dtype=torch.float32, device=device)

        even = (pages.data_ptr() | pages.stride(0)) % 2 == 0
        decode = shape_for(layout, heads, even_pages=even, decode=True)
        prefill = shape_for(layout, heads, even_pages=even, decode=False)
        scale *= math.log2(math.e) * layout.key.scale * _gain(decode.key_kind)
        window = min(window or _NO_WINDOW, _NO_WINDOW)
        cache = Cache(pages, pages.stride(0), len(pages), scale, window)
        output = Output(out, out.stride(0), sinks, layout.value.scale * _gain(decode.value_kind))
        longest = min(window, table_width * layout.block_size)
        # A batch that can be all decodes is run as if it were, and saves a launch.
        few = tokens if tokens <= seqs else 1
        sizes = seqs, tokens, table_width, few
        rope = query if rope_query is None else rope_query
        rest = rope, rope.stride(0), block_tables, seq_lens, query_lens

        def call() -> None:
            if not tokens or not seqs:
                return
            with launching_on(device):
                queries = self._in_key_basis(query, decode)
                batch = Batch(queries, queries.stride(0), *rest)
                if tokens > seqs:
                    # Each sequence's last task may be short.
                    tasks = tokens * prefill.group // prefill.rows + min(seqs, tokens // 2)
                    kernels.prefill[(tasks * layout.kv_heads,)](
                        batch, cache, output, *sizes, prefill, **prefill.options(amd=_on_amd())
                    )
                self._decode(batch, cache, output, sizes, longest, decode)

        return call

    def _in_key_basis(self, query: Tensor, shape: Shape) -> Tensor:
        if self._rotation is None:
            return query
        rotated = query.new_empty(query.shape, dtype=torch.float32)
        count, side = len(query) * query.shape[1], kernels.ROTATE_TILE.value
        grid = -(-count // side), -(-shape.head_dim // side)
        kernels.rotate[grid](
            query, query.stride(0), self._rotation, rotated, count, shape, enable_fp_fusion=True
        )
        return rotated

    def _decode(
        self,
        batch: Batch,
        cache: Cache,
        output: Output,
        sizes: tuple[int, int, int, int],
        longest: int,
        shape: Shape,
    ) -> None:
        decodes, heads = min(sizes[:2]), shape.kv_heads * shape.group
        programs = decodes * shape.kv_heads * -(-shape.group // shape.rows)
        wanted = max(_FEWEST_SPLITS, _PROGRAMS_PER_PROCESSOR * self.processors // programs)
        possible = max(1, -(-longest // kernels.SHORTEST_SPLIT.value))
        splits = min(wanted, possible, kernels.MOST_SPLITS.value)
        # Taken for the call and not at binding, so that all layers share the same memory.
        new = output.sinks.new_empty
        partials = Partials(
            new(decodes, 2, dtype=torch.int32),
            new(decodes, heads, splits),
            new(decodes, heads, splits),
            new(decodes, heads, splits, shape.head_dim),
        )
        kernels.decode[programs, splits](
            batch, cache, output, partials, *sizes, shape, **shape.options(amd=_on_amd())
        )
        if splits > 1:
            kernels.merge[(decodes * heads,)](
                output, partials, splits, shape, enable_fp_fusion=True
            )


class Attention(_Attending):
    def bind(self, query: Tensor, *rest: Any) -> Callable[[], None]:
        return self._bind(query, None, *rest)


class LatentAttention(_Attending):
    bind = _Attending._bind


def _gain(kind: int) -> float:
    return E4M3_GAIN if kind == E4M3 else 1.0


def _on_amd() -> bool:
    return torch.version.hip is not None
