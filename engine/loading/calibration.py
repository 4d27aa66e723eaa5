"""One pass over a fixed text at load, from which blocks suit themselves to a quantized cache.

The result depends on the model and the kernels alone, which keeps the invariance contract.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...registry import warn_once
from ..blocks.block import Own
from ..cache.layout import lay_out
from ..cache.sequences import Cache, Sequence
from ..planning.kernels import Kernels
from ..planning.plan import Plan
from ..runtime.buffers import Batch
from ..runtime.decoder import Decoder, Loaded
from ..runtime.runner import Runner
from ..text.tokenizer import Tokenizer

_TEXT = Path(__file__).with_name("calibration.txt")
_MOST_TOKENS, _LEAST_TOKENS = 320, 16


def calibrated(decoder: Decoder, plan: Plan, kernels: Kernels, tokenizer: Tokenizer) -> Decoder:
    quantized = {i: one.state for i, one in enumerate(plan.blocks) if one.state}
    quantized = {i: state for i, state in quantized.items() if state.quantized}
    if not quantized or len(tokens := _tokens(plan, tokenizer)) < _LEAST_TOKENS:
        return decoder
    blocks, harmed = list(decoder.blocks), {}
    learnt: dict[int | None, Mapping[str, Any]] = {}  # by layer

    def after(index: int, own: Own) -> None:
        block, parts = blocks[index]
        if index in quantized:
            learnt[block.layer], is_harmed = block.calibrate(own, quantized[index])
            blocks[index] = Loaded(block, {**parts, **learnt[block.layer]})
            if is_harmed:
                harmed[block.layer] = quantized[index].name
        elif block.borrows_from in learnt:
            blocks[index] = Loaded(block, {**parts, **learnt[block.borrows_from]})

    runner = _unquantized_runner(decoder, kernels, tokens)
    for call in decoder.bind(Batch(runner.buffers, len(tokens), 1), runner.states, after):
        call()
    if harmed:
        warn_once(
            f"The keys of layer{'s' * (len(harmed) > 1)} {', '.join(map(str, harmed))} share a "
            f"large offset, which uses up the precision of {next(iter(harmed.values()))}. "
            "Layers in kv_cache_dtype_skip_layers stay unquantized."
        )
    return replace(decoder, blocks=blocks)


def _tokens(plan: Plan, tokenizer: Tokenizer) -> list[int]:
    text, most = (
        _TEXT.read_text(encoding="utf-8"),
        min(_MOST_TOKENS, plan.description.max_positions),
    )
    ids = tokenizer.encode(text, add_special_tokens=True) if tokenizer.exists else text.encode()
    return [i % plan.vocab_size for i in ids[:most]]


def _unquantized_runner(decoder: Decoder, kernels: Kernels, tokens: list[int]) -> Runner:
    """With the tokens in its inputs."""
    count, states = len(tokens), (one.block.state(decoder.dtype) for one in decoder.blocks)
    layout = lay_out(list(filter(None, states)))
    size = layout.blocks_for(count, count)
    runner = Runner(
        decoder, kernels, layout, num_blocks=size, tokens=count, seqs=1, positions=count
    )
    cache, seq = Cache(size, layout.block_size, layout.retentions, False), Sequence(tokens)
    cache.match_prefix(seq)
    cache.reserve(seq, count)
    runner.prepare(runner.inputs.write({seq: count}))
    return runner
