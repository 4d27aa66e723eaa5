"""GLM-4.5 to 4.7: RoPE on half of each head, and DeepSeek's experts after the first layers."""

from ..blocks.attention import QkNorm
from ..blocks.block import Block
from . import deepseek_v3
from .common import usual
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    rotary, bias = c.rotary(partial=True), c.flag("attention_bias")
    qk_norm = QkNorm(c.eps) if c.flag("use_qk_norm") else None

    def attention(index: int) -> Block:
        return usual.attention(c, index, rotary=rotary, qkv_bias=bias, qk_norm=qk_norm)

    return deepseek_v3.decoder(c, attention, lambda index: index < c["first_k_dense_replace"])
