"""The delta rule's block means what transformers' modules do, in any chunks and on any ranks."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next

from verikern.engine.blocks.block import Step
from verikern.engine.blocks.delta_rule import DeltaRule
from verikern.engine.blocks.split import Split
from verikern.ops.catalog import CPU
from verikern.ops.definitions import REFERENCE

HIDDEN, FP32 = 24, torch.float32
SIZES = {"key_heads": 3, "value_heads": 6, "key_dim": 5, "value_dim": 7, "taps": 4, "eps": 1e-3}
UNQUANTIZED = defaultdict(lambda: None)


def module(interleaved):
    config, layer = (
        (qwen3_next.Qwen3NextConfig, qwen3_next.Qwen3NextGatedDeltaNet)
        if interleaved
        else (qwen3_5.Qwen3_5TextConfig, qwen3_5.Qwen3_5GatedDeltaNet)
    )
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    sizes = {f"linear_{name}": size for name, size in zip(names, SIZES.values(), strict=False)}
    made = layer(config(hidden_size=HIDDEN, rms_norm_eps=SIZES["eps"], **sizes), 0)
    for parameter in made.parameters():
        parameter.normal_(std=0.4)
    made.A_log -= 2
    return made


def block(**changes):
    return DeltaRule(hidden=HIDDEN, layer=0, norm=None, at="mixer", **SIZES | changes)


def output_of(block, tensors, chunks):
    def read(param):
        whole = tensors[param.key.name.removeprefix("mixer.")]
        assert whole.shape == param.key.shape
        whole = whole[list(param.order)] if param.order else whole
        if param.share:
            whole = whole.index_select(param.share.axis, torch.tensor(param.share.kept))
        assert whole.shape == param.own_shape
        return whole

    reader, own = SimpleNamespace(vector=read, slabs=lambda p: [(0, read(p))]), SimpleNamespace()
    for name, part in block.parts(FP32).items():
        kernels = [REFERENCE[spec.op].factory(spec, CPU) for spec in part.specs(UNQUANTIZED, FP32)]
        setattr(own, name, part.load(kernels, reader))
    state, outputs = block.state(FP32), []
    own.memory = state.view(torch.full((2, state.page_bytes), 255, dtype=torch.uint8))
    for x in chunks:
        for name, scratch in block.scratch(FP32).items():
            setattr(own, name, torch.empty(len(x), *scratch.shape))
        own.tables = torch.tensor([[1 if outputs else -1]])
        own.slots = torch.tensor([-1] * (len(x) - 1) + [1])
        outputs.append(torch.empty_like(x))
        for call in block.bind(
            own, Step(None, None, torch.tensor([len(x)]), None, x, outputs[-1], None)
        ):
            call()
    return torch.cat(outputs)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("interleaved", [False, True])
@torch.no_grad()
def test_it_gives_what_transformers_gives(interleaved, ranks):
    torch.manual_seed(0)
    layer, x, whole = module(interleaved), torch.randn(70, HIDDEN), block(interleaved=interleaved)
    shares = [whole.shard(Split(rank, ranks, UNQUANTIZED, False)) for rank in range(ranks)]
    outputs = [
        output_of(share, layer.state_dict(), x.split([1, 40, 2, 27]))
        for share in (shares if ranks > 1 else [whole])
    ]
    torch.testing.assert_close(sum(outputs), layer(x[None])[0], atol=2e-5, rtol=0)


def test_value_heads_that_the_key_heads_cannot_share_are_refused():
    with pytest.raises(ValueError, match="4 value heads are not a multiple of 3 key heads"):
        block(value_heads=4)
