"""The tensors that a kernel is about to be given the addresses of: their checks, and upload."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..reference.formats.kv_layout import KvLayout
from ..reference.formats.latent_layout import LatentLayout, Layout
from ..reference.formats.weight_formats import Weight, WeightFormat
from ..reference.ops.add import AddSpec
from ..reference.ops.delta_rule import DeltaRuleSpec
from ..reference.ops.head_linear import HeadLinearSpec
from ..reference.ops.linear import LinearSpec
from ..reference.ops.selective_scan import SelectiveScanSpec
from ..reference.ops.short_conv import ShortConvSpec

_CPU = torch.device("cpu")


def has_dense_rows(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor[:1].is_contiguous()  # the first is much cheaper


def rows(
    name: str, tensor: Tensor, dtype: torch.dtype, *shape: int, device: torch.device = _CPU
) -> Tensor:
    """Returns `tensor` if it has this dtype, shape and device, and `tensor[i]` is contiguous."""
    if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, device):
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on {'the CPU' if device == _CPU else device}, "
            f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    if not has_dense_rows(tensor):
        raise ValueError(f"each row of {name} must be contiguous")
    return tensor


def dense(
    name: str, tensor: Tensor, dtype: torch.dtype, *shape: int, device: torch.device = _CPU
) -> Tensor:
    """Returns `tensor` if it has this dtype, shape and device, and is contiguous."""
    if not rows(name, tensor, dtype, *shape, device=device).is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    return tensor


def upload(target: Tensor, source: Tensor) -> Tensor:
    """Copies from the host without waiting for the device. `source` may be changed at once."""
    if target.is_cuda:
        source = torch.empty(source.shape, dtype=source.dtype, device=_CPU, pin_memory=True).copy_(
            source
        )
    return target.copy_(source, non_blocking=True)


def check_weight(
    weight: Weight, format: WeightFormat | None, dtype: torch.dtype, width: int, room: int
) -> None:
    """That `weight` is in the format or else the dtype, and has at most `room` rows of `width`."""
    given = weight.dtype if isinstance(weight, Tensor) else weight.format
    if given != (format or dtype):
        raise ValueError(f"weight must be {format or dtype}, not {given}")
    if weight.shape[1:] != (width,) or len(weight) > room:
        raise ValueError(f"weight must be at most {room} rows of {width}, not {list(weight.shape)}")


def check_linear(spec: LinearSpec, x: Tensor, out: Tensor, device: torch.device) -> None:
    """What a linear kernel asks of its arguments."""
    out_dtype = torch.float32 if out.dtype == torch.float32 else spec.dtype
    rows("x", x, spec.dtype, len(x), spec.in_features, device=device)
    rows("out", out, out_dtype, len(x), spec.out_features, device=device)


def check_head_linear(spec: HeadLinearSpec, x: Tensor, out: Tensor, device: torch.device) -> None:
    for name, tensor, width in (("x", x, spec.in_features), ("out", out, spec.out_features)):
        rows(name, tensor, spec.dtype, len(x), spec.heads, width, device=device)


def check_add(
    spec: AddSpec, x: Tensor, total: Tensor, out: Tensor | None, device: torch.device
) -> None:
    wide = torch.float32 if total.dtype == torch.float32 else spec.dtype
    for name, tensor, dtype in (
        ("x", x, spec.dtype),
        ("total", total, wide),
        ("out", out, spec.dtype),
    ):
        if tensor is not None:
            rows(name, tensor, dtype, len(x), spec.width, device=device)


def check_reweight(
    experts: int, ids: Tensor, weights: Tensor, gains: Tensor, device: torch.device
) -> None:
    dense("ids", ids, torch.int32, *weights.shape, device=device)
    dense("weights", weights, torch.float32, *weights.shape, device=device)
    dense("gains", gains, torch.float32, experts, device=device)


def check_latents(
    layout: LatentLayout, latent: Tensor, slots: Tensor, device: torch.device
) -> None:
    rows("latent", latent, layout.dtype, len(latent), layout.head_dim, device=device)
    dense("slots", slots, torch.int64, len(latent), device=device)


def check_vectors(
    layout: KvLayout, key: Tensor, value: Tensor, slots: Tensor, device: torch.device
) -> None:
    """What a kernel asks of the keys and values that it writes to slots, or reads from them."""
    for name, tensor in (("key", key), ("value", value)):
        rows(name, tensor, layout.dtype, len(key), layout.kv_heads, layout.head_dim, device=device)
    dense("slots", slots, torch.int64, len(key), device=device)


def check_gpu_pages(layout: Layout, pages: Tensor, device: torch.device) -> None:
    rows("pages", pages, torch.uint8, len(pages), layout.page_bytes, device=device)
    if not layout.format.quantized and (pages.data_ptr() | pages.stride(0)) % 2:
        raise ValueError("pages must be aligned to the elements that they hold")


def check_attention(
    layout: Layout,
    query: Tensor,
    rope_query: Tensor | None,
    block_tables: Tensor,
    seq_lens: Tensor,
    query_lens: Tensor,
    out: Tensor,
    window: int | None,
    sinks: Tensor | None,
    device: torch.device = _CPU,
) -> None:
    """What every attention kernel asks of its arguments, other than the pages."""
    tokens, heads = query.shape[:2]
    seqs, table_width = block_tables.shape
    if not heads or heads % layout.kv_heads:
        raise ValueError(f"{heads} heads are not a multiple of {layout.kv_heads} KV heads")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    rows("query", query, layout.dtype, tokens, heads, layout.value_dim, device=device)
    rows("out", out, layout.dtype, tokens, heads, layout.value_dim, device=device)
    if isinstance(layout, LatentLayout):
        assert rope_query is not None
        rows("rope_query", rope_query, layout.dtype, tokens, heads, layout.rope_dim, device=device)
    dense("block_tables", block_tables, torch.int32, seqs, table_width, device=device)
    dense("seq_lens", seq_lens, torch.int32, seqs, device=device)
    dense("query_lens", query_lens, torch.int32, seqs, device=device)
    if sinks is not None:
        dense("sinks", sinks, torch.float32, heads, device=device)


def check_short_conv(
    spec: ShortConvSpec,
    by_token: Mapping[str, Tensor | None],
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    loads: Tensor,
    saves: Tensor,
    query_lens: Tensor,
    device: torch.device = _CPU,
) -> None:
    """What every short convolution asks of its arguments. `by_token` has x, the gates and out."""
    x, channels = by_token["x"], spec.channels
    assert x is not None
    for name, tensor in by_token.items():
        if tensor is not None:
            rows(name, tensor, spec.dtype, len(x), channels, device=device)
    dense("weight", weight, torch.float32, spec.taps, channels, device=device)
    if bias is not None:
        dense("bias", bias, torch.float32, channels, device=device)
    rows("states", states, torch.float32, len(states), spec.history, channels, device=device)
    _check_slots(len(x), loads, saves, query_lens, device)


def check_delta_rule(
    spec: DeltaRuleSpec,
    by_token: Mapping[str, Tensor],
    a_log: Tensor,
    dt_bias: Tensor,
    weight: Tensor,
    states: Tensor,
    loads: Tensor,
    saves: Tensor,
    query_lens: Tensor,
    device: torch.device = _CPU,
) -> None:
    """What every kernel of the delta rule asks of its arguments."""
    tokens, heads = len(by_token["query"]), spec.value_heads
    keys, values = (spec.key_heads, spec.key_dim), (heads, spec.value_dim)
    shapes = {"query": keys, "key": keys, "a": (heads,), "b": (heads,)}
    for name, tensor in by_token.items():
        rows(name, tensor, spec.dtype, tokens, *shapes.get(name, values), device=device)
    dense("a_log", a_log, torch.float32, heads, device=device)
    dense("dt_bias", dt_bias, torch.float32, heads, device=device)
    dense("weight", weight, torch.float32, spec.value_dim, device=device)
    matrices = heads, spec.key_dim, spec.value_dim
    rows("states", states, torch.float32, len(states), *matrices, device=device)
    _check_slots(tokens, loads, saves, query_lens, device)


def check_selective_scan(
    spec: SelectiveScanSpec,
    by_token: Mapping[str, Tensor],
    by_head: Mapping[str, Tensor],
    weight: Tensor,
    states: Tensor,
    loads: Tensor,
    saves: Tensor,
    query_lens: Tensor,
    device: torch.device = _CPU,
) -> None:
    """What every kernel of the selective scan asks of its arguments."""
    tokens, heads = len(by_token["x"]), spec.heads
    features, shared = (heads, spec.head_dim), (spec.groups, spec.state_dim)
    shapes = {"b": shared, "c": shared, "dt": (heads,)}
    for name, tensor in by_token.items():
        rows(name, tensor, spec.dtype, tokens, *shapes.get(name, features), device=device)
    for name, tensor in by_head.items():
        dense(name, tensor, torch.float32, heads, device=device)
    dense("weight", weight, torch.float32, *features, device=device)
    matrices = heads, spec.state_dim, spec.head_dim
    rows("states", states, torch.float32, len(states), *matrices, device=device)
    _check_slots(tokens, loads, saves, query_lens, device)


def _check_slots(
    tokens: int, loads: Tensor, saves: Tensor, query_lens: Tensor, device: torch.device
) -> None:
    rows("loads", loads, torch.int32, len(loads), device=device)
    dense("saves", saves, torch.int64, tokens, device=device)
    dense("query_lens", query_lens, torch.int32, len(loads), device=device)
