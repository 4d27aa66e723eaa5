"""All that is decided before weights load: the blocks' shares, the kernels and the memory."""

import bisect
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ...accelerated.cpu.kernels import KERNELS as CPU_KERNELS
from ...reference.formats.kv_formats import KvFormat
from ...reference.ops.quantize import QuantizeSpec
from ...registry import Selection, Spec, UnsupportedError, warn_once
from ..blocks.block import Block
from ..blocks.parts import Part, Work, bytes_of
from ..blocks.split import Split
from ..blocks.vocabulary import Vocabulary
from ..cache.layout import CacheLayout, lay_out
from ..cache.retention import Pages
from ..cache.states import KvState, State
from ..checkpoint.checkpoint import Checkpoint
from ..models.common.description import Description
from ..parallel.place import Place
from .kernels import Kernels
from .kv_formats import kv_formats
from .options import Options
from .placement import cache_memory, free_memory
from .weights import WeightPlan, plan_weights

_LEAST_DEFAULT_LENGTH = 512


@dataclass(frozen=True)
class BlockPlan:
    """One rank's share of a block."""

    block: Block
    parts: Mapping[str, Part]
    #: Both by the parts' names.
    specs: Mapping[str, list[Spec]]
    work: Mapping[str, Work]
    state: State | None

    @property
    def size(self) -> int:
        """How many weights it has."""
        return sum(param.size for part in self.parts.values() for param in part.params())


@dataclass(frozen=True)
class Plan:
    """One rank's. Its blocks, kernels and bytes are those of the rank's share."""

    model: str
    place: Place
    device: torch.device
    description: Description
    options: Options
    dtype: torch.dtype
    weights: WeightPlan
    #: The vocabulary comes first.
    blocks: Sequence[BlockPlan]
    selections: list[Selection]
    cache: CacheLayout
    skipped_layers: list[int]
    num_blocks: int
    max_model_len: int
    weight_bytes: int
    working_bytes: int
    available_bytes: int

    @property
    def vocab_size(self) -> int:
        return self.description.vocabulary.size

    @property
    def invariant(self) -> bool:
        return all(selection.require().invariant for selection in self.selections)

    @functools.cached_property
    def native(self) -> bool:
        """Whether only the C++ kernels compute its steps."""
        kernels = (selection.require() for selection in self.selections)
        return not self.options.debug and all(kernel in CPU_KERNELS for kernel in kernels)

    @property
    def kv_bytes(self) -> int:
        return self.num_blocks * self.cache.block_bytes

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.kv_bytes

    @property
    def concurrency(self) -> float:
        """How many requests of the greatest length the cache holds at once."""
        chunk = self.options.max_num_batched_tokens
        return self.num_blocks / self.cache.blocks_for(self.max_model_len, chunk)

    @property
    def kv_tokens(self) -> int:
        if set(self.cache.retentions) == {Pages()}:
            return self.num_blocks // len(self.cache.groups) * self.cache.block_size
        return int(self.concurrency * self.max_model_len)

    def check_memory(self) -> None:
        if self.needed_bytes > self.available_bytes:
            raise MemoryError(
                f"too little memory for {self.model}: it needs {size(self.needed_bytes)} "
                f"(weights {size(self.weight_bytes)}, KV cache {size(self.kv_bytes)}, working "
                f"{size(self.working_bytes)}), and {size(self.available_bytes)} is free"
            )


def make_plan(
    description: Description,
    checkpoint: Checkpoint,
    options: Options,
    kernels: Kernels,
    place: Place,
) -> Plan:
    """A plan that needs more memory than there is can be explained, but not loaded."""
    dtype = options.resolve_dtype(checkpoint.dtype)
    whole = [_as_stored(description.vocabulary, checkpoint), *description.blocks]
    parts = (part for block in whole for part in block.all_parts(dtype).values())
    weights = plan_weights(parts, checkpoint, options.quantization)
    states = ((block.layer or 0, block.state(dtype)) for block in whole)
    attending = {layer: state for layer, state in states if isinstance(state, KvState)}
    _check_files(checkpoint, weights, description, attending)
    formats = kv_formats(attending, description, options, checkpoint)
    shares = _shares(
        whole, Split(place.rank, place.ranks, weights.formats, not weights.conversions)
    )
    blocks = [_plan_block(block, dtype, weights, formats) for block in shares]
    # All ranks use rank 0's block tables, so they group their states as the whole model does.
    cache = lay_out(list(filter(None, (_state(block, dtype, formats) for block in whole))))
    own_states = (one.state.in_blocks_of(cache.block_size) for one in blocks if one.state)
    cache = replace(cache, states=tuple(own_states))
    params = [param for one in blocks for part in one.parts.values() for param in part.params()]
    weight_bytes = bytes_of(params, weights.formats, dtype)
    working = _working_bytes(blocks, description.vocabulary, dtype, options)
    working += weight_bytes if options.debug else 0  # shadow mode keeps the weights as they came
    available = free_memory(kernels.device, place)
    taken = weight_bytes + working
    spare = cache_memory(kernels.device, available, taken, options.gpu_memory_utilization)
    num_blocks, max_model_len = _size_cache(description, options, cache, spare)
    specs = [
        *(spec for one in (*blocks[1:], blocks[0]) for own in one.specs.values() for spec in own),
        *(spec for state in cache.states for spec in state.specs().values()),
        *map(QuantizeSpec, weights.conversions),
    ]
    return Plan(
        model=checkpoint.name,
        place=place,
        device=kernels.device,
        description=description,
        options=options,
        dtype=dtype,
        weights=weights,
        blocks=blocks,
        selections=kernels.select_all(specs),
        cache=cache,
        skipped_layers=[layer for layer in attending if layer not in formats],
        num_blocks=num_blocks,
        max_model_len=max_model_len,
        weight_bytes=weight_bytes,
        working_bytes=working,
        available_bytes=available,
    )


def size(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.2f} {unit}"
    return f"{nbytes} bytes"


def _as_stored(vocabulary: Vocabulary, checkpoint: Checkpoint) -> Vocabulary:
    embedding, head = vocabulary.embedding_name, vocabulary.head_name
    if vocabulary.tied:
        if not checkpoint.differ(embedding, head):
            return vocabulary
        warn_once(f"{checkpoint.name} ties its embeddings, but its {head} differs, and is used.")
    stored = checkpoint.find(embedding, (vocabulary.size, vocabulary.hidden), "Embedding", False)
    return replace(vocabulary, tied=False, quantized=stored.format is not None)


def _check_files(
    checkpoint: Checkpoint,
    weights: WeightPlan,
    description: Description,
    attending: Mapping[int, KvState],
) -> None:
    scales = (
        name for one in attending.values() for name in checkpoint.kv_scale_names(one.scales_at)
    )
    embedding, head = description.vocabulary.embedding_name, description.vocabulary.head_name
    spare = {head, *scales}
    # transformers ties a head's codes to the embedding's, but wants a copy of their scales.
    if checkpoint.has(f"{embedding}_scale") and not checkpoint.differ(
        f"{embedding}_scale", f"{head}_scale"
    ):
        spare.add(f"{head}_scale")
    checkpoint.check(weights.tensors, spare, description.harmless_tensors, description.model_type)


def _shares(whole: Sequence[Block], split: Split) -> Sequence[Block]:
    try:
        return [block.shard(split) for block in whole] if split.ranks > 1 else whole
    except UnsupportedError as error:
        raise UnsupportedError(f"tensor_parallel_size={split.ranks}: {error}") from None


def _plan_block(
    block: Block, dtype: torch.dtype, weights: WeightPlan, formats: Mapping[int, KvFormat]
) -> BlockPlan:
    parts = block.all_parts(dtype)
    return BlockPlan(
        block,
        parts,
        specs={name: part.specs(weights.formats, dtype) for name, part in parts.items()},
        work={name: part.work(weights.formats, dtype) for name, part in parts.items()},
        state=_state(block, dtype, formats),
    )


def _state(block: Block, dtype: torch.dtype, formats: Mapping[int, KvFormat]) -> State | None:
    state = block.state(dtype)
    if isinstance(state, KvState) and block.layer is not None and block.layer in formats:
        return state.in_format(formats[block.layer])
    return state


def _working_bytes(
    blocks: Sequence[BlockPlan], vocabulary: Vocabulary, dtype: torch.dtype, options: Options
) -> int:
    """About what the buffers and the kernels' own scratch take in the largest step."""
    scratch = {entry for one in blocks for entry in one.block.scratch(dtype).items()}
    for_a_token = (
        vocabulary.hidden * (4 + 2 * dtype.itemsize)
        + sum(math.prod(one.shape) * one.dtype.itemsize for _, one in scratch)
        + max(work.scratch_a_token for one in blocks for work in one.work.values())
    )
    return options.max_num_batched_tokens * for_a_token + options.max_num_seqs * vocabulary.size * 4


def _size_cache(
    model: Description, options: Options, cache: CacheLayout, spare: int
) -> tuple[int, int]:
    """The number of blocks, and a max_model_len whose sequence fits in them."""

    def blocks_for(length: int) -> int:
        return cache.blocks_for(length, options.max_num_batched_tokens)

    asked, budget = options.max_model_len, options.kv_cache_memory_bytes
    longest = asked or model.max_positions
    if longest > model.max_positions:
        message = f"max_model_len is {asked:,}, but the model has {model.max_positions:,} positions"
        if cause := model.positions_limited_by:
            raise UnsupportedError(f"{message}; beyond them, {cause} is not implemented")
        raise ValueError(message)
    if budget is None:
        least = blocks_for(asked or min(longest, _LEAST_DEFAULT_LENGTH))
        share = spare // cache.block_bytes
        blocks = max(least, min(share, options.max_num_seqs * blocks_for(longest)))
    else:
        blocks, least = budget // cache.block_bytes, blocks_for(asked or 1)
        if blocks < least:
            purpose = f"a request of max_model_len={asked:,} tokens" if asked else "any request"
            raise ValueError(
                f"kv_cache_memory_bytes={budget:,} is too little memory for the KV cache: "
                f"{purpose} needs {least * cache.block_bytes:,} bytes"
            )
    return blocks, bisect.bisect_right(range(1, longest + 1), blocks, key=blocks_for)
