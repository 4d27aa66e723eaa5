"""Copying, exporting and importing a cache's blocks."""

import pytest
import torch

import verikern as vk
from verikern.reference.formats.kv_formats import KV_FORMATS

VECTORS = torch.randn(2, 12, 2, 80, generator=torch.Generator().manual_seed(0)).bfloat16()


def filled(name="auto", backend="auto"):
    cache = vk.PagedKVCache(3, 4, 2, 80, name, backend=backend)
    cache.write(*VECTORS, range(12))
    return cache


def blocks_of(cache):
    return torch.stack(cache.read(range(12)), 1).unflatten(0, (3, 4))


@pytest.mark.parametrize("name", KV_FORMATS)
def test_blocks_move_within_and_between_caches_with_no_warning(name):
    cache, other = filled(name, "portable"), vk.PagedKVCache(3, 4, 2, 80, name)
    before = blocks_of(cache)
    other.import_blocks([0, 2, 1], cache.export_blocks([2, 1, 0]))
    assert torch.equal(blocks_of(other), before[[2, 0, 1]])
    cache.copy_blocks([2], [0])
    assert torch.equal(blocks_of(cache), before[[2, 1, 2]])
    assert vk.notices() == []


def test_an_exported_slot_is_the_key_and_then_the_value():
    slots = filled().export_blocks(range(3)).view(torch.bfloat16).flatten(0, 1)
    assert torch.equal(slots, torch.cat(list(VECTORS), -1))


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("copy_blocks", ([0], [3]), "targets must be from 0 to 2"),
        ("copy_blocks", ([0, 1], [2]), "targets must have shape"),
        ("copy_blocks", ([0, 1], [2, 2]), "must not repeat"),
        ("copy_blocks", ([0, 1], [1, 2]), "both a source and a target"),
        ("export_blocks", ([-1],), "blocks must be from 0 to 2"),
        ("import_blocks", ([0], b""), "data must be a dense tensor"),
        ("import_blocks", ([0], torch.zeros(1, 4, 2, 160).byte()), r"\[1, 4, 2, 320\]"),
    ],
)
def test_a_bad_move_is_refused_and_changes_nothing(method, arguments, message):
    cache = filled()
    with pytest.raises(ValueError, match=message):
        getattr(cache, method)(*arguments)
    assert torch.equal(blocks_of(cache), blocks_of(filled()))
