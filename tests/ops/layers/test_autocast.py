import pytest
import torch

import verikern as vk


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_callers_autocast_does_not_narrow_the_reference(dtype):
    rng = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=rng).to(dtype)

    x, query = random(3, 16), random(1, 2, 16)
    linear = vk.Linear(random(8, 16), backend="reference")
    experts = vk.Experts(random(2, 8, 16), random(2, 16, 4), backend="reference")
    cache = vk.PagedKVCache(1, 4, 1, 16, dtype=dtype, backend="reference")
    cache.write(random(4, 1, 16), random(4, 1, 16), [0, 1, 2, 3])

    def results():
        routed = experts(x, torch.tensor([[0], [1], [0]]), torch.ones(3, 1))
        return linear(x), routed, vk.paged_attention(query, cache, [[0]], [4])

    expected = results()
    with torch.autocast("cpu", torch.bfloat16):
        assert all(map(torch.equal, results(), expected))
