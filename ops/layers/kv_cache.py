"""The paged KV cache, and attention over it."""

import copy
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from ...accelerated.cpu.memory import lazy_zeros
from ...reference.formats.kv_formats import kv_format
from ...reference.formats.kv_layout import KvLayout
from ...reference.ops.attention import AttentionSpec, KvSpec, KvWriteSpec
from ...reference.ops.kv_moves import KvCopySpec, KvExportSpec, KvGatherSpec, KvImportSpec
from ...registry import warn_once
from .. import checks
from ..catalog import select, select_together
from ..checks import Indices
from ..definitions import (
    DEFINITIONS,
    AttentionKernel,
    KvCopyKernel,
    KvExportKernel,
    KvGatherKernel,
    KvImportKernel,
    KvWriteKernel,
)
from .tracing import OPS, Traceable, custom_op, owner, traced

_INT32_MAX = 2**31 - 1
_FP32_MAX = torch.finfo(torch.float32).max
_KEYS_TO_JUDGE = 8
_HARMFUL_OFFSET = 3  # times the keys' spread: it costs them more than a bit and a half


def allocate_pages(num_blocks: int, page_bytes: int, device: torch.device) -> Tensor:
    """Zeroed pages. On the CPU they take up no memory until they are written."""
    if device.type == "cpu":
        return lazy_zeros(num_blocks * page_bytes).view(num_blocks, page_bytes)
    return torch.zeros(num_blocks, page_bytes, dtype=torch.uint8, device=device)


class PagedKVCache(Traceable):
    """One layer's keys and values, in `num_blocks` blocks of `block_size` tokens.

    Slot s is token s % block_size of block s // block_size. `backend` runs or raises. If it has
    only one of writing and attention, the best kernel there is does the other. Afterwards the
    attribute `backend` names the one that `paged_attention` uses on this cache.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_dim: int,
        kv_cache_dtype: str = "auto",
        dtype: torch.dtype = torch.bfloat16,
        device: str | torch.device = "cpu",
        backend: str = "auto",
    ) -> None:
        num_blocks = checks.positive_int("num_blocks", num_blocks)
        self._layout = layout = KvLayout(
            checks.positive_int("block_size", block_size),
            checks.positive_int("num_kv_heads", num_kv_heads),
            checks.positive_int("head_dim", head_dim),
            checks.float_dtype(dtype),
            kv_format(kv_cache_dtype),
        )
        device = checks.usable_device(device)
        specs = KvWriteSpec(layout), AttentionSpec(layout)
        write, attention = select_together(specs, device, backend)
        self.backend = attention.backend
        self._write: KvWriteKernel = write.factory(KvWriteSpec(layout), device)
        self._attention: AttentionKernel = attention.factory(AttentionSpec(layout), device)
        self._gather: KvGatherKernel = _mover(KvGatherSpec(layout), device, write.backend)
        self._copy: KvCopyKernel = _mover(KvCopySpec(layout), device, write.backend)
        self._export: KvExportKernel = _mover(KvExportSpec(layout), device, write.backend)
        self._import: KvImportKernel = _mover(KvImportSpec(layout), device, write.backend)
        self._pages = allocate_pages(num_blocks, layout.page_bytes, device)
        self._keys_unseen = layout.format.quantized

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes

    def write(self, key: Tensor, value: Tensor, slots: Indices) -> None:
        """Stores key and value, [tokens, num_kv_heads, head_dim]. A slot of -1 is skipped."""
        if torch.compiler.is_compiling():
            OPS.kv_write(self._handle, self._pages, *traced(key, value, slots))
            return
        layout, device = self._layout, self._pages.device
        key, value = DEFINITIONS["kv_write"].checked(self._write.spec, device, key=key, value=value)
        slots = checks.indices("slots", slots, (len(key),), device, -1, self._last_slot)
        used = slots[slots >= 0]
        if len(used.unique()) < len(used):
            raise ValueError("slots must not repeat")
        if self._keys_unseen and len(used) >= _KEYS_TO_JUDGE:
            self._keys_unseen = False
            _warn_of_shared_offset(key[slots >= 0], layout)
        self._write.bind(key, value, slots, self._pages)()

    def read(self, slots: Indices) -> tuple[Tensor, Tensor]:
        """The (key, value) in `slots`. A slot that was never written reads as zeros."""
        layout = self._layout
        if torch.compiler.is_compiling():
            vector = [layout.kv_heads, layout.head_dim], layout.dtype
            key, value = OPS.kv_read(self._handle, self._pages, *traced(slots), *vector)
            return key, value
        slots = checks.indices("slots", slots, ("tokens",), self._pages.device, 0, self._last_slot)
        shape = len(slots), layout.kv_heads, layout.head_dim
        key, value = (self._pages.new_empty(shape, dtype=layout.dtype) for _ in range(2))
        self._gather.bind(self._pages, slots, key, value)()
        return key, value

    def copy_blocks(self, sources: Indices, targets: Indices) -> None:
        """Copies block sources[i] over block targets[i]. No target may repeat or be a source."""
        sources = self._blocks("sources", sources)
        targets = self._blocks("targets", targets, len(sources), distinct=True)
        if torch.isin(targets, sources).any():
            raise ValueError("a block must not be both a source and a target")
        self._copy.bind(self._pages, sources, targets)()

    def export_blocks(self, blocks: Indices) -> Tensor:
        """These blocks' bytes, token-major: uint8 [blocks, block_size, num_kv_heads, slot bytes].

        A slot is the key's codes, the value's codes, and their bf16 parameters.
        """
        blocks = self._blocks("blocks", blocks)
        data = self._pages.new_empty(self._token_major_shape(len(blocks)))
        self._export.bind(self._pages, blocks, data)()
        return data

    def import_blocks(self, blocks: Indices, data: Tensor) -> None:
        """Overwrites blocks with what `export_blocks` gave for a cache of this format and dtype."""
        blocks = self._blocks("blocks", blocks, distinct=True)
        data = checks.tensor("data", data, (torch.uint8,), self._token_major_shape(len(blocks)))
        self._import.bind(self._pages, blocks, data.to(self._pages.device).contiguous())()

    def _blocks(
        self, name: str, blocks: Indices, count: int | str = "blocks", *, distinct: bool = False
    ) -> Tensor:
        blocks = checks.indices(name, blocks, (count,), self._pages.device, 0, len(self._pages) - 1)
        if distinct and len(blocks.unique()) < len(blocks):
            raise ValueError(f"{name} must not repeat")
        return blocks

    def _token_major_shape(self, blocks: int) -> tuple[int, ...]:
        return blocks, self._layout.block_size, self._layout.kv_heads, self._layout.slot_bytes

    @property
    def _last_slot(self) -> int:
        return len(self._pages) * self._layout.block_size - 1


def paged_attention(
    query: Tensor,
    cache: PagedKVCache,
    block_tables: Indices,
    seq_lens: Indices,
    query_lens: Indices | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention of each sequence's last `query_lens` tokens (default 1) over the cache.

    query is [tokens, heads, head_dim], sequence after sequence, and its tokens' keys and values
    must already be written. block_tables is [seqs, blocks]; entries that no query sees may hold
    any 32-bit value. `scale` defaults to head_dim ** -0.5. With `window`, a token sees itself and
    the window - 1 before it. sinks, [heads], are scores that join each softmax and have no value.
    """
    if not isinstance(cache, PagedKVCache):
        raise ValueError(f"cache must be a PagedKVCache, not {type(cache).__name__}")
    if torch.compiler.is_compiling():
        tensors = traced(query, block_tables, seq_lens, query_lens, sinks)
        return cast(
            Tensor, OPS.paged_attention(cache._handle, cache._pages, *tensors, scale, window)
        )
    layout, pages, device = cache._layout, cache._pages, cache._pages.device
    (query,) = DEFINITIONS["attention"].checked(cache._attention.spec, device, query=query)
    heads = query.shape[1]
    if not heads or heads % layout.kv_heads:
        raise ValueError(f"query has {heads} heads, not a multiple of {layout.kv_heads} KV heads")
    if scale is None:
        scale = layout.head_dim**-0.5
    if not isinstance(scale, float | Real) or not abs(scale) <= _FP32_MAX:
        raise ValueError(f"scale must be a finite number in fp32, not {scale!r}")
    scale = float(scale)
    if window is not None:
        window = min(checks.positive_int("window", window), _INT32_MAX)
    if sinks is not None:
        sinks = checks.floats("sinks", sinks, (heads,), device)
        sinks = (sinks if layout.dtype == torch.float64 else sinks.float()).contiguous()

    shape = "seqs", "blocks"
    if isinstance(block_tables, list | tuple) and not block_tables:
        block_tables = pages.new_empty(0, 0)  # an empty list has only one dimension
    tables = checks.indices("block_tables", block_tables, shape, device, ~_INT32_MAX, _INT32_MAX)
    longest = min(tables.shape[1] * layout.block_size, _INT32_MAX)
    lengths = checks.indices("seq_lens", seq_lens, (len(tables),), device, 0, longest)
    if query_lens is None:
        query_lens = torch.ones_like(lengths)
    queries = checks.indices("query_lens", query_lens, (len(tables),), device, 0, longest)
    if (queries > lengths).any():
        raise ValueError("query_lens (1 by default) must not exceed seq_lens")
    if (total := int(queries.sum())) != len(query):
        raise ValueError(f"query has {len(query)} tokens, but query_lens add up to {total}")
    seen = _blocks_seen(tables, lengths, queries, layout.block_size, window)
    checks.indices("the block_tables in use", seen, ("blocks",), device, 0, len(pages) - 1)

    out = query.new_empty(query.shape)
    cached = pages, tables.int(), lengths.int(), queries.int()
    cache._attention.bind(query, *cached, out, scale, window, sinks)()
    return out


def _over(handle: Tensor, pages: Tensor) -> PagedKVCache:
    """The cache, on the copy of its pages that a compiled graph may be working on."""
    cache: PagedKVCache = owner(handle)
    if pages.data_ptr() != cache._pages.data_ptr():
        cache = copy.copy(cache)
        cache._pages = pages
    return cache


@custom_op(
    "kv_write(Tensor cache, Tensor(a!) pages, Tensor key, Tensor value, Tensor slots) -> ()",
    lambda *_: None,
)
def _write(cache: Tensor, pages: Tensor, *arguments: Tensor) -> None:
    _over(cache, pages).write(*arguments)


@custom_op(
    "kv_read(Tensor cache, Tensor pages, Tensor slots, int[] shape, ScalarType dtype)"
    " -> (Tensor, Tensor)",
    lambda cache, pages, slots, shape, dtype: tuple(
        pages.new_empty(slots.shape[0], *shape, dtype=dtype) for _ in range(2)
    ),
)
def _read(cache: Tensor, pages: Tensor, slots: Tensor, *_: object) -> object:
    return _over(cache, pages).read(slots)


@custom_op(
    "paged_attention(Tensor cache, Tensor pages, Tensor query, Tensor block_tables,"
    " Tensor seq_lens, Tensor? query_lens, Tensor? sinks, float? scale, int? window) -> Tensor",
    lambda cache, pages, query, *_: query.new_empty(query.shape),
)
def _attend(cache: Tensor, pages: Tensor, query: Tensor, *arguments: Any) -> Tensor:
    *batch, sinks, scale, window = arguments
    return paged_attention(
        query, _over(cache, pages), *batch, scale=scale, window=window, sinks=sinks
    )


def _mover(spec: KvSpec, device: torch.device, writer: str) -> Any:
    """Moves follow the writer onto CUDA. Elsewhere they are torch's own copies, with no warning."""
    backend = "cuda" if writer == "cuda" else "reference"
    return select(spec, device, backend, or_below=True).require().factory(spec, device)


def _blocks_seen(
    tables: Tensor, lengths: Tensor, queries: Tensor, block_size: int, window: int | None
) -> Tensor:
    starts = torch.arange(tables.shape[1], device=tables.device) * block_size
    seen = (starts < lengths[:, None]) & (queries[:, None] > 0)
    if window:
        seen &= starts + block_size > (lengths - queries + 1 - window)[:, None]
    return tables[seen]


def _warn_of_shared_offset(key: Tensor, layout: KvLayout) -> None:
    offset = key.double().mean(0)
    spread = (key - offset).square().mean(0).sum(-1).sqrt()
    if (offset.norm(dim=-1) > _HARMFUL_OFFSET * spread).any():
        warn_once(
            f"These keys share a large offset, which uses up the precision of {layout.format.name}."
            " Subtract it before writing (softmax ignores it), or skip this layer: give it"
            " kv_cache_dtype='auto'."
        )
