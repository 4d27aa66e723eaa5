"""`PagedKVCache` and `paged_attention` as users call them."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import verikern as vk

BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_DIM = 4, 16, 2, 32
SLOTS = BLOCKS * BLOCK_SIZE


def tokens(count, heads=KV_HEADS, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, heads, HEAD_DIM, generator=generator).bfloat16()


@pytest.fixture(params=["auto", "reference"])
def cache(request):
    return vk.PagedKVCache(BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_DIM, backend=request.param)


def test_what_is_written_is_read_back(cache):
    key, value = tokens(3, 2 * KV_HEADS)[:, ::2], tokens(3, 2 * KV_HEADS, seed=1)[:, KV_HEADS:]
    cache.write(key, value, [SLOTS - 1, -1, 5])
    for read, written in zip(cache.read(range(SLOTS)), (key, value), strict=True):
        expected = torch.zeros_like(read)
        expected[[SLOTS - 1, 5]] = written[[0, 2]]
        assert torch.equal(read, expected)
    assert cache.nbytes == 2 * SLOTS * KV_HEADS * HEAD_DIM * 2


@pytest.mark.parametrize("queries", [None, 20])
def test_attention_agrees_with_torchs_own(cache, queries):
    query, key, value = tokens(20, 6), tokens(20, seed=1), tokens(20, seed=2)
    cache.write(key, value, [*range(48, 64), *range(16, 20)])
    heads_first = (tensor.double().transpose(0, 1) for tensor in (query, key, value))
    exact = scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    last = slice(-(queries or 1), None)
    out = vk.paged_attention(query[last], cache, [[3, 1, -7]], [20], queries and [queries])
    torch.testing.assert_close(out.double(), exact.transpose(0, 1)[last], rtol=2**-8, atol=1e-5)


def test_one_token_in_a_pool_of_nan_attends_to_itself(cache):
    nan = tokens(SLOTS).fill_(torch.nan)
    cache.write(nan, nan, range(SLOTS))
    cache.write(tokens(1), tokens(1, seed=1), [BLOCK_SIZE])
    assert torch.equal(vk.paged_attention(tokens(1), cache, [[1]], [1]), tokens(1, seed=1))


def test_a_block_behind_the_window_may_have_been_freed(cache):
    cache.write(tokens(1), tokens(1, seed=1), [0])
    arguments = tokens(1), cache, [[-1, 0]], [BLOCK_SIZE + 1]
    assert torch.equal(vk.paged_attention(*arguments, window=1), tokens(1, seed=1))
    with pytest.raises(ValueError, match="block_tables in use"):
        vk.paged_attention(*arguments, window=2)


def test_no_sequences_give_an_empty_result(cache):
    cache.write(tokens(0), tokens(0), [])
    tables = torch.zeros(0, 2, dtype=torch.int32)
    assert vk.paged_attention(tokens(0), cache, tables, []).shape == (0, KV_HEADS, HEAD_DIM)


def test_offsets_pass_32_bits():
    blocks = 2**31 // (2 * BLOCK_SIZE * KV_HEADS * HEAD_DIM) + 2
    cache = vk.PagedKVCache(blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM)  # reserved, never touched
    slot, value = (blocks - 1) * BLOCK_SIZE, tokens(1, seed=1)
    cache.write(tokens(1), value, [slot])
    assert torch.equal(cache.read([slot])[1], value)
    assert torch.equal(vk.paged_attention(tokens(1), cache, [[blocks - 1]], [1]), value)


def test_the_cache_ignores_torchs_default_device():
    key, value = tokens(1), tokens(1, seed=1)
    with torch.device("meta"):
        cache = vk.PagedKVCache(BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_DIM)
        cache.write(key, value, [0])
        assert torch.equal(vk.paged_attention(key, cache, [[0]], [1]), value)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_blocks": 0}, ValueError, "num_blocks must be a positive integer"),
        ({"block_size": 16.0}, ValueError, "block_size must be a positive integer"),
        ({"num_kv_heads": True}, ValueError, "num_kv_heads must be a positive integer"),
        ({"head_dim": -1}, ValueError, "head_dim must be a positive integer"),
        ({"dtype": torch.int8}, ValueError, "dtype must be one of"),
        ({"device": "gpu"}, ValueError, "device 'gpu'"),
        ({"device": "cuda:99"}, vk.UnsupportedError, "device 'cuda:99'"),
        ({"num_blocks": 2**60}, MemoryError, "could not reserve"),
    ],
)
def test_a_bad_cache_is_refused(arguments, error, message):
    good = {"num_blocks": 1, "block_size": 16, "num_kv_heads": 1, "head_dim": 8}
    with pytest.raises(error, match=message):
        vk.PagedKVCache(**good | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slots": [0, SLOTS]}, f"slots must be from -1 to {SLOTS - 1}"),
        ({"slots": [0, -2]}, "but has -2"),
        ({"slots": [0, 2**70]}, "slots must be an array of integers"),
        ({"slots": [3, 3]}, "slots must not repeat"),
        ({"slots": [0]}, r"slots must have shape \[2\]"),
        ({"slots": [True, False]}, "slots must be integers"),
        ({"key": tokens(2, 3)}, "key must have shape"),
        ({"value": tokens(3)}, "value must have shape"),
        ({"value": tokens(2).half()}, "value must be torch.bfloat16"),
    ],
)
def test_a_bad_write_is_refused_and_writes_nothing(cache, arguments, message):
    with pytest.raises(ValueError, match=message):
        cache.write(**{"key": tokens(2), "value": tokens(2), "slots": [0, 1]} | arguments)
    assert not any(part.any() for part in cache.read(range(SLOTS)))


@pytest.mark.parametrize("slot", [-1, SLOTS])
def test_a_read_outside_the_cache_is_refused(cache, slot):
    with pytest.raises(ValueError, match=f"but has {slot}"):
        cache.read([slot])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cache": None}, "cache must be a PagedKVCache"),
        ({"query": tokens(1, 3)}, "3 heads, not a multiple of 2"),
        ({"query": tokens(1, 0)}, "0 heads"),
        ({"query": tokens(1).float()}, "query must be torch.bfloat16"),
        ({"query": tokens(2)}, "query has 2 tokens, but query_lens add up to 1"),
        ({"block_tables": [[0, BLOCKS]]}, f"in use must be from 0 to {BLOCKS - 1}"),
        ({"block_tables": [[0, 2**32]]}, "block_tables must be from"),
        ({"block_tables": [[0, 1], [2]]}, "block_tables must be an array of integers"),
        ({"block_tables": [0, 1]}, "block_tables must have shape"),
        ({"seq_lens": [33]}, "seq_lens must be from 0 to 32"),
        ({"seq_lens": [0]}, "must not exceed seq_lens"),
        ({"seq_lens": [1, 1]}, "seq_lens must have shape"),
        ({"query_lens": [-1]}, "query_lens must be from 0"),
        ({"scale": float("nan")}, "scale must be a finite number"),
        ({"scale": 1e39}, "scale must be a finite number in fp32"),
        ({"scale": -(10**400)}, "scale must be a finite number in fp32"),
        ({"scale": "1"}, "scale must be a finite number"),
        ({"window": 0}, "window must be a positive integer"),
        ({"sinks": torch.zeros(3)}, r"sinks must have shape \[2\]"),
    ],
)
def test_bad_attention_arguments_are_refused(cache, arguments, message):
    good = {"query": tokens(1), "cache": cache, "block_tables": [[0, 1]], "seq_lens": [20]}
    with pytest.raises(ValueError, match=message):
        vk.paged_attention(**good | arguments)


def test_an_empty_batch_may_be_given_as_lists(cache):
    assert vk.paged_attention(tokens(0), cache, [], []).shape == tokens(0).shape
