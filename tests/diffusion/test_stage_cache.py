"""The stage against the plain pipeline, and against cache-dit used directly."""

import copy
import functools
import logging
import sys

import pytest
import torch
from forking import Gate, assert_in_a_child

import verikern as vk

diffusers = pytest.importorskip("diffusers")
cache_dit = pytest.importorskip("cache_dit")

from tiny_pipelines import BLOCKS, KINDS, STEPS, load, request  # noqa: E402

DISABLED = "Cache-DiT was requested but is disabled because breakable CUDA graphs are enabled."
NO_GPU = (
    "Breakable CUDA graphs were requested but run eagerly because the transformer is on the CPU, "
    "not a GPU."
)
ROUTES = ["constructor", "environment", "request"]


def eager_config(**settings):
    """Skips every step that it may."""
    defaults = {"Fn_compute_blocks": 1, "max_warmup_steps": 1, "residual_diff_threshold": 1.0}
    return cache_dit.DBCacheConfig(**defaults | settings)


def directly(folder, config, arguments):
    """The images, and the steps that cache-dit says it skipped."""
    pipeline = load(folder)
    cache_dit.enable_cache(pipeline, cache_config=copy.deepcopy(config))
    try:
        return pipeline(**arguments).images, pipeline.transformer._cached_steps
    finally:
        cache_dit.disable_cache(pipeline)


def by_route(route, pipeline, monkeypatch, **options):
    """A stage, and the arguments with which a request of it asks for Cache-DiT."""
    if route == "environment":
        monkeypatch.setenv("VERIKERN_CACHE_DIT", "1")
    stage = vk.diffusion.DenoisingStage(pipeline, cache_dit=route == "constructor", **options)
    return stage, {"cache_dit": True} if route == "request" else {}


@pytest.fixture
def dit(saved):
    return load(saved("dit"))


@pytest.fixture
def warnings(caplog):
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "verikern" and record.levelno == logging.WARNING
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_with_the_cache_off_the_result_is_the_pipelines_own(saved, kind):
    pipeline = load(saved(kind))
    stage = vk.diffusion.DenoisingStage(pipeline)
    assert torch.equal(stage(**request(kind)).images, pipeline(**request(kind)).images)
    assert stage.stats == vk.diffusion.RequestStats(False, STEPS, 0, 0, 0, 0, 0, 0)
    assert vk.notices() == []


@pytest.mark.parametrize(
    ("kind", "guided", "settings"),
    [
        ("dit", False, {}),
        ("dit", False, {"Bn_compute_blocks": 1, "max_continuous_cached_steps": 1}),
        ("flux", False, {}),
        ("flux", True, {"enable_separate_cfg": True}),
        ("qwen", True, {}),
        ("qwen", False, {"enable_separate_cfg": False}),
    ],
)
def test_with_it_on_the_result_is_cache_dits_and_blocks_are_skipped(
    saved, kind, guided, settings, capfd
):
    pipeline, config = load(saved(kind)), eager_config(**settings)
    plain = pipeline(**request(kind, guided=guided)).images
    attentions = []
    for module in pipeline.transformer.modules():
        if hasattr(module, "processor"):
            module.register_forward_hook(lambda *_: attentions.append(1))
    stage = vk.diffusion.DenoisingStage(pipeline, cache_dit=config)
    images = stage(**request(kind, guided=guided)).images
    assert (capfd.readouterr().out, vk.notices()) == ("", [])
    assert config == eager_config(**settings)

    expected, skipped = directly(saved(kind), config, request(kind, guided=guided))
    assert torch.equal(images, expected)
    assert not torch.equal(images, plain)
    stats = stage.stats
    assert (stats.computed_steps, stats.skipped_steps) == (STEPS - len(skipped), len(skipped))
    assert stats.skipped_blocks == STEPS * BLOCKS * (1 + guided) - len(attentions) > 0


@pytest.mark.parametrize("kind", KINDS)
def test_no_result_depends_on_an_earlier_request(saved, kind):
    requests = [
        (True, {"num_inference_steps": 3}),
        (True, {"seed": 1, "tokens": 7, "side": 8, "guided": kind == "qwen"}),
        (False, {}),
        (eager_config(max_warmup_steps=2), {"num_inference_steps": 7}),
    ]
    results = []
    for order in (requests, requests[::-1]):
        stage = vk.diffusion.DenoisingStage(load(saved(kind)), cache_dit=eager_config())
        results.append(
            [(stage(**request(kind, **r), cache_dit=on).images, stage.stats) for on, r in order]
        )
    for (images, stats), (again, same) in zip(results[0], results[1][::-1], strict=True):
        assert torch.equal(images, again)
        assert stats == same
        assert bool(stats.skipped_steps) == stats.cache_dit


@pytest.mark.parametrize("kind", KINDS)
def test_the_pipeline_is_left_as_it_was_even_by_a_request_that_fails(saved, kind):
    pipeline = load(saved(kind))
    transformer, plain = pipeline.transformer, pipeline(**request(kind)).images

    def state():
        modules = {m: (set(vars(m)), len(m._forward_pre_hooks)) for m in transformer.modules()}
        weights, scheduler = set(transformer.state_dict()), set(vars(pipeline.scheduler))
        return modules, weights, scheduler, type(pipeline).__call__

    def interrupt(*_):
        raise KeyboardInterrupt

    before = state()
    stage = vk.diffusion.DenoisingStage(pipeline, cache_dit=eager_config())
    cached = stage(**request(kind)).images
    with transformer.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        stage(**request(kind, seed=1))
    assert (state(), stage.stats) == (before, None)
    assert torch.equal(pipeline(**request(kind)).images, plain)
    assert torch.equal(stage(**request(kind)).images, cached)


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_mounts_the_cache_and_a_requests_false_wins(saved, dit, route, monkeypatch):
    stage, asking = by_route(route, dit, monkeypatch)
    many = {"num_inference_steps": 40}
    images = stage(**request("dit", **many), **asking).images
    shallow = cache_dit.DBCacheConfig(Fn_compute_blocks=1)
    expected, skipped = directly(saved("dit"), shallow, request("dit", **many))
    assert torch.equal(images, expected)
    assert stage.stats.skipped_steps == len(skipped) > 0
    stage(**request("dit"), cache_dit=False)
    assert not stage.stats.cache_dit
    stage(**request("dit"))
    assert stage.stats.cache_dit == (route != "request")
    assert vk.notices() == []


def test_true_is_cache_dits_default_config_where_the_model_is_deep_enough():
    from verikern.diffusion.step_cache import config_for

    assert config_for(True, blocks=8) == cache_dit.DBCacheConfig()


@pytest.mark.parametrize("route", ROUTES)
def test_graphs_keep_the_cache_off_with_one_warning_a_process(dit, route, monkeypatch, warnings):
    monkeypatch.setitem(sys.modules, "cache_dit", None)  # it is not even needed
    plain = dit(**request("dit")).images
    for _ in range(2):
        stage, asking = by_route(route, dit, monkeypatch, breakable_cuda_graph=True)
        for _ in range(2):
            assert torch.equal(stage(**request("dit"), **asking).images, plain)
            assert not stage.stats.cache_dit
    assert warnings() == vk.notices() == [DISABLED, NO_GPU]


@pytest.mark.parametrize("route", [None, "constructor", "environment"])
def test_no_request_no_warning(dit, route, monkeypatch, warnings):
    stage, _ = by_route(route, dit, monkeypatch, breakable_cuda_graph=True)
    stage(**request("dit"), cache_dit=False if route else None)
    assert warnings() == vk.notices() == [NO_GPU]


@pytest.mark.parametrize("kind", ["flux", "qwen"])
@pytest.mark.parametrize("asked", [None, False, True])
def test_each_request_gets_a_cache_for_each_of_its_passes(saved, kind, asked):
    config = eager_config(enable_separate_cfg=asked)
    stage = vk.diffusion.DenoisingStage(load(saved(kind)), cache_dit=config)
    for guided, scale in ((True, 3), (False, 3), (True, 1)):
        arguments = functools.partial(request, kind, guided=guided, true_cfg_scale=scale)
        right = eager_config(enable_separate_cfg=guided and scale > 1)
        expected, skipped = directly(saved(kind), right, arguments())
        assert torch.equal(stage(**arguments()).images, expected)
        assert stage.stats.skipped_steps == len(skipped) > 0
    assert vk.notices() == []


def test_a_subclass_whose_passes_cannot_be_foreseen_is_refused_until_it_says(saved):
    class AlwaysGuided(diffusers.FluxPipeline):
        def __call__(self):
            return super().__call__(**request("flux", guided=True))

    pipeline, right = load(saved("flux")), eager_config(enable_separate_cfg=True)
    pipeline.__class__ = AlwaysGuided
    stage = vk.diffusion.DenoisingStage(pipeline, cache_dit=eager_config())
    with pytest.raises(vk.UnsupportedError, match=f"{2 * STEPS} passes in {STEPS} steps"):
        stage()
    expected, _ = directly(saved("flux"), right, request("flux", guided=True))
    assert torch.equal(stage(cache_dit=right).images, expected)


def test_a_forked_child_draws_unless_the_fork_tore_a_request(dit):
    stage, gate = vk.diffusion.DenoisingStage(dit, cache_dit=eager_config()), Gate()
    expected = stage(**request("dit")).images
    assert_in_a_child(lambda: torch.equal(stage(**request("dit")).images, expected))

    def refused():
        with pytest.raises(RuntimeError, match="forked during a request"):
            stage(**request("dit"))
        return True

    dit.transformer.register_forward_pre_hook(gate.wait)
    with gate.holding(lambda: stage(**request("dit"))) as running:
        assert_in_a_child(refused)
    assert torch.equal(running.result().images, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_dit": "yes"}, "True, False or a cache_dit.DBCacheConfig"),
        ({"cache_dit": cache_dit.DBCacheConfig()}, "Fn_compute_blocks is 8 .* 3 blocks"),
        ({"cache_dit": eager_config(Fn_compute_blocks=0)}, "Fn_compute_blocks is 0"),
        ({"cache_dit": eager_config(Bn_compute_blocks=3)}, "Bn_compute_blocks is 3"),
        ({"breakable_cuda_graph": "no"}, "must be a bool"),
        ({"text_buckets": (64, 0)}, "positive integers"),
    ],
)
def test_a_bad_setting_is_refused(dit, options, message):
    with pytest.raises(ValueError, match=message):
        vk.diffusion.DenoisingStage(dit, **options)
    if "cache_dit" in options:
        with pytest.raises(ValueError, match=message):
            vk.diffusion.DenoisingStage(dit)(**request("dit"), **options)


def test_a_bad_variable_is_refused(dit, monkeypatch):
    monkeypatch.setenv("VERIKERN_CACHE_DIT", "maybe")
    with pytest.raises(ValueError, match="VERIKERN_CACHE_DIT must be 0 or 1"):
        vk.diffusion.DenoisingStage(dit)(**request("dit"))


def test_a_cache_that_the_caller_mounted_is_refused(dit):
    stage = vk.diffusion.DenoisingStage(dit, breakable_cuda_graph=True)
    cache_dit.enable_cache(dit, cache_config=eager_config())
    try:
        with pytest.raises(ValueError, match="already enabled"):
            stage(**request("dit"))
    finally:
        cache_dit.disable_cache(dit)


def test_other_pipelines_are_refused(dit):
    other = diffusers.DDPMPipeline(dit.transformer, dit.scheduler)
    with pytest.raises(vk.UnsupportedError, match=r"DDPMPipeline is not .* FluxPipeline"):
        vk.diffusion.DenoisingStage(other)
    with pytest.raises(ValueError, match="loaded diffusers pipeline"):
        vk.diffusion.DenoisingStage("some/model")


@pytest.mark.parametrize("package", ["diffusers", "cache-dit"])
def test_a_missing_package_is_named(dit, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    with pytest.raises(vk.UnsupportedError, match=rf"{package} is not .*verikern\[diffusion\]"):
        vk.diffusion.DenoisingStage(dit, cache_dit=True)
