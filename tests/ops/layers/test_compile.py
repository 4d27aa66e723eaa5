"""The public ops inside torch.compile give the bits that they give outside it."""

import copy

import pytest
import torch

import verikern as vk

BF16 = torch.bfloat16
H, HEADS, DIM, VOCAB = 32, 2, 16, 50
PARAMS = vk.SamplingParams(seed=3, top_k=20, logit_bias={4: -99.0}, repetition_penalty=1.5)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(BF16)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = vk.Linear(random(3 * H, H) / 6, quantization="int8")
        self.head = vk.Linear(random(VOCAB, H))
        self.experts = vk.Experts(random(4, 48, H) / 6, random(4, H, 24), quantization="int4")
        self.cache = vk.PagedKVCache(2, 16, HEADS, DIM, "fp8")

    def forward(self, x, slots, length):
        query, key, value = self.qkv(x).view(-1, 3, HEADS, DIM).unbind(1)
        self.cache.write(key, value, slots)
        queries = torch.full((1,), x.shape[0])
        x = vk.paged_attention(query, self.cache, [[0, 1]], length, queries, window=9).flatten(1)
        weights, ids = x[:, :4].float().topk(2)
        logits = self.head(self.experts(x, ids, weights))
        tokens = vk.sample(logits, PARAMS, slots, slots[:, None]).token_ids
        return logits, tokens, *self.cache.read(slots)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_model_compiles_whole(backend):
    eager, compiled = Block(), torch.compile(Block(), fullgraph=True, backend=backend)
    for first, end in ((0, 12), (12, 17), (17, 20)):
        inputs = random(end - first, H), torch.arange(first, end), torch.tensor([end])
        assert all(map(torch.equal, compiled(*inputs), eager(*inputs)))
    assert all(map(torch.equal, compiled.cache.read(range(32)), eager.cache.read(range(32))))


def test_a_graph_follows_the_layer_and_the_params_that_it_is_given():
    def run(layer, x, params):
        return vk.sample(layer(x), params).token_ids

    compiled, x = torch.compile(run, fullgraph=True, backend="aot_eager"), random(6, H)
    for seed in range(12):  # more than torch would compile again
        layer = copy.deepcopy(vk.Linear((-1) ** seed * random(VOCAB, H)))
        params = vk.SamplingParams(seed=9**seed, temperature=1 + 3 * seed)
        assert torch.equal(compiled(layer, x, params), run(layer, x, params))


def test_unseeded_draws_are_not_merged():
    def twice(logits, params):
        return vk.sample(logits, params).token_ids, vk.sample(logits, params).token_ids

    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    assert not torch.equal(*compiled(torch.zeros(20, VOCAB), vk.SamplingParams()))


def test_a_compiled_call_still_checks_its_input():
    layer = vk.Experts(random(4, 48, H), random(4, H, 24))
    compiled = torch.compile(lambda *args: layer(*args), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="topk_ids must be from -1 to 3"):
        compiled(random(1, H), torch.tensor([[4]]), torch.ones(1, 1))


@pytest.mark.parametrize(
    "op", ["linear", "experts", "kv_write", "kv_read", "paged_attention", "sample", "grouped_topk"]
)
def test_opcheck(op):
    vk.grouped_topk(None, random(1, 2), 1, True)  # an op is defined when its function is first used
    vk.sample(random(1, VOCAB), PARAMS)
    block, slots, vectors = Block(), torch.arange(3), random(3, HEADS, DIM)
    cache, three = (block.cache._handle, block.cache._pages.clone()), torch.tensor([3])
    arguments = {
        "linear": (block.qkv._handle, random(2, 3, H), 3 * H),
        "experts": (block.experts._handle, random(3, H), slots[:, None], torch.ones(3, 1)),
        "kv_write": (*cache, vectors, -vectors, slots),
        "kv_read": (*cache, slots, [HEADS, DIM], BF16),
        "paged_attention": (*cache, vectors, slots[None, :1], three, three, None, 0.5, None),
        "grouped_topk": (None, random(3, 8), None, 2, True, 2, 1, "sigmoid", 2.5, "auto"),
        "sample": (
            random(3, VOCAB),
            slots,
            None,
            None,
            [PARAMS._encoded],
            True,
            "auto",
        ),
    }
    results = torch.library.opcheck(getattr(torch.ops.verikern, op).default, arguments[op])
    assert set(results.values()) == {"SUCCESS"}
