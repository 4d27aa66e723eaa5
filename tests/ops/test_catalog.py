"""Selection on this host: named backends, the default, warnings and self-checks."""

import logging
from dataclasses import replace

import pytest
import torch

import verikern as vk
from verikern.ops import catalog, definitions
from verikern.ops.definitions import REFERENCE
from verikern.reference.ops.linear import LinearSpec
from verikern.registry import BACKENDS, Device

WEIGHT = torch.eye(8, dtype=torch.bfloat16)


def pretend(monkeypatch, device):
    monkeypatch.setattr(catalog, "describe", lambda _=None: device)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_named_backend_runs_or_raises(backend):
    has_op = any(k.op == "linear" and k.backend == backend for k in catalog.KERNELS)
    if not has_op or catalog.why_backend_unavailable(backend, catalog.describe()):
        with pytest.raises(vk.UnsupportedError, match=backend):
            vk.Linear(WEIGHT, backend=backend)
    else:
        layer = vk.Linear(WEIGHT, backend=backend)
        assert layer.backend == backend
        assert torch.equal(layer(WEIGHT), WEIGHT)
    assert vk.notices() == []


def test_a_named_backend_does_not_fall_to_the_reference():
    with pytest.raises(vk.UnsupportedError, match="dtype is float32; use bfloat16 or float16"):
        vk.Linear(WEIGHT.float(), backend="portable")


@pytest.mark.parametrize("backend", ["portable", "reference"])
def test_the_environment_sets_the_default(monkeypatch, backend):
    monkeypatch.setenv("VERIKERN_BACKEND", backend)
    assert vk.Linear(WEIGHT).backend == backend
    assert vk.notices() == []


def test_an_argument_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("VERIKERN_BACKEND", "reference")
    assert vk.Linear(WEIGHT, backend="portable").backend == "portable"


def test_a_bad_default_is_blamed_on_the_environment(monkeypatch):
    monkeypatch.setenv("VERIKERN_BACKEND", "fastest")
    with pytest.raises(ValueError, match="VERIKERN_BACKEND: unknown backend 'fastest'"):
        vk.Linear(WEIGHT)


def test_a_default_that_this_cpu_lacks_is_refused(monkeypatch):
    pretend(monkeypatch, Device("cpu"))
    monkeypatch.setenv("VERIKERN_BACKEND", "avx2")
    with pytest.raises(vk.UnsupportedError, match=r"'avx2' is not available.*this CPU lacks it"):
        vk.Linear(WEIGHT)


def test_falling_to_the_reference_warns_once_for_all_ops(caplog):
    with caplog.at_level(logging.WARNING, logger="verikern"):
        layers = [
            vk.Linear(torch.ones(2, 3)),
            vk.Linear(torch.ones(4, 5)),
            vk.Experts(torch.ones(1, 4, 3), torch.ones(1, 3, 2)),
            vk.PagedKVCache(1, 16, 1, 8, dtype=torch.float32),
        ]
    assert {layer.backend for layer in layers} == {"reference"}
    (notice,) = vk.notices()
    assert "reference" in notice and "dtype is float32" in notice
    assert caplog.messages == [notice]


class OffByOne(definitions.LinearKernel):
    def load(self, weight, first=0):
        super().load(weight.roll(1, 1), first)


class GivesNan(definitions.LinearKernel):
    def bind(self, x, out, scale=1.0):
        return lambda: out.fill_(torch.nan)


class Raises(definitions.LinearKernel):
    def bind(self, x, out, scale=1.0):
        raise OSError("no such instruction")


def add_untried_kernel(monkeypatch, factory):
    kernel = replace(
        REFERENCE["linear"], backend="cuda", name="untried", factory=factory, evidence="hardware"
    )
    others = [k for k in catalog.KERNELS if k.backend != "cuda"]
    monkeypatch.setattr(catalog, "KERNELS", (kernel, *others))


@pytest.mark.parametrize(
    ("factory", "why"),
    [(OffByOne, "relative error"), (GivesNan, "error nan"), (Raises, "no such instruction")],
)
def test_a_kernel_that_fails_its_self_check_is_demoted(monkeypatch, factory, why):
    spec = LinearSpec(8, 8, torch.bfloat16)
    usual = catalog.select(spec).winner
    add_untried_kernel(monkeypatch, factory)
    selection = catalog.select(spec)
    assert selection.winner == usual
    assert why in str(selection.losers[0])
    assert torch.equal(vk.Linear(WEIGHT)(WEIGHT), WEIGHT)
    (notice,) = vk.notices()
    assert "untried" in notice and why in notice
    with pytest.raises(vk.UnsupportedError, match=why):
        vk.Linear(WEIGHT, backend="cuda")


def test_a_kernel_that_passes_its_self_check_is_used_and_checked_once(monkeypatch):
    built = []

    def factory(spec, device):
        built.append(spec)
        return definitions.LinearKernel(spec, device)

    add_untried_kernel(monkeypatch, factory)
    assert [vk.Linear(WEIGHT).backend for _ in range(2)] == ["cuda", "cuda"]
    assert len(built) == 3
    assert vk.notices() == []


def add_backend_with_only(monkeypatch, op, **changes):
    kernel = replace(REFERENCE[op], backend="cuda", name="partial", **changes)
    others = [k for k in catalog.KERNELS if k.backend != "cuda"]
    monkeypatch.setattr(catalog, "KERNELS", (kernel, *others))


def test_a_cache_takes_the_best_kernel_for_the_op_that_its_backend_lacks(monkeypatch):
    usual, built = vk.PagedKVCache(1, 16, 1, 8).backend, []

    def factory(spec, device):
        built.append(spec)
        return definitions.KvWriteKernel(spec, device)

    add_backend_with_only(monkeypatch, "kv_write", factory=factory)
    assert vk.PagedKVCache(1, 16, 1, 8, backend="cuda").backend == usual
    assert (built[-1].op, built[-1].head_dim) == ("kv_write", 8)


@pytest.mark.parametrize(
    ("op", "changes", "why"),
    [
        ("kv_write", {"device_type": "cuda"}, "it runs on cuda"),
        ("attention", {"device_type": "cuda"}, "it runs on cuda"),
        ("linear", {}, "no kernel for this op"),
    ],
)
def test_a_cache_refuses_a_backend_that_would_run_nothing(monkeypatch, op, changes, why):
    add_backend_with_only(monkeypatch, op, **changes)
    with pytest.raises(vk.UnsupportedError, match=why):
        vk.PagedKVCache(1, 16, 1, 8, backend="cuda")
