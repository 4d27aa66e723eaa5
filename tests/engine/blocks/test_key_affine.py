import numpy as np
import torch

from verikern.engine.blocks import key_affine
from verikern.engine.blocks.rotary import RotaryTable
from verikern.engine.models.common.rope import read_rotary
from verikern.reference.formats.kv_codecs import Rotated
from verikern.reference.ops.attention import attention
from verikern.reference.ops.rope import rope

HEADS, KV_HEADS, DIM, TOKENS = 4, 2, 64, 200
ROTARY = read_rotary({"rope_type": "default", "rope_theta": 1e6}, DIM, 32768, partial=False)
SCALE = DIM**-0.5


def fit(query, key, sinks=False):
    return key_affine.fit(query, key, ROTARY, SCALE, sinks)


def projections(seed, affine=None, start=0):
    """Rotated queries and keys, and values. The keys share a large offset in their slow pairs."""
    rng = torch.Generator().manual_seed(seed)
    x = torch.randn(TOKENS, HEADS + 2 * KV_HEADS, DIM, generator=rng, dtype=torch.float64)
    x[:, HEADS : HEADS + KV_HEADS, 27:32] += 20
    table = RotaryTable(ROTARY, start + TOKENS, torch.device("cpu"))
    table.fill_to(start + TOKENS)
    turned = rope(x[:, :-KV_HEADS], torch.arange(TOKENS) + start, table.data, affine)
    return turned[:, :HEADS], turned[:, HEADS:], x[:, -KV_HEADS:]


def attend(query, key, value, codec=None):
    key = codec.decode(*codec.encode(key), DIM) if codec else key
    return attention(query, key, value, SCALE)


def test_the_affine_leaves_attention_unchanged():
    affine = fit(*projections(0)[:2])
    assert affine[0].abs().max() > 10
    torch.testing.assert_close(
        attend(*projections(1, affine)), attend(*projections(1)), atol=1e-5, rtol=0
    )


def test_with_sinks_keys_are_scaled_and_not_shifted():
    def with_sinks(affine=None):
        sinks = torch.tensor([-3.0, 0.0, 2.0, 9.0])
        return attention(*projections(1, affine), SCALE, sinks=sinks)

    scaled, shifted = (fit(*projections(0)[:2], sinks) for sinks in (True, False))
    assert scaled[1].max() > 2
    torch.testing.assert_close(with_sinks(scaled), with_sinks(), atol=1e-5, rtol=0)
    assert (with_sinks(shifted) - with_sinks()).abs().max() > 0.1


def test_a_shared_offset_no_longer_costs_precision_near_or_far():
    affine = fit(*projections(0)[:2])
    for start in (0, 6000):
        exact = attend(*projections(1, start=start))
        plain, calibrated = (
            (attend(*projections(1, a, start), Rotated(4)) - exact).square().mean()
            for a in (None, affine)
        )
        assert calibrated < plain / 10


def test_a_degenerate_sample_gives_a_harmless_affine():
    query, key, _ = projections(0)
    silent = fit(query * 0, key * 0)
    assert np.allclose(silent[0], 0) and np.allclose(silent[1], 1)
    assert fit(query, key * torch.nan) is None
