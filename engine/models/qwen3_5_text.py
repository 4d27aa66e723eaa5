"""Qwen3.5: the gated delta rule in most layers, and gated attention in the rest."""

from collections.abc import Callable
from dataclasses import replace

from ..blocks.attention import QkNorm
from ..blocks.block import Block
from ..blocks.delta_rule import DeltaRule
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    return decoder(c, lambda index: [usual.mlp(c, index)])


def decoder(
    c: Config, feed_forward: Callable[[int], list[Block]], *, interleaved: bool = False
) -> Description:
    c.norm_offset = 1
    # transformers passes over these, and other engines do not.
    c.one_of("attn_output_gate", True)
    c.one_of("output_gate_type", "swish", "silu", None)
    # Text has the same position on each of multimodal RoPE's axes.
    rotary = c.rotary(partial=True, heeded=("mrope_section", "mrope_interleaved"))

    def mixer(index: int) -> Block:
        if c.layer_type(index, "full_attention", "linear_attention") == "full_attention":
            qk_norm = QkNorm(c.eps, offset=1)
            return usual.attention(
                c, index, rotary=rotary, qk_norm=qk_norm, gated=True, **usual.biases(c)
            )
        return DeltaRule(
            hidden=c.hidden,
            layer=index,
            norm=usual.norm(c, f"{c.layer(index)}.input_layernorm"),
            at=f"{c.layer(index)}.linear_attn",
            key_heads=c.size("linear_num_key_heads"),
            value_heads=c.size("linear_num_value_heads"),
            key_dim=c.size("linear_key_head_dim"),
            value_dim=c.size("linear_value_head_dim"),
            taps=c.size("linear_conv_kernel_dim"),
            eps=c.eps,
            interleaved=interleaved,
        )

    described = usual.decoder(c, lambda index: [mixer(index), *feed_forward(index)])
    return replace(
        described,
        harmless_tensors=r"mtp\..*",  # they predict a second token
        renamed={"model.language_model.": f"{c.root}."},  # saved after loading from the wrapper
    )
