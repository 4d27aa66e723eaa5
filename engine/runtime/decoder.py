"""The one decoder. A forward pass is a list of calls, bound once to a step's buffers.

The residual stream is fp32. Each norm first adds the previous block's output to it, and the
router's and the LM head's logits are fp32 too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...ops.definitions import (
    AttentionKernel,
    ExpertsKernel,
    KvWriteKernel,
    LinearKernel,
    RmsNormKernel,
    RopeKernel,
    RouteKernel,
    SampleKernel,
)
from ...ops.op import Bound
from ..models.common.config import LayerConfig, ModelConfig
from ..parallel.ranks import Ranks
from ..planning.kernels import Kernels, layer_specs, model_specs
from .buffers import Step


@dataclass(frozen=True)
class LayerCache:
    """One layer's pages, the kernels for their layout, and which block table addresses them."""

    pages: Tensor
    group: int
    write: KvWriteKernel
    attention: AttentionKernel


class Layer:
    def __init__(
        self, config: ModelConfig, own: LayerConfig, dtype: torch.dtype, kernels: Kernels
    ) -> None:
        self.config, self.own = config, own
        built = kernels.build(layer_specs(config, own, dtype))
        self.norm: RmsNormKernel = built["norm"]
        self.qk_norm: RmsNormKernel | None = built.get("qk_norm")
        self.rope: RopeKernel = built["rope"]
        #: Shifts and scales RoPE's output to suit a quantized cache; see calibration.py.
        self.affine: Tensor | None = None
        self.route: RouteKernel | None = built.get("route")
        self.experts: ExpertsKernel = built["experts"]
        self.linears: dict[str, LinearKernel] = {
            role: built[role] for role in ("qkv", "out", "router") if role in built
        }
        sizes = {"attention_norm": config.hidden, "experts_norm": config.hidden}
        if self.qk_norm:
            sizes |= {"q_norm": config.head_dim, "k_norm": config.head_dim}
        if config.qkv_bias:
            sizes["qkv_bias"] = config.qkv_width
        if config.out_bias:
            sizes["out_bias"] = config.hidden
        if config.family.sinks:
            sizes["sinks"] = config.heads
        if config.mlp_bias:
            sizes["gate_up_bias"] = own.experts * 2 * own.width
            sizes["down_bias"] = own.experts * config.hidden
        if config.mlp_bias and own.routed:
            sizes["router_bias"] = own.experts
        self.vectors = {role: _vector(n, kernels.device) for role, n in sizes.items()}

    def project(self, s: Step, incoming_scale: float) -> Iterator[Bound]:
        """From the previous block's output to the rotated queries and keys, and the values."""
        yield s.add_and_norm(self.norm, self.vectors["attention_norm"], incoming_scale)
        yield self.linears["qkv"].bind(s.normed, s.qkv)
        if self.qk_norm:
            yield self.qk_norm.bind(s.query, self.vectors["q_norm"], s.query)
            yield self.qk_norm.bind(s.key, self.vectors["k_norm"], s.key)
        yield self.rope.bind(s.query_and_key, s.positions, s.rotary_table, self.affine)

    def attend(self, s: Step, cache: LayerCache) -> Iterator[Bound]:
        yield cache.write.bind(s.key, s.value, s.slots[cache.group], cache.pages)
        yield cache.attention.bind(
            s.query,
            cache.pages,
            s.block_tables[cache.group],
            s.seq_lens,
            s.query_lens,
            s.attended,
            self.config.attention_scale,
            self.own.window,
            self.vectors.get("sinks"),
        )
        yield self.linears["out"].bind(s.attended.flatten(1), s.output)

    def feed_forward(self, s: Step) -> Iterator[Bound]:
        yield s.add_and_norm(self.norm, self.vectors["experts_norm"], self.config.residual_scale)
        if self.route:
            yield self.linears["router"].bind(s.normed, s.router_logits)
            yield self.route.bind(s.router_logits, *s.routed)
        yield self.experts.bind(s.normed, *(s.routed if self.route else s.unrouted), s.output)


class Decoder:
    """Its weights are undefined until the loader has filled them.

    With `ranks` it is one rank's share, and each block's output is the sum of the ranks'.
    """

    def __init__(
        self, config: ModelConfig, dtype: torch.dtype, kernels: Kernels, ranks: Ranks | None = None
    ) -> None:
        self.config, self.dtype, self.device, self.ranks = config, dtype, kernels.device, ranks
        self.layers = [Layer(config, own, dtype, kernels) for own in config.layers]
        built = kernels.build(model_specs(config, dtype))
        self.norm: RmsNormKernel = built["norm"]
        self.sampler: SampleKernel = built["sampler"]
        self.linears: dict[str, LinearKernel] = {"head": built["head"]}
        self.vectors = {"final_norm": _vector(config.hidden, self.device)}
        rows = 0 if config.tied else len(config.vocabulary)
        self.embedding = torch.empty(rows, config.hidden, dtype=dtype, device=self.device)

    def embed(self, s: Step) -> None:
        ids, own = s.token_ids, self.config.vocabulary
        if self.ranks:
            ids = ids.clamp(own.start, own.stop - 1) - own.start
        s.output.copy_(self.linears["head"].rows(ids) if self.config.tied else self.embedding[ids])
        if self.ranks:
            s.output.masked_fill_((ids + own.start != s.token_ids)[:, None], 0)
        s.residual.zero_()

    def bind(
        self,
        s: Step,
        caches: Sequence[LayerCache],
        on_projected: Callable[[Layer], object] | None = None,
    ) -> Iterator[Bound]:
        """From `s.token_ids` to the final hidden states, in `s.normed`.

        `on_projected` runs when a layer's queries and keys are in `s`.
        """
        sum_shares = [partial(self.ranks.sum, s.output)] if self.ranks else []
        yield lambda: self.embed(s)
        yield from sum_shares
        scale = self.config.embedding_scale
        for layer, cache in zip(self.layers, caches, strict=True):
            yield from layer.project(s, scale)
            if on_projected:
                yield partial(on_projected, layer)
            yield from layer.attend(s, cache)
            yield from sum_shares
            yield from layer.feed_forward(s)
            yield from sum_shares
            scale = self.config.residual_scale
        yield s.add_and_norm(self.norm, self.vectors["final_norm"], scale)

    def bind_head(self, hidden: Tensor, logits: Tensor) -> Bound:
        head, scale = self.linears["head"], self.config.logits_scale
        if not (ranks := self.ranks):
            return head.bind(hidden, logits, scale)
        # The first ranks have one token more than the others, or as many.
        shares = logits.tensor_split(ranks.place.ranks, dim=1)
        own = logits[:, : shares[0].shape[1]]
        compute = head.bind(hidden, own[:, : len(self.config.vocabulary)], scale)

        def compute_and_gather() -> None:
            compute()
            for share, part in zip(shares, ranks.gather(own.contiguous()), strict=True):
                share.copy_(part[:, : share.shape[1]])

        return compute_and_gather


def _vector(length: int, device: torch.device) -> Tensor:
    return torch.empty(length, dtype=torch.float32, device=device)
