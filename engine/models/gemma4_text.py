"""Gemma 4: Gemma 3 with head sizes by layer, shared KV, per-layer embeddings, and experts."""

import re
from dataclasses import replace
from typing import Any

from ...ops.checks import positive_int
from ...registry import UnsupportedError
from ..blocks.attention import Attention, QkNorm
from ..blocks.block import Block
from ..blocks.feed_forward import Router
from ..blocks.layer_inputs import GatedLayerInput, LayerInputs
from ..blocks.param import vector
from ..blocks.parts import Norm
from ..blocks.side_by_side import SideBySide
from . import gemma3_text
from .common import usual
from .common.config import Config
from .common.description import Description

_BY_LAYER = "head_dim", "num_key_value_heads"


def describe(c: Config) -> Description:
    c.one_of("use_bidirectional_attention", None, "vision")  # text is causal beside images too
    layers, width = c.size("num_hidden_layers"), c["hidden_size_per_layer_input"]
    inputs = {"hidden": c.hidden, "layers": layers, "width": width}
    first_shared = layers - c["num_kv_shared_layers"]
    last_of_type: dict[str, Attention] = {}

    def layer(index: int) -> list[Block]:
        at, kind = c.layer(index), c.layer_type(index, *gemma3_text.LAYER_TYPES)
        attention, shared = _attention(c, index, kind), index >= first_shared
        if shared:
            attention = _borrowing(attention, last_of_type.get(kind))
        else:
            last_of_type[kind] = attention
        doubled = shared and c.flag("use_double_wide_mlp")
        blocks = [attention, _feed_forward(c, index, c.size("intermediate_size") << doubled)]
        if width:
            names = {"gate_name": "per_layer_input_gate", "out_name": "per_layer_projection"}
            weights: dict[str, Any] = {key: f"{at}.{name}.weight" for key, name in names.items()}
            after = usual.norm(c, f"{at}.post_per_layer_input_norm")
            blocks.append(GatedLayerInput(layer=index, out_norm=after, **inputs, **weights))
        return [*blocks[:-1], replace(blocks[-1], gain=vector(f"{at}.layer_scalar", 1))]

    model = gemma3_text.decoder(c, layer)
    # Some checkpoints have weights for the keys and values that these layers do not compute.
    sharing = "|".join(re.escape(c.layer(index)) for index in range(first_shared, layers))
    return replace(
        model,
        blocks=[*([_layer_inputs(c, **inputs)] if width else []), *model.blocks],
        harmless_tensors=rf"({sharing})\.self_attn\.[kv]_(proj|norm)\..*",
    )


def _attention(c: Config, index: int, kind: str) -> Attention:
    own = c["per_layer_config"][index]
    for changes in (c.raw.get("per_layer_config") or {}).values():
        if others := changes.keys() - {*_BY_LAYER}:
            raise UnsupportedError(f"{min(others)} in per_layer_config is not implemented")
    head_dim, kv_heads = (positive_int(key, getattr(own, key)) for key in _BY_LAYER)
    if len((rotary := c.rotary(kind, head_dim=head_dim)).frequencies) * 2 != head_dim:
        raise UnsupportedError(f"the {kind} layers must all have one head_dim")
    return gemma3_text.attention(
        c,
        index,
        head_dim=head_dim,
        kv_heads=kv_heads,
        rotary=rotary,
        score_scale=1.0,
        qk_norm=QkNorm(c.eps, values=True),
        keys_as_values=kind == "full_attention" and c.flag("attention_k_eq_v"),
    )


def _borrowing(attention: Attention, lender: Attention | None) -> Attention:
    if not lender or lender.kv_heads != attention.kv_heads:
        raise ValueError(
            f"with this num_kv_shared_layers, no earlier layer has the keys and values that layer "
            f"{attention.layer} shares"
        )
    return replace(attention, borrows_from=lender.layer)


def _feed_forward(c: Config, index: int, width: int) -> Block:
    at, dense = c.layer(index), gemma3_text.mlp(c, index, width=width)
    if not c.flag("enable_moe_block"):
        return dense
    router = Router(
        [f"{at}.router.proj"],
        c.size("num_experts"),
        c.size("top_k_experts"),
        gains=f"{at}.router.per_expert_scale",
        norm=Norm(vector(f"{at}.router.scale", c.hidden), c.eps),
        scale=c.hidden**-0.5,
    )
    experts = replace(
        dense,
        norm=usual.norm(c, f"{at}.pre_feedforward_layernorm_2"),
        out_norm=usual.norm(c, f"{at}.post_feedforward_layernorm_2"),
        spellings=usual.expert_spellings(at)[::-1],
        width=c.size("moe_intermediate_size"),
        router=router,
    )
    first = replace(dense, norm=None, out_norm=usual.norm(c, f"{at}.post_feedforward_layernorm_1"))
    norms: dict[str, Any] = {"norm": dense.norm, "out_norm": dense.out_norm}
    return SideBySide(hidden=c.hidden, layer=index, first=first, second=experts, **norms)


def _layer_inputs(c: Config, hidden: int, layers: int, width: int) -> LayerInputs:
    if (rows := c.size("vocab_size_per_layer_input")) < c.size("vocab_size"):
        raise UnsupportedError("a vocab_size_per_layer_input below vocab_size is not implemented")
    return LayerInputs(
        hidden=hidden,
        layer=None,
        layers=layers,
        width=positive_int("hidden_size_per_layer_input", width),
        table_name=f"{c.root}.embed_tokens_per_layer.weight",
        table_rows=rows,
        table_scale=gemma3_text.embedding_scale(c, width),
        projection_name=f"{c.root}.per_layer_model_projection.weight",
        projection_norm=Norm(vector(f"{c.root}.per_layer_projection_norm.weight", width), c.eps),
    )
