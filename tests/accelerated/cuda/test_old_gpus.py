"""A GPU that is too old for the kernels, as torch would describe it."""

import pytest
import torch

from verikern.accelerated import KERNELS
from verikern.accelerated.cuda.device import describe_gpu
from verikern.registry import why_unavailable


def reasons(monkeypatch, capability):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    gpu = describe_gpu(torch.device("cuda"))
    return {k.id: "; ".join(why_unavailable(k, gpu)) for k in KERNELS if k.device_type == "cuda"}


@pytest.mark.parametrize("capability", [(6, 1), (7, 5)])
def test_no_kernel_is_offered_below_sm_80(monkeypatch, capability):
    why = "it needs compute capability 8.0, and this GPU has {}.{}".format(*capability)
    found = reasons(monkeypatch, capability)
    assert any("triton" in kernel for kernel in found)
    assert [kernel for kernel, reason in found.items() if why not in reason] == []


@pytest.mark.parametrize("capability", [(8, 0), (12, 0)])
def test_triton_is_offered_from_sm_80_on(monkeypatch, capability):
    found = reasons(monkeypatch, capability)
    assert {reason for kernel, reason in found.items() if "triton" in kernel} == {""}
