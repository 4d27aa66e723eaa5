"""The tensors that steps work in, allocated once."""

from functools import partial

import torch
from torch import Tensor

from ...ops.definitions import RmsNormKernel
from ...ops.op import Bound
from ..blocks.rotary import RotaryTable
from ..models.common.config import ModelConfig
from .inputs import Inputs


class Buffers:
    """Room for the largest step that `inputs` can describe."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: torch.dtype,
        device: torch.device,
        inputs: Inputs,
        positions: int,
    ) -> None:
        tokens, seqs, _ = inputs.most
        empty = partial(torch.empty, device=device)
        self.config, self.inputs = config, inputs.on_device
        self.rotary = RotaryTable(config.rotary, positions, device)
        self.residual = empty(tokens, 1, config.hidden, dtype=torch.float32)
        self.normed, self.output = empty(2, tokens, config.hidden, dtype=dtype)
        self.qkv = empty(tokens, config.qkv_width, dtype=dtype)
        self.attended = empty(tokens, config.heads, config.head_dim, dtype=dtype)
        routed = max(config.layers, key=lambda layer: layer.routed)
        self.router_logits = empty(tokens, routed.experts, dtype=torch.float32)
        self.expert_ids = empty(tokens, routed.top_k, dtype=torch.int32)
        self.expert_weights = empty(tokens, routed.top_k, dtype=torch.float32)
        self.only_expert = empty(tokens, 1, dtype=torch.int32).fill_(0)
        self.whole_weight = empty(tokens, 1, dtype=torch.float32).fill_(1)
        self.last_hidden = empty(seqs, config.hidden, dtype=dtype)
        self.logits = empty(seqs, config.vocab_size, dtype=torch.float32)


def working_bytes(config: ModelConfig, dtype: torch.dtype, tokens: int, seqs: int) -> int:
    """About what the buffers and the kernels' scratch take in the largest step."""
    activations = 2 * config.hidden + config.qkv_width + config.heads * config.head_dim
    experts = max(layer.top_k * (config.hidden + layer.width) for layer in config.layers)
    for_a_token = activations * dtype.itemsize + (config.hidden + experts) * 4
    return tokens * for_a_token + seqs * config.vocab_size * 4


class Step:
    """The buffers, cut to a step of `tokens` tokens from `seqs` sequences."""

    def __init__(self, b: Buffers, tokens: int, seqs: int) -> None:
        config, inputs = b.config, b.inputs
        self.token_ids = inputs.token_ids[:tokens]
        self.positions = inputs.positions[:tokens]
        self.rotary_table = b.rotary.data
        self.slots = inputs.slots[:, :tokens].unbind()
        self.block_tables = inputs.block_tables[:, :seqs].unbind()
        self.seq_lens, self.query_lens = inputs.seq_lens[:seqs], inputs.query_lens[:seqs]
        self.residual = b.residual[:tokens]
        #: A block's input, and its output.
        self.normed, self.output = b.normed[:tokens], b.output[:tokens]
        self.qkv = b.qkv[:tokens]
        heads = self.qkv.view(tokens, -1, config.head_dim)
        self.query, self.key, self.value = heads.split(
            [config.heads, *[config.kv_heads] * 2], dim=1
        )
        self.query_and_key = heads[:, : config.heads + config.kv_heads]
        self.attended = b.attended[:tokens]
        self.router_logits = b.router_logits[:tokens]
        #: The ids and weights of each token's experts, in an MoE layer and in a dense one.
        self.routed = b.expert_ids[:tokens], b.expert_weights[:tokens]
        self.unrouted = b.only_expert[:tokens], b.whole_weight[:tokens]

    def add_and_norm(self, norm: RmsNormKernel, weight: Tensor, scale: float) -> Bound:
        """residual += scale * output, and then normed = norm(residual)."""
        return norm.bind(self.output[:, None], weight, self.normed[:, None], self.residual, scale)
