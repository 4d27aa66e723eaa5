"""Where each sequence's run of tokens lies, found on the device from `query_lens`."""

import triton
import triton.language as tl

from .interpreter_safe import loop

SEQS_AT_ONCE = tl.constexpr(128)


@triton.jit
def some_lengths(query_lens: tl.tensor, step: tl.tensor, seqs: tl.tensor) -> tl.tensor:
    """One step's part of `query_lens`, with zeros from sequence `seqs` on."""
    some = step * SEQS_AT_ONCE + tl.arange(0, SEQS_AT_ONCE)
    return tl.maximum(tl.load(query_lens + some, mask=some < seqs, other=0), 0).to(tl.int64)


@triton.jit
def run_of(query_lens: tl.tensor, seq: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's first token, and the one after its last."""
    start = seq - seq
    for step in loop(0, (seq + (SEQS_AT_ONCE - 1)) // SEQS_AT_ONCE):
        start += tl.sum(some_lengths(query_lens, step, seq), 0)
    return start, tl.minimum(start + tl.load(query_lens + seq), tokens)
