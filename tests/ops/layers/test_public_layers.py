"""`Linear` and `Experts` as users call them. Their accuracy is conformance's job."""

import pytest
import torch

import verikern as vk
from verikern.reference.ops.experts import experts

BF16, FP16 = torch.bfloat16, torch.float16
E, H, WIDTH = 3, 40, 176

on_each_backend = pytest.mark.parametrize("backend", ["auto", "portable", "reference"])


def integers(*shape, dtype=BF16):
    """Small enough that sums of their products are exact."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-1, 2, shape, generator=generator).to(dtype)


def moe(dtype=BF16, **options):
    gate_up, down = integers(E, 2 * WIDTH, H, dtype=dtype), integers(E, H, WIDTH, dtype=dtype)
    return vk.Experts(gate_up / 8, down / 8, **options)


@on_each_backend
@pytest.mark.parametrize(
    "x",
    [
        pytest.param(integers(5), id="a vector"),
        pytest.param(integers(2, 3, 5), id="batched"),
        pytest.param(integers(2, 0, 5), id="empty"),
        pytest.param(integers(5, 4).T, id="transposed"),
        pytest.param(integers(4, 12)[:, 1:6], id="a slice"),
        pytest.param(integers(5).expand(3, 5), id="repeated rows"),
        pytest.param(integers(4, 1).expand(4, 5), id="repeated columns"),
        pytest.param(integers(4, 5).requires_grad_(), id="requires grad"),
    ],
)
def test_linear_takes_any_layout(backend, x):
    weight, bias = torch.nn.Parameter(integers(5, 7).T), integers(14)[::2]
    assert torch.equal(vk.Linear(weight, bias, backend=backend)(x), x @ weight.T + bias)


@on_each_backend
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_layers_keep_their_own_exact_copy_of_the_weights(backend, dtype):
    weight, gate_up, down = integers(33, 35), integers(2, 34, 35), integers(2, 35, 17)
    linear = vk.Linear(weight, dtype=dtype, backend=backend)
    fused = vk.Experts(gate_up, down, dtype=dtype, backend=backend)
    expected = [tensor.to(dtype, copy=True) for tensor in (weight, gate_up, down)]
    for tensor in (weight, gate_up, down, linear.dequantized(), *fused.dequantized()):
        tensor.zero_()
    assert all(map(torch.equal, (linear.dequantized(), *fused.dequantized()), expected))


@on_each_backend
def test_layers_ignore_torchs_default_device(backend):
    x, weight, bias = integers(2, H), integers(3, H), integers(3)
    gate_up, down = integers(1, 8, H), integers(1, H, 4)
    biases = {"gate_up_bias": integers(1, 8), "down_bias": integers(1, H)}
    ids, weights = torch.zeros(2, 1, dtype=torch.int64), torch.ones(2, 1)

    def results():
        fused = vk.Experts(gate_up, down, **biases, backend=backend)
        linear = vk.Linear(weight, bias, backend=backend)
        return linear(x), linear.dequantized(), fused(x, ids, weights), *fused.dequantized()

    with torch.device("meta"):
        actual = results()
    assert all(map(torch.equal, actual, results()))


def test_awkward_fp16_shapes_are_right_and_stay_on_the_cpp_kernels():
    x, weight = integers(31, 128, dtype=FP16), integers(128, 31, dtype=FP16).T
    linear, fused = vk.Linear(weight), moe(FP16)
    assert torch.equal(linear(x), (x.double() @ weight.double().T).half())
    assert "reference" not in (linear.backend, fused.backend)
    assert vk.notices() == []


@on_each_backend
def test_experts_pass_every_argument_on(backend):
    biases = {"gate_up_bias": integers(E, 2 * WIDTH), "down_bias": integers(E, H)}
    layer, x = moe(**biases, backend=backend), integers(H, 2).T
    ids, weights = torch.tensor([[2, 1], [0, 2]]).T, torch.tensor([[0.25, 1], [0.5, 2]]).T
    gate_up, down = layer.dequantized()
    exact = experts(x.double(), ids, weights, gate_up.chunk(2, 1), down, *biases.values())
    assert (layer(x, ids, weights.bfloat16()) - exact).abs().max() < 2**-7 * exact.abs().max()


@on_each_backend
@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0), (3, 2)])
def test_no_choice_of_expert_adds_nothing(backend, tokens, top_k):
    layer = moe(down_bias=torch.ones(E, H), backend=backend)
    ids, weights = torch.full((tokens, top_k), -1), torch.full((tokens, top_k), torch.nan)
    assert torch.equal(layer(integers(tokens, H), ids, weights), torch.zeros(tokens, H))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": [[1.0]]}, "weight must be a dense tensor"),
        ({"weight": torch.eye(2).to_sparse()}, "weight must be a dense tensor"),
        ({"weight": integers(4)}, r"weight must have shape \[out_features, in_features\]"),
        ({"weight": integers(4, 0)}, "in_features must be a positive integer"),
        ({"weight": integers(4, 5, dtype=torch.int8)}, "not torch.int8"),
        ({"weight": torch.full((4, 5), 1e5), "dtype": FP16}, "too large for torch.float16"),
        ({"bias": integers(5)}, r"bias must have shape \[4\]"),
        ({"bias": integers(4).to("meta")}, "bias must be on cpu"),
        ({"dtype": "bfloat16"}, "dtype must be one of"),
        ({"quantization": "int3"}, "unknown quantization 'int3'"),
        ({"backend": "gpu"}, "unknown backend 'gpu'"),
    ],
)
def test_linear_refuses_bad_weights(arguments, message):
    with pytest.raises(ValueError, match=message):
        vk.Linear(**{"weight": integers(4, 5)} | arguments)


@on_each_backend
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (integers(2, 4), r"shape \[..., 5\], not \[2, 4\]"),
        (integers(), r"shape \[..., 5\], not \[\]"),
        (integers(2, 5, dtype=FP16), "must be torch.bfloat16, not torch.float16"),
        (integers(2, 5).to("meta"), "must be on cpu"),
        (None, "must be a dense tensor"),
    ],
)
def test_linear_refuses_bad_input(backend, x, message):
    with pytest.raises(ValueError, match=message):
        vk.Linear(integers(4, 5), backend=backend)(x)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"gate_up": integers(2, 5, 6)}, ValueError, r"gate_up must have shape \[2, 6, 5\]"),
        ({"gate_up": integers(2, 6, 5, dtype=FP16)}, ValueError, "gate_up must be torch.bfloat16"),
        ({"down": integers(0, 5, 3)}, ValueError, "each size of down"),
        ({"gate_up_bias": integers(2, 3)}, ValueError, "gate_up_bias must have shape"),
        ({"down_bias": integers(5)}, ValueError, "down_bias must have shape"),
        ({"activation": "relu2"}, vk.UnsupportedError, "'relu2' is not implemented"),
    ],
)
def test_experts_refuse_bad_weights(arguments, error, message):
    with pytest.raises(error, match=message):
        vk.Experts(**{"gate_up": integers(2, 6, 5), "down": integers(2, 5, 3)} | arguments)


@on_each_backend
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"topk_ids": torch.tensor([[0, E]])}, f"from -1 to {E - 1}, but has {E}"),
        ({"topk_ids": torch.tensor([[0, -2]])}, "but has -2"),
        ({"topk_ids": torch.tensor([[0, 2**32]])}, "but has 4294967296"),
        ({"topk_ids": torch.tensor([[0.0, 1.0]])}, "topk_ids must be integers"),
        ({"topk_ids": torch.tensor([0, 1])}, "topk_ids must have shape"),
        ({"topk_weights": torch.ones(1, 3)}, "topk_weights must have shape"),
        ({"hidden": integers(1, H + 1)}, "hidden must have shape"),
    ],
)
def test_experts_refuse_bad_input(backend, arguments, message):
    good = {
        "hidden": integers(1, H),
        "topk_ids": torch.tensor([[0, 1]]),
        "topk_weights": torch.ones(1, 2),
    }
    with pytest.raises(ValueError, match=message):
        moe(backend=backend)(**good | arguments)
