"""Breakable graphs: on the stand-in everywhere, and on real CUDA graphs where there is a GPU."""

import weakref

import pytest
import torch
import torch.distributed as dist
from stand_in_capture import StandInCapturer
from torch import nn

import verikern as vk
from verikern.accelerated.cuda import breakable
from verikern.accelerated.cuda.breakable import eager_on_graph
from verikern.accelerated.cuda.capture import CudaCapturer, unowned
from verikern.accelerated.cuda.graph_cache import GraphCache, GraphCounts
from verikern.diffusion.padding import pad_qwen_image, to_bucket

CPU = torch.device("cpu")
WIDTH, HEADS, LAYERS = 64, 2, 3
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device("cuda", 0) if request.param == "cuda" else CPU


def capturer(device):
    return CudaCapturer(device) if device.type == "cuda" else StandInCapturer()


def graphed(function, device, **options):
    return GraphCache(function, capturer(device), device, **options)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(LAYERS))
        self.out = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.requires_grad_(False)

    def forward(self, x, mask=None, gain=1.0):
        for qkv, out in zip(self.qkv, self.out, strict=True):
            q, k, v = qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            attended = nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
            x = x + gain * out(attended.transpose(1, 2).flatten(2)).tanh()
        return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replay_equals_eager_on_new_inputs(device, dtype):
    model = Blocks().to(device, dtype)
    run = graphed(model, device)
    calls = [
        (
            torch.randn(2, tokens, WIDTH).to(device, dtype),
            (torch.arange(tokens) < seen).view(1, 1, 1, -1).to(device),
        )
        for tokens, seen in [(8, 8), (16, 3), (8, 5), (16, 16), (8, 1), (16, 9)]
    ]
    # Compared at the end, after other entries have used the pool.
    results = [run(x, mask=mask) for x, mask in calls]
    for result, (x, mask) in zip(results, calls, strict=True):
        torch.testing.assert_close(result, model(x, mask=mask))
    assert run.counts == GraphCounts(replays=4, segments=4 * (LAYERS + 1), misses=2, captures=2)
    assert vk.notices() == []


def test_padded_text_replays_as_the_unpadded_text_runs(device):
    model = Blocks().to(device)

    def joint(hidden_states, encoder_hidden_states, encoder_hidden_states_mask=None):
        patches, mask = hidden_states.shape[1], encoder_hidden_states_mask
        if mask is not None:
            mask = nn.functional.pad(mask, (patches, 0), value=True)[:, None, None]
        return model(torch.cat([hidden_states, encoder_hidden_states], 1), mask)[:, :patches]

    run = graphed(joint, device)
    for tokens in (15, 1, 9):
        image, text = (torch.randn(2, size, WIDTH, device=device) for size in (16, tokens))
        call = {"hidden_states": image, "encoder_hidden_states": text}
        torch.testing.assert_close(run(**to_bucket(call, pad_qwen_image, [16])), joint(**call))
    assert (run.counts.misses, run.counts.replays) == (1, 2)


def test_a_replay_runs_the_breaks_and_no_other_python(device):
    seen, forwards = [], []

    @eager_on_graph
    def on_host(x):
        seen.append(x.item())
        return {"root": torch.tensor(seen[-1] ** 0.5, device=device), "nothing": None}

    def forward(x):
        forwards.append(1)
        return on_host(x * x)["root"] + torch.tensor([1.0, 2.0], device=device)

    run = graphed(forward, device)
    results = [run(torch.tensor(x, device=device)).tolist() for x in (2.0, -3.0, 4.0)]
    assert results == [[3, 4], [4, 5], [5, 6]]
    assert seen == [4, 4, 9, 16]  # the miss, its capture and two replays
    assert (len(forwards), run.counts.segments) == (2, 2 * 3)


def test_a_break_may_work_in_place_or_return_a_view(device):
    @eager_on_graph
    def bump(x):
        return x.add_(1)[1:]

    def forward(x):
        x = x * 2
        bump(x).mul_(10)
        return x

    run = graphed(forward, device)
    run(torch.zeros(2, device=device))
    assert run(torch.tensor([1.0, 2.0], device=device)).tolist() == [3, 50]
    assert run.counts.replays == 1


def test_a_collective_is_a_break(monkeypatch):
    def forward(x):
        gathered = torch.zeros_like(x)
        dist.all_gather([gathered], x + 1)
        return gathered * 2

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run = graphed(forward, CPU)
        assert [run(torch.tensor([x])).item() for x in (1.0, 5.0)] == [4, 12]
    finally:
        dist.destroy_process_group()
    assert (run.counts.replays, run.counts.segments) == (1, 2)


def test_shapes_dtypes_constants_and_names_make_the_key(device):
    def forward(x, add=0, times=1):
        return (x + add) * times

    run = graphed(forward, device)
    x = torch.arange(4, device=device)
    calls = [(x, {}), (x[:2], {}), (x.float(), {}), (x, {"times": 2})]
    calls += [(x, {"add": value}) for value in (2, 2.0, 3)]
    for _ in range(2):
        for tensor, kwargs in calls:
            torch.testing.assert_close(run(tensor, **kwargs), forward(tensor, **kwargs))
    assert (run.counts.captures, run.counts.replays) == (len(calls), len(calls))


def test_inputs_are_copied_whatever_their_strides(device):
    run = graphed(lambda x: x.view(-1) + 1, device)
    first = torch.ones(1, device=device).expand(2, 2)
    run(first)
    assert run(torch.arange(4.0, device=device).view(2, 2).T).tolist() == [1, 3, 2, 4]
    assert first.eq(1).all()


def test_inference_mode_may_come_and_go(device):
    run = graphed(torch.neg, device)
    for value, inference in enumerate([True, False, True, False]):
        with torch.inference_mode(inference):
            assert run(torch.tensor(value, device=device)).item() == -value
    assert run.counts.replays == 2


def test_new_shapes_run_eagerly_once_the_entries_are_full(device):
    run = graphed(torch.neg, device, max_entries=2)
    for size in (1, 2, 3, 3, 1, 2):
        assert run(torch.ones(size, device=device)).tolist() == [-1] * size
    assert run.counts == GraphCounts(replays=2, segments=2, misses=4, captures=2)
    (notice,) = vk.notices()
    assert "all 2 entries" in notice


def test_an_argument_that_cannot_be_keyed_runs_eagerly(device):
    run = graphed(lambda x, function: function(x), device)
    x = torch.ones((), device=device)
    assert [run(x, f).item() for f in (lambda x: x + 1, lambda x: x + 2)] == [2, 3]
    assert run.counts == GraphCounts(misses=2)
    assert "host value (function)" in vk.notices()[0]


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda x: x * x.sum().item(), "not permitted during a capture"),
        (lambda x: x * eager_on_graph(float)(x.sum()), "host value (float)"),
        (lambda x: sum(eager_on_graph(torch.abs)(x / 4) for _ in range(4)) * x, "4 segments"),
    ],
    ids=["a sync", "a break that returns a number", "too many segments"],
)
def test_a_failed_capture_is_not_tried_again(forward, cause, monkeypatch):
    monkeypatch.setattr(breakable, "MAX_SEGMENTS", 4)
    stand_in = StandInCapturer()
    run = GraphCache(forward, stand_in, CPU)
    assert run(torch.tensor([2.0])).item() == 4
    graphs = stand_in.graphs
    assert run(torch.tensor([3.0])).item() == 9
    assert (run.counts, stand_in.graphs) == (GraphCounts(misses=2), graphs)
    (notice,) = vk.notices()
    assert cause in notice


def test_a_break_whose_shape_changes_is_an_error(device):
    run = graphed(lambda x: eager_on_graph(lambda x: x[x > 0])(x) * 2, device)
    run(torch.ones(2, device=device))
    with pytest.raises(RuntimeError, match=r"shape \(1,\), but was captured with \(2,\)"):
        run(torch.tensor([1.0, -1.0], device=device))


def test_an_unowned_view_shares_memory_and_does_not_hold_it(device):
    owner = torch.zeros(3, 4, device=device)
    view = unowned(owner.T[1:])
    owner.copy_(torch.arange(12.0).view(3, 4))
    assert torch.equal(view, owner.T[1:])
    storage = weakref.ref(owner.untyped_storage())
    del owner
    assert storage() is None


@needs_gpu
def test_layers_share_the_pool():
    device = torch.device("cuda", 0)

    def forward(x):
        for _ in range(64):
            x = eager_on_graph(torch.neg)(x + 1)
        return x

    x = torch.zeros(1 << 23, device=device)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    run = graphed(forward, device)
    run(x)
    assert torch.equal(run(x + 1), forward(x + 1))
    assert run.counts.replays == 1
    assert torch.cuda.memory_reserved() - before < 32 * x.nbytes  # 128 if each were kept


def test_captured_work_waits_for_its_replay_and_keeps_its_tensors_and_constants(device):
    state = {"x": torch.ones(2, device=device), "gain": 2}
    first, total = state["x"], torch.zeros(2, device=device)
    replay = capturer(device).record(lambda: total.add_(state["x"] * state["gain"]))
    assert total.tolist() == [0, 0]
    state.update(x=torch.zeros(2, device=device), gain=100)
    first.fill_(3)
    replay()
    assert total.tolist() == [6, 6]


@pytest.mark.parametrize(
    "run",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.repeat_interleave(x),
        lambda x: torch.as_tensor(3, device=x.device),
    ],
)
def test_the_stand_in_refuses_to_wait_for_the_device(run):
    x = torch.ones(2, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="not permitted during a capture"):
        StandInCapturer().record(lambda: run(x))


def test_the_stand_in_overwrites_what_another_graph_allocated():
    stand_in, x, results = StandInCapturer(), torch.ones(1), []
    first, second = (stand_in.record(lambda: results.append(x + 1)) for _ in range(2))
    first()
    assert results[0].item() == 2
    second()
    assert results[0].isnan()
