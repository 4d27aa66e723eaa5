"""gpt-oss: attention sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from ...reference.ops.activation import ClampedSwiGLU
from ..blocks.block import Block
from ..blocks.feed_forward import Fused, Separate
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    limit, alpha = ClampedSwiGLU.limit, ClampedSwiGLU.alpha
    activation = ClampedSwiGLU(c.get("swiglu_limit", limit), c.get("swiglu_alpha", alpha))

    def layer(index: int) -> list[Block]:
        at = f"{c.layer(index)}.mlp"
        stacked = Fused(f"{at}.experts.gate_up_proj", f"{at}.experts.down_proj", interleaved=True)
        spellings: list[Fused | Separate] = [stacked, usual.separate(f"{at}.experts.{{}}")]
        router = usual.router(c, [f"{at}.router"], "num_local_experts", bias=True)
        return [
            usual.attention(c, index, window=c.window(index), sinks=True, **usual.biases(c)),
            usual.mlp(
                c, index, spellings=spellings, router=router, activation=activation, bias=True
            ),
        ]

    return replace(usual.decoder(c, layer), quant_methods=("mxfp4",))
