"""SmolLM3: Llama with no RoPE in some layers."""

from ..blocks.block import Block
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    turning = c.rotary()
    still = turning.still()

    def layer(index: int) -> list[Block]:
        rotary = turning if c["no_rope_layers"][index] else still  # despite its name, 1 is RoPE
        return [
            usual.attention(c, index, rotary=rotary, window=c.window(index), **usual.biases(c)),
            usual.mlp(c, index, bias=c.flag("mlp_bias")),
        ]

    return usual.decoder(c, layer)
