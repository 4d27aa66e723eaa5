import pytest
import torch
from tiny_models import TIERS
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from verikern.ops.layers.route import grouped_topk

BACKENDS = ["reference", *TIERS]


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_it_routes_as_transformers_deepseek_v3_does(backend, renormalize):
    rng = torch.Generator().manual_seed(0)
    router = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=16, norm_topk_prob=renormalize))
    router.weight.normal_(std=0.3, generator=rng)
    bias = router.e_score_correction_bias.normal_(std=0.2, generator=rng)
    hidden = torch.randn(100, 16, generator=rng)
    logits, *theirs = router(hidden)
    ours = grouped_topk(hidden, logits, 8, renormalize, 8, 4, "sigmoid", 2.5, bias, backend=backend)
    assert (ours[0].dtype, ours[1].dtype) == (torch.float32, torch.int32)
    spread = [torch.zeros(100, 256).scatter(1, ids.long(), w) for w, ids in (ours, theirs)]
    torch.testing.assert_close(*spread, atol=0, rtol=2e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_group_counts_its_best_expert_and_with_a_bias_its_best_two(backend):
    scores = torch.tensor([[0.4, 0.05, 0.25, 0.3]])
    logits = scores.log().double().T.contiguous().T
    weights, ids = grouped_topk(None, logits, 2, False, 2, 1, backend=backend)
    assert ids.tolist() == [[0, 1]] and weights[0].tolist() == pytest.approx([0.4, 0.05])
    bias = torch.tensor([0, 0, 0.1, 0]).bfloat16()
    weights, ids = grouped_topk(None, logits, 2, False, 2, 1, "softmax", 2, bias, backend=backend)
    assert ids.tolist() == [[2, 3]] and weights[0].tolist() == pytest.approx([0.5, 0.6])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_dropped_group_stays_out_even_if_the_kept_ones_are_masked(backend):
    bias = torch.tensor([-torch.inf, -torch.inf, torch.nan, -torch.inf])
    _, ids = grouped_topk(
        None, torch.zeros(1, 4), 2, True, 2, 1, "sigmoid", 1, bias, backend=backend
    )
    assert ids.tolist() == [[2, 3]]


def test_it_compiles_whole():
    def routed(logits, bias):
        return grouped_topk(None, logits, 3, True, 4, 2, "sigmoid", 2.5, bias)

    compiled = torch.compile(routed, fullgraph=True, backend="aot_eager")
    for tokens in (2, 5):
        given = torch.randn(tokens + 1, 12, generator=torch.Generator().manual_seed(tokens))
        assert all(map(torch.equal, compiled(given[1:], given[0]), routed(given[1:], given[0])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gating_output": torch.zeros(12)}, "gating_output must have shape"),
        ({"gating_output": torch.zeros(2, 0)}, "1 to 0 experts"),
        ({"hidden_states": torch.zeros(3, 4)}, "hidden_states must have shape"),
        ({"topk": 7}, "1 to 6 experts, not 7"),
        ({"topk": 0}, "topk must be"),
        ({"renormalize": "no"}, "renormalize"),
        ({"num_expert_group": 5}, "12 experts do not make 5 equal groups"),
        ({"topk_group": 5}, "the best 5 of 4 groups"),
        ({"scoring_func": "tanh"}, "'tanh'"),
        ({"routed_scaling_factor": torch.inf}, "routed_scaling_factor"),
        ({"e_score_correction_bias": torch.zeros(11)}, "e_score_correction_bias must have shape"),
        ({"backend": "avx3"}, "unknown backend"),
    ],
)
def test_a_wrong_argument(arguments, message):
    right = {"hidden_states": None, "gating_output": torch.zeros(2, 12), "renormalize": True}
    with pytest.raises(ValueError, match=message):
        grouped_topk(**right | {"topk": 2, "num_expert_group": 4, "topk_group": 2} | arguments)
