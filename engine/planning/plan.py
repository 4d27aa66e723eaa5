"""All that is decided before weights load: the kernels, the KV cache and the memory."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...reference.formats.kv_codecs import Fp8
from ...reference.formats.kv_formats import KvFormat, kv_format
from ...registry import Selection, UnsupportedError, warn_once
from ..cache.layout import BLOCK_SIZE, KvPlan, plan_kv, skipped_layers
from ..checkpoint.stored_formats import weight_bytes, with_packings
from ..models.common.config import ModelConfig
from ..parallel.place import Place
from ..parallel.split import share_of
from ..runtime.buffers import working_bytes
from .kernels import Kernels
from .options import Options
from .placement import free_memory

#: Of the memory that the weights leave, unless the user asks for more. Other programs need a CPU's.
_KV_SHARES = {"cpu": 0.25, "cuda": 0.5}
_LEAST_DEFAULT_LENGTH = 512


@dataclass(frozen=True)
class Plan:
    """One rank's. Its config, kernels and bytes are those of the rank's share."""

    model: str
    place: Place
    device: torch.device
    config: ModelConfig
    options: Options
    dtype: torch.dtype
    selections: list[Selection]
    kv: KvPlan
    skipped_layers: list[int]
    num_blocks: int
    max_model_len: int
    weight_bytes: int
    working_bytes: int
    available_bytes: int

    @property
    def kv_bytes(self) -> int:
        return self.num_blocks * self.kv.block_bytes

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.kv_bytes

    @property
    def concurrency(self) -> float:
        """How many requests of the greatest length the cache holds at once."""
        chunk = self.options.max_num_batched_tokens
        return self.num_blocks / self.kv.blocks_for(self.max_model_len, chunk)

    @property
    def kv_tokens(self) -> int:
        if all(group.window is None for group in self.kv.groups):
            return self.num_blocks // len(self.kv.groups) * BLOCK_SIZE
        return int(self.concurrency * self.max_model_len)

    def check_memory(self) -> None:
        if self.needed_bytes > self.available_bytes:
            raise MemoryError(
                f"too little memory for {self.model}: it needs {size(self.needed_bytes)} "
                f"(weights {size(self.weight_bytes)}, KV cache {size(self.kv_bytes)}, working "
                f"{size(self.working_bytes)}), and {size(self.available_bytes)} is free"
            )


def make_plan(
    model: str,
    config: ModelConfig,
    options: Options,
    kernels: Kernels,
    place: Place,
    kv_scales: Sequence[tuple[float, float] | None] | None = None,
) -> Plan:
    """A plan that needs more memory than there is can be explained, but not loaded."""
    if config.packings is None:
        config = with_packings(config)
    dtype = options.resolve_dtype(config.dtype)
    chosen = kv_format(options.kv_cache_dtype)
    formats = [chosen.scaled(*s) if s else chosen for s in kv_scales or [None] * len(config.layers)]
    skipped = skipped_layers(config, chosen, options.kv_cache_dtype_skip_layers)
    if kv_scales and any(kv_scales) and any(isinstance(c, Fp8) for c in (chosen.key, chosen.value)):
        skipped = _with_unscaled_layers(model, options, chosen, skipped, kv_scales)
    kv = plan_kv(config, dtype, formats, skipped)
    # All ranks use rank 0's block tables, so they group their layers as the whole model does.
    config = share_of(config, place.rank, place.ranks)
    kv = replace(kv, layouts=tuple(replace(one, kv_heads=config.kv_heads) for one in kv.layouts))
    weights = weight_bytes(config, dtype)
    working = working_bytes(config, dtype, options.max_num_batched_tokens, options.max_num_seqs)
    available = free_memory(kernels.device, place)
    spare = int((available - weights - working) * _KV_SHARES[kernels.device.type])
    num_blocks, max_model_len = _size_cache(config, options, kv, spare)
    return Plan(
        model=model,
        place=place,
        device=kernels.device,
        config=config,
        options=options,
        dtype=dtype,
        selections=kernels.select_all(config, dtype, kv.layouts),
        kv=kv,
        skipped_layers=skipped,
        num_blocks=num_blocks,
        max_model_len=max_model_len,
        weight_bytes=weights,
        working_bytes=working,
        available_bytes=available,
    )


def size(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.2f} {unit}"
    return f"{nbytes} bytes"


def _with_unscaled_layers(
    model: str,
    options: Options,
    chosen: KvFormat,
    skipped: list[int],
    kv_scales: Sequence[tuple[float, float] | None],
) -> list[int]:
    """Where only some layers have KV scales, the others were not meant to be quantized."""
    unscaled = [i for i, scales in enumerate(kv_scales) if not scales and i not in skipped]
    if unscaled:
        lacks = f"{model} has KV scales, but not model.layers.{unscaled[0]}.self_attn.k_scale"
        if options.kv_cache_dtype_skip_layers is not None:
            raise ValueError(f"{lacks}; add {unscaled} to kv_cache_dtype_skip_layers")
        warn_once(f"{lacks}, so the layers {unscaled} keep the model's dtype, not {chosen.name}.")
    return sorted([*skipped, *unscaled])


def _size_cache(config: ModelConfig, options: Options, kv: KvPlan, spare: int) -> tuple[int, int]:
    """The number of blocks, and a max_model_len whose sequence fits in them."""

    def blocks_for(length: int) -> int:
        return kv.blocks_for(length, options.max_num_batched_tokens)

    asked, budget = options.max_model_len, options.kv_cache_memory_bytes
    longest = asked or config.max_positions
    if longest > config.max_positions:
        message = (
            f"max_model_len is {asked:,}, but the model has {config.max_positions:,} positions"
        )
        if cause := config.positions_limited_by:
            raise UnsupportedError(f"{message}; beyond them, {cause} is not implemented")
        raise ValueError(message)
    if budget is None:
        least = blocks_for(asked or min(longest, _LEAST_DEFAULT_LENGTH))
        share = spare // kv.block_bytes
        blocks = max(least, min(share, options.max_num_seqs * blocks_for(longest)))
    else:
        blocks, least = budget // kv.block_bytes, blocks_for(asked or 1)
        if blocks < least:
            purpose = f"a request of max_model_len={asked:,} tokens" if asked else "any request"
            raise ValueError(
                f"kv_cache_memory_bytes={budget:,} is too little memory for the KV cache: "
                f"{purpose} needs {least * kv.block_bytes:,} bytes"
            )
    return blocks, bisect.bisect_right(range(1, longest + 1), blocks, key=blocks_for)
