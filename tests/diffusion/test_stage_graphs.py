"""The stage under breakable graphs: on the stand-in, and on real graphs where there is a GPU."""

import contextlib

import pytest
import torch
from stand_in_capture import StandInCapturer

import verikern as vk
from verikern.diffusion import graphed

diffusers = pytest.importorskip("diffusers")

from tiny_pipelines import BLOCKS, KINDS, STEPS, TEXT_WIDTH, add_ip_adapter, load, request  # noqa: E402

#: One more than the breaks: an attention a block, and QwenImage's rotary tables and text length.
SEGMENTS = {"dit": BLOCKS + 1, "flux": BLOCKS + 1, "qwen": BLOCKS + 3}


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    capturer = StandInCapturer()
    monkeypatch.setitem(graphed.CAPTURERS, "cpu", lambda device: capturer)
    return capturer


def staged(folder, **options):
    return vk.diffusion.DenoisingStage(load(folder), breakable_cuda_graph=True, **options)


def check(stage, kind, **arguments):
    """Holds a request to the plain, unpadded pipeline. Returns its misses and replays."""
    images = stage(**request(kind, **arguments)).images
    torch.testing.assert_close(images, stage.pipeline(**request(kind, **arguments)).images)
    return stage.stats.misses, stage.stats.replays


@pytest.mark.parametrize("kind", KINDS)
def test_a_shape_misses_once_and_is_then_replayed(saved, kind, stand_in):
    stage = staged(saved(kind))
    assert check(stage, kind) == (1, STEPS - 1)
    assert (stage.stats.captures, stand_in.graphs) == (1, SEGMENTS[kind])
    launched = stand_in.replays
    assert check(stage, kind, seed=1) == (0, STEPS)
    assert stage.stats.segments == stand_in.replays - launched == STEPS * SEGMENTS[kind]
    assert (stage.stats.captures, stage.stats.computed_steps) == (0, STEPS)
    other_shape = {"class_labels": [4, 5]} if kind == "dit" else {"side": 8}
    assert check(stage, kind, **other_shape) == (1, STEPS - 1)
    assert check(stage, kind, seed=2) == (0, STEPS)
    assert vk.notices() == []


@pytest.mark.parametrize("kind", ["flux", "qwen"])
def test_padded_text_gives_the_unpadded_result(saved, kind):
    stage = staged(saved(kind), text_buckets=(16, 8))
    # Text that fills a bucket needs no mask, and longer text has no bucket.
    for tokens, misses in [(7, 1), (1, 0), (5, 0), (9, 1), (15, 0), (8, 1), (17, 1), (18, 1)]:
        assert check(stage, kind, tokens=tokens, num_inference_steps=2) == (misses, 2 - misses)
    assert check(stage, kind, tokens=3, guided=True) == (0, 2 * STEPS)
    assert vk.notices() == []


def test_a_batch_keeps_its_own_text_masks(saved):
    text = torch.randn(2, 6, TEXT_WIDTH, generator=torch.Generator().manual_seed(0))
    stage = staged(saved("qwen"))
    for lengths, misses in [((6, 2), 1), ((3, 5), 0)]:
        mask = (torch.arange(6) < torch.tensor(lengths)[:, None]).long()
        assert check(stage, "qwen", prompt_embeds=text, prompt_embeds_mask=mask)[0] == misses


def test_a_callers_own_attention_mask_is_kept(saved):
    mask = (torch.arange(5 + 16) != 2).view(1, 1, 1, -1)
    stage = staged(saved("flux"))
    assert check(stage, "flux", joint_attention_kwargs={"attention_mask": mask}) == (1, STEPS - 1)


@pytest.mark.parametrize("kind", KINDS)
def test_no_result_depends_on_what_was_captured_before(saved, kind):
    stage = staged(saved(kind))
    first = stage(**request(kind)).images
    stage(**request(kind, seed=1, tokens=40))
    assert torch.equal(stage(**request(kind)).images, first)


def test_new_weights_are_used_whether_written_in_place_or_put_in_place(saved):
    stage = staged(saved("dit"))
    layer = stage.pipeline.transformer.proj_out_2
    check(stage, "dit")
    layer.weight.data.mul_(2)
    assert check(stage, "dit") == (0, STEPS)
    layer.weight = torch.nn.Parameter(-layer.weight.data)
    assert check(stage, "dit") == (1, STEPS - 1)


def test_a_new_ip_adapter_scale_is_used(saved):
    stage = staged(saved("flux"))
    pipeline = stage.pipeline
    add_ip_adapter(pipeline.transformer)
    embeds = torch.randn(1, 1, TEXT_WIDTH, generator=torch.Generator().manual_seed(0))
    images = {"ip_adapter_image_embeds": [embeds], "negative_ip_adapter_image_embeds": [embeds]}
    for scale, misses in [(1.0, 1), (1.0, 0), (0.25, 1)]:
        pipeline.set_ip_adapter_scale(scale)
        assert check(stage, "flux", **images) == (misses, STEPS - misses)
    assert vk.notices() == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.proj_out.register_forward_hook(lambda m, x, y: -y), "hooked"),
        (lambda model: model.enable_layerwise_casting(torch.bfloat16, torch.float32), "hooked"),
        (lambda model: setattr(model, "peft_config", {"style": {}}), "adapters"),
        (lambda model: model.train(), "training mode"),
        (lambda model: torch.autocast("cpu"), "autocast"),
        (lambda model: model.set_attention_backend("_native_math"), "attention backend"),
        (lambda model: diffusers.attention_backend("_native_math"), "attention backend"),
    ],
)
def test_what_a_replay_would_miss_runs_eagerly_and_says_so(saved, change, cause):
    stage = staged(saved("flux"))
    check(stage, "flux")
    with contextlib.ExitStack() as stack:
        stack.callback(stage.pipeline.transformer.set_attention_backend, "native")  # it is global
        if hasattr(changed := change(stage.pipeline.transformer), "__enter__"):
            stack.enter_context(changed)
        assert check(stage, "flux") == (0, 0)
    (notice,) = vk.notices()
    assert cause in notice


def test_step_skipping_is_never_captured(saved):
    stage = staged(saved("dit"), cache_dit=True)
    assert check(stage, "dit", num_inference_steps=20) == (1, 19)
    assert (stage.stats.cache_dit, stage.stats.skipped_steps) == (False, 0)
    assert vk.notices() == [
        "Cache-DiT was requested but is disabled because breakable CUDA graphs are enabled."
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_real_graphs_give_the_pipelines_result(saved, kind):
    stage = staged(saved(kind), text_buckets=(8,))
    stage.pipeline.to("cuda")

    def on_gpu(seed):
        arguments = request(kind, seed=seed, tokens=3 + seed)
        return {name: x.cuda() if torch.is_tensor(x) else x for name, x in arguments.items()}

    for seed in range(2):
        images = stage(**on_gpu(seed)).images
        torch.testing.assert_close(images, stage.pipeline(**on_gpu(seed)).images)
    assert (stage.stats.misses, stage.stats.replays) == (0, STEPS)
