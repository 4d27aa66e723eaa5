"""What llama.cpp's converter does to tensors, undone. Rows and columns move; no code changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .rows import Rows

Config = dict[str, Any]


class Undo(NamedTuple):
    #: Given how many rows there are, where the file has each.
    rows: Callable[[Config, int], Tensor] | None = None
    #: Where the file has each of some equal runs of columns.
    columns: Callable[[Config], Tensor] | None = None
    #: Of a tensor of floats.
    values: Callable[[Tensor], Tensor] | None = None


def _indices(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _unpaired(c: Config, count: int) -> Tensor:
    """It puts the two features that RoPE turns together side by side."""
    return _indices(count).view(-1, c["head_dim"] // 2, 2).transpose(1, 2).flatten()


def _value_heads(c: Config) -> Tensor:
    """It lists each key head's first value head, then each one's second, and so on."""
    return _indices(c["linear_num_value_heads"]).view(-1, c["linear_num_key_heads"]).T.flatten()


def _by_value_head(c: Config, count: int) -> Tensor:
    return _indices(count).view(c["linear_num_value_heads"], -1)[_value_heads(c)].flatten()


def _after_the_keys(c: Config, count: int) -> Tensor:
    first = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"]
    return torch.cat([_indices(first), first + _by_value_head(c, count - first)])


def _log_of_decay(values: Tensor) -> Tensor:
    if not (values <= 0).all():
        raise ValueError("it must have no positive values")
    return values.double().neg().log().float()


PAIRED = {r"attn_[qk]\.(weight|bias)": Undo(_unpaired)}
PLUS_ONE = {r"(?!ssm_).*norm\.weight": Undo(values=lambda values: values.float() - 1)}
DECAYS = {"ssm_a": Undo(values=_log_of_decay)}
DELTA_RULE = PLUS_ONE | DECAYS
TILED_DELTA_RULE = PLUS_ONE | {
    r"(attn_qkv|ssm_conv1d)\.weight": Undo(_after_the_keys),
    r"(attn_gate|ssm_alpha|ssm_beta)\.weight|ssm_dt\.bias": Undo(_by_value_head),
    "ssm_a": Undo(_by_value_head, values=_log_of_decay),
    r"ssm_out\.weight": Undo(columns=_value_heads),
}

#: Given how many rows a fused tensor has and how many are wanted of it, those rows.
Pick = Callable[[Config, int, int], Rows]


def _first(c: Config, total: int, count: int) -> Rows:
    return range(count)


def _last(c: Config, total: int, count: int) -> Rows:
    return range(total - count, total)


def _before_the_last(c: Config, total: int, count: int) -> Rows:
    return range(total - 2 * count, total - count)


def _of_each_key_head(wanted: str, stored: str) -> Pick:
    """Qwen3-Next's rows go key head by key head. Its features are named by letter."""

    def pick(c: Config, total: int, count: int) -> Rows:
        heads, keys = c["linear_num_key_heads"], c["linear_key_head_dim"]
        group = c["linear_num_value_heads"] // heads
        values = group * c["linear_value_head_dim"]
        widths = {"q": keys, "k": keys, "v": values, "z": values, "b": group, "a": group}
        own = [widths[feature] for feature in stored]
        parts = _indices(heads * sum(own)).view(heads, -1).split(own, 1)
        return torch.cat([parts[stored.index(feature)].flatten() for feature in wanted])

    return pick


#: The modules that may hold one that a file lacks, and where in them it lies.
FUSED: dict[str, dict[str, Pick]] = {
    "attn_q": {"attn_qkv": _first},
    "attn_k": {"attn_qkv": _before_the_last},
    "attn_v": {"attn_qkv": _last},
    "ffn_gate_exps": {"ffn_gate_up_exps": _first},
    "ffn_up_exps": {"ffn_gate_up_exps": _last},
    "attn_qkv": {"attn_qkv_gate": _first, "ssm_in": _of_each_key_head("qkv", "qkvz")},
    "attn_gate": {"attn_qkv_gate": _last, "ssm_in": _of_each_key_head("z", "qkvz")},
    "ssm_beta": {"ssm_beta_alpha": _first, "ssm_ba": _of_each_key_head("b", "ba")},
    "ssm_alpha": {"ssm_beta_alpha": _last, "ssm_ba": _of_each_key_head("a", "ba")},
}


class Join(NamedTuple):
    """A tensor that the converter splits. Its parts are decoded, as the engine does with it."""

    #: Given its shape, the parts' shapes by their names.
    parts: Callable[[Config, tuple[int, ...]], dict[str, tuple[int, ...]]]
    joined: Callable[..., Tensor]


def _latent_parts(c: Config, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    heads, rank = c["num_attention_heads"], shape[1]
    return {
        "attn_k_b.weight": (heads, rank, c["qk_nope_head_dim"]),
        "attn_v_b.weight": (heads, c["v_head_dim"], rank),
    }


def _bias_parts(c: Config, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(("ffn_gate_exps.bias", "ffn_up_exps.bias"), (shape[0], shape[1] // 2))


JOINED = {
    "attn_kv_b.weight": Join(_latent_parts, lambda k, v: torch.cat([k.transpose(1, 2), v], 1)),
    "ffn_gate_up_exps.bias": Join(_bias_parts, lambda gate, up: torch.stack([gate, up], 2)),
}
