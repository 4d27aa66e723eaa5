"""Conditions keys for a quantized cache, from a sample of them.

Most of a key's length is an offset that all tokens share, and a quantizer would spend its bits on
that. Softmax ignores a shift of every key, and a gain on a key's channel cancels against its
inverse on the query's. So attention is unchanged but for rounding if RoPE's output is shifted and
scaled to suit the quantizer.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...reference.formats.kv_codecs import Codec
from .rotary import Rotary

# RoPE turns the offset, so a constant shift removes only what stays put over this many positions.
_HORIZON = 8192
_MOST_GAIN = 8.0
_HARMFUL_COST = 3  # times the scores' error without the offset: more than a bit and a half

Array = NDArray[np.float64]
Turns = NDArray[np.complex128]


def fit(query: Tensor, key: Tensor, rotary: Rotary, scale: float, sinks: bool) -> Tensor | None:
    """RoPE's affine for the query heads and then the key heads; None if the sample is not finite.

    `query` and `key` are one sequence's, already rotated. NumPy does the sums, as its order does
    not depend on the thread count.
    """
    q, k = query.double().numpy(), key.double().numpy()
    if not (np.isfinite(q).all() and np.isfinite(k).all()):
        return None
    q = q.reshape(len(q), k.shape[1], -1, k.shape[2])
    # Many heads rest their attention on the first token, whose key lacks the offset. Its error
    # counts for as much as the attention that it gets, so it pulls the shift towards itself.
    pull = _attention_on_first(q, k, scale)[:, None] / 2
    starts = np.arange(max(1, min(_HORIZON, rotary.max_positions) - len(k)))
    angles = starts[:, None] * rotary.frequencies
    turns = np.exp(1j * angles).mean(0), np.exp(2j * angles).mean(0)
    offset, squares = _moments(k[1:], *turns)
    # A sink's score would not move with the keys' scores, so with sinks only the gain is free.
    shift = np.zeros_like(offset) if sinks else (1 - pull) * offset + pull * k[0]
    key_power = (1 - pull) * squares + pull * k[0] ** 2 - shift**2
    query_power = _moments(q[1:], *turns)[1].mean(1)
    # A score's error grows with |gain * key|² |query / gain|², which this gain makes least.
    log_gain = (_floored_log(query_power) - _floored_log(key_power)) / 4
    gain = np.exp(log_gain - log_gain.mean(-1, keepdims=True)).clip(1 / _MOST_GAIN, _MOST_GAIN)
    query_gain = np.repeat(1 / gain, q.shape[2], axis=0)
    affine = np.vstack([np.zeros_like(query_gain), shift]), np.vstack([query_gain, gain])
    return torch.from_numpy(np.stack(affine)).float()


def offset_harms(query: Tensor, key: Tensor, codec: Codec, affine: Tensor | None) -> bool:
    """Whether unshifted keys' scores are much further off than they would be without the offset."""
    query, key = query[1:].double(), key[1:].double()  # the first token lacks the offset
    kv_heads, dim = key.shape[1:]
    query_power = query.square().mean(0).view(kv_heads, -1, dim).mean(1)

    def score_error(x: Tensor, gain: Tensor | float) -> float:
        error = codec.decode(*codec.encode(x * gain), dim) / gain - x
        return float((query_power * error.square().mean(0)).sum().sqrt())

    gain = 1.0 if affine is None else affine[1, -kv_heads:]
    return score_error(key, gain) > _HARMFUL_COST * score_error(key - key.mean(0), 1.0)


def _moments(x: Array, turn: Turns, double_turn: Turns) -> tuple[Array, Array]:
    """Each channel's mean and mean square, had the sample started anywhere within the horizon.

    A later start multiplies each of RoPE's pairs, as a complex number, by a unit one. `turn` and
    `double_turn` are the means of that factor and of its square.
    """
    low, high = np.split(x, 2, axis=-1)
    pairs = low + 1j * high
    mean = pairs.mean(0) * turn
    total, excess = (abs(pairs) ** 2).mean(0), ((pairs**2).mean(0) * double_turn).real
    squares = np.concatenate([total + excess, total - excess], axis=-1) / 2
    return np.concatenate([mean.real, mean.imag], axis=-1), squares


def _attention_on_first(q: Array, k: Array, scale: float) -> Array:
    """For each KV head, the mean weight that the last queries put on the first token."""
    cut = len(k) - len(k) // 8
    scores = np.einsum("qhgd,khd->hgqk", q[cut:], k[:cut]) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray((weights[..., 0] / weights.sum(-1)).mean((1, 2)))


def _floored_log(power: Array) -> Array:
    """A channel that is silent in the sample may not be so in other text."""
    floor = 1e-3 * power.mean(-1, keepdims=True)
    return np.asarray(np.log(np.maximum(power, floor).clip(min=1e-30)))
