import pytest
import torch

from verikern.ops.catalog import describe, why_backend_unavailable
from verikern.ops.layers.sample import Sampler, sample

TIERS = ("portable", "avx2", "avx512", "neon")


class Backend:
    """Runs the sampler on one backend, with the logits moved to that backend's device."""

    def __init__(self, name):
        on_gpu = name == "triton" and torch.cuda.is_available()
        self.name, self.device = name, torch.device("cuda" if on_gpu else "cpu")
        if why := why_backend_unavailable(name, describe(self.device)):
            pytest.skip(f"{name}: {why}")

    def sampler(self, logits):
        sampler = Sampler(logits.shape[1], logits.dtype, self.device, self.name)
        assert sampler.backend == self.name
        return sampler

    def run(self, logits, rows):
        return self.sampler(logits)(logits.to(self.device), rows)

    def sample(self, logits, params, **history):
        return sample(torch.as_tensor(logits).to(self.device), params, backend=self.name, **history)

    def tokens(self, logits, params, **history):
        return self.sample(logits, params, **history).token_ids.tolist()


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """The reference's many small ops gain nothing from more. Tests of threading force their own."""
    torch.set_num_threads(1)


@pytest.fixture(params=["reference", *TIERS, "triton"])
def backend(request):
    return Backend(request.param)


@pytest.fixture(params=["reference", *TIERS, pytest.param("triton", marks=pytest.mark.slow)])
def costly_backend(request):
    """For tests of many rows, each of which takes Triton's interpreter up to a second."""
    return Backend(request.param)


@pytest.fixture(params=[*TIERS, pytest.param("triton", marks=pytest.mark.slow)])
def fused(request):
    return Backend(request.param)


@pytest.fixture(params=TIERS)
def tier(request):
    return Backend(request.param)


@pytest.fixture
def reference():
    return Backend("reference")
