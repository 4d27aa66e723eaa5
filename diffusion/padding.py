"""Pads a transformer call's text to a bucket, and masks the padding out of attention.

Each padder takes the call's keyword arguments, and returns them with `extra` more text tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

TEXT_BUCKETS = (64, 128, 256, 512, 1024)

Call = dict[str, Any]
Padder = Callable[[Call, int], Call]

_TEXT = "encoder_hidden_states"  # [batch, tokens, width]


def to_bucket(call: Call, padder: Padder, buckets: Sequence[int]) -> Call:
    """Text that fills a bucket, or is longer than all of them, is left as it is."""
    tokens = call[_TEXT].shape[1]
    bucket = min((size for size in buckets if size >= tokens), default=tokens)
    return call if bucket == tokens else padder(call, bucket - tokens)


def pad_qwen_image(call: Call, extra: int) -> Call:
    text, mask = call[_TEXT], call.get("encoder_hidden_states_mask")
    mask = text.new_ones(text.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
    return call | {
        _TEXT: pad(text, (0, 0, 0, extra)),
        "encoder_hidden_states_mask": pad(mask, (0, extra)),
    }


def pad_flux(call: Call, extra: int) -> Call:
    """Flux has no text mask, so this masks the keys of its joint attention: text, then image."""
    options = call.get("joint_attention_kwargs") or {}
    if options.get("attention_mask") is not None:
        return call  # the caller's own mask may have any shape
    text = call[_TEXT]
    batch, tokens, _ = text.shape
    keys = tokens + extra + call["hidden_states"].shape[1]
    mask = text.new_ones((batch, 1, 1, keys), dtype=torch.bool)
    mask[..., tokens : tokens + extra] = False
    return call | {
        _TEXT: pad(text, (0, 0, 0, extra)),
        "txt_ids": pad(call["txt_ids"], (0, 0, 0, extra)),
        "joint_attention_kwargs": options | {"attention_mask": mask},
    }
