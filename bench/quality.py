"""How far a weight or KV format moves a model's predictions from the unquantized ones."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..engine.cache.sequences import Sequence
from ..engine.loading.blockwise import Blockwise
from ..engine.loading.model import Model
from ..engine.planning import report
from ..engine.planning.options import Options
from ..engine.runtime.engine import Engine
from ..engine.text.tokenizer import Tokenizer

# Mark Twain, The Adventures of Tom Sawyer (1876), chapters XIV and XV; in the public domain.
TEXT = Path(__file__).with_name("prose.txt")
WINDOW = 512  # tokens; only the second half of each is scored, so every prediction has context
MOST_WINDOWS = 16
_MOST_CHARACTERS = 64 * WINDOW * MOST_WINDOWS


def run(
    model: str, options: Options, text: Path = TEXT, baseline: str | None = None
) -> dict[str, Any]:
    """`baseline` is the model that a quantized checkpoint was made from."""
    options = replace(options, max_model_len=WINDOW, enable_prefix_caching=False)
    tested = Model(model, options)
    plain = Model(baseline or model, replace(options, quantization=None, kv_cache_dtype="auto"))
    formats = [report.as_data(m.plan)["weight_formats"] for m in (tested, plain)]
    if formats[1] and options.kv_cache_dtype == "auto":
        raise ValueError(
            f"{baseline or model} is quantized; name the unquantized model with --baseline"
        )
    cut = windows(tested.prompts().tokenizer, text)
    same_tokens = windows(plain.prompts().tokenizer, text) == cut
    if not same_tokens or plain.plan.vocab_size != tested.plan.vocab_size:
        raise ValueError(f"{baseline} and {model} have different vocabularies")
    result = compare(list(predictions(plain.load(), cut)), predictions(tested.load(), cut), cut)
    return {
        "model": model,
        "weight_formats": formats[0],
        "kv_cache_dtype": options.kv_cache_dtype,
        "baseline": baseline or model,
        "baseline_weight_formats": formats[1],
        **result,
    }


def windows(tokenizer: Tokenizer, text: Path) -> list[list[int]]:
    try:
        with text.open(encoding="utf-8-sig") as file:
            ids = tokenizer.encode(file.read(_MOST_CHARACTERS), add_special_tokens=True)
    except UnicodeDecodeError:
        raise ValueError(f"{text} is not UTF-8 text") from None
    if len(ids) < WINDOW:
        raise ValueError(f"{text} has {len(ids)} tokens, and at least {WINDOW} are needed")
    return [ids[i : i + WINDOW] for i in range(0, len(ids) - WINDOW + 1, WINDOW)][:MOST_WINDOWS]


def predictions(engine: Engine, cut: list[list[int]]) -> Iterator[Tensor]:
    """For each window, the logits that predict its second half."""
    for window in tqdm(cut, "Scoring", unit=" windows", leave=False, disable=None):
        yield logits(engine, window[:-1], first=len(window) // 2 - 1)


def blockwise_predictions(model: Model, cut: list[list[int]]) -> Iterator[Tensor]:
    """The same bits as `predictions`, from a model that need not fit in memory."""
    stream = Blockwise(model, [window[:-1] for window in cut])
    for one in tqdm(stream.plan.blocks, "Scoring", unit=" blocks", leave=False, disable=None):
        stream.run(stream.load(one))
    return stream.logits(first=len(cut[0]) // 2 - 1)


def logits(engine: Engine, tokens: list[int], first: int = 0) -> Tensor:
    """The logits at each position from `first` on. The engine must be idle."""
    cache, options = engine.scheduler.cache, engine.plan.options
    seq, parts = Sequence(tokens), []
    seq.tables = [[] for _ in cache.groups]
    while count := min(options.max_num_batched_tokens, len(tokens) - seq.computed):
        if not cache.reserve(seq, count):
            raise ValueError(f"the KV cache cannot hold {len(tokens)} tokens")
        engine.runner.forward({seq: count})
        for row in range(max(0, first - seq.computed), count, options.max_num_seqs):
            rows = range(row, min(count, row + options.max_num_seqs))
            parts.append(engine.runner.logits(list(rows)).to("cpu", copy=True))
        cache.commit(seq, count)
    cache.release(seq)
    return torch.cat(parts)


def compare(
    baseline: Iterable[Tensor], tested: Iterable[Tensor], cut: list[list[int]]
) -> dict[str, Any]:
    columns = []
    for expected, actual, window in zip(baseline, tested, cut, strict=True):
        p, q = expected.log_softmax(-1), actual.log_softmax(-1)
        truth = torch.arange(len(p)), torch.tensor(window[-len(p) :])
        kl, agree = (p.exp() * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1)
        columns.append(torch.stack([kl, agree, -p[truth], -q[truth]]))
    scores = torch.cat(columns, dim=1)
    mean_kl, agreement, baseline_loss, loss = scores.double().mean(1).tolist()
    return {
        "tokens": scores.shape[1],
        "kl": mean_kl,
        "top1_agreement": agreement,
        "perplexity": math.exp(loss),
        "baseline_perplexity": math.exp(baseline_loss),
    }


def format(result: dict[str, Any]) -> str:
    def weights(formats: list[str]) -> str:
        return f"{' and '.join(formats) or 'unquantized'} weights"

    return (
        f"{result['model']}: {weights(result['weight_formats'])}, "
        f"KV cache {result['kv_cache_dtype']}\n"
        f"against {result['baseline']}: {weights(result['baseline_weight_formats'])}, "
        f"KV cache auto; over {result['tokens']:,} tokens\n"
        f"{figures(result)}"
    )


def figures(result: dict[str, Any]) -> str:
    return (
        f"mean KL          {result['kl']:.4f} nats\n"
        f"top-1 agreement  {result['top1_agreement']:.1%}\n"
        f"perplexity       {result['perplexity']:.2f} (against {result['baseline_perplexity']:.2f})"
    )
