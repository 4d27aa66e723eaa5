"""A plan in words and as plain data, for `explain` and the start-up log."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch

from ...accelerated.triton.kernels import INTERPRETER
from ...ops.catalog import describe, plugins
from ...reference.formats.kv_layout import KvLayout
from ...reference.formats.latent_layout import LatentLayout
from ...reference.formats.weight_formats import Weighted
from ...reference.ops.activation import SILU
from ...registry import Selection, Spec, thread_count
from ...registry.device import device_label
from ...registry.evidence import evidence_of
from ...registry.kernel import show
from ...registry.selection import rank
from ..blocks.param import Param
from ..blocks.parts import bytes_of
from .placement import allowed_memory
from .plan import Plan, size

_logger = logging.getLogger("verikern")


def log_start(plan: Plan, sampling_defaults: Mapping[str, Any]) -> None:
    kernels = dict.fromkeys(selection.require().name for selection in plan.selections)
    running = f"{_precision(plan)} on {', '.join(kernels)} with {thread_count()} threads"
    if plan.place.ranks > 1:
        running += f" in each of {plan.place.ranks} ranks"
    for line in (f"{plan.model}: {running}", *_cache_lines(plan)):
        _logger.info(line)
    if sampling_defaults:
        values = ", ".join(f"{name}={value}" for name, value in sampling_defaults.items())
        _logger.info(
            f"Sampling defaults from the model: {values}; generation_config='vllm' leaves them out"
        )
    if plan.options.device == "auto" and torch.version.cuda and torch.cuda.device_count():
        _logger.info("There is a GPU, which is used only if the device is named: cuda")


def as_data(plan: Plan) -> dict[str, Any]:
    return {
        "model": plan.model,
        "model_type": plan.description.model_type,
        "dtype": show(plan.dtype),
        "weight_formats": _weight_formats(plan),
        "weights": _matrices(plan),
        "device": describe(plan.device).name,
        "threads": thread_count(),
        "tensor_parallel_size": plan.place.ranks,
        "batch_invariant": plan.invariant,
        "ops": list(map(_selection_data, plan.selections)),
        "broken_plugins": dict(plugins().errors),
        "kv_cache": {
            "formats": [state.name for state in plan.cache.states],
            "page_bytes": [state.page_bytes for state in plan.cache.states],
            "blocks": plan.num_blocks,
            "block_bytes": plan.cache.block_bytes,
            "tokens": plan.kv_tokens,
            "max_model_len": plan.max_model_len,
        },
        "memory": {
            "weights": plan.weight_bytes,
            "kv_cache": plan.kv_bytes,
            "working": plan.working_bytes,
            "needed": plan.needed_bytes,
            "available": plan.available_bytes,
        },
    }


def as_text(plan: Plan, verbose: bool = False) -> str:
    data = as_data(plan)
    heading = [
        f"{plan.model} ({data['model_type']}, {_precision(plan)})",
        f"{data['device']}, {data['threads']} threads",
    ]
    if (place := plan.place).ranks > 1:
        heading.append(f"The share of rank {place.rank}, of {place.ranks} ranks")
    fits = "" if plan.needed_bytes <= plan.available_bytes else ": it does not fit"
    if not fits and (why := over_its_share(plan)):
        fits = f": {why}"
    memory = (
        f"Memory: weights {size(plan.weight_bytes)} + KV cache {size(plan.kv_bytes)} + working "
        f"{size(plan.working_bytes)} = {size(plan.needed_bytes)}, "
        f"of {size(plan.available_bytes)} free{fits}"
    )
    sections = (
        heading,
        _winners(data["ops"]),
        _matrix_lines(data["weights"]) if data["weight_formats"] else [],
        [memory, *_cache_lines(plan)],
        _every_verdict(data["ops"]) if verbose else _passed_over(plan),
        [f"plug-in {name}: unavailable: {why}" for name, why in data["broken_plugins"].items()],
    )
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def over_its_share(plan: Plan) -> str | None:
    """Why gpu_memory_utilization is too small, if it is. A cache size in bytes overrides it."""
    share = plan.options.gpu_memory_utilization
    if share is None or plan.options.kv_cache_memory_bytes:
        return None
    if plan.needed_bytes <= (allowed := allowed_memory(plan.device, plan.available_bytes, share)):
        return None
    return (
        f"gpu_memory_utilization={share:g} allows {size(allowed)}, and it needs "
        f"{size(plan.needed_bytes)}"
    )


def _winners(ops: list[dict[str, Any]]) -> list[str]:
    """A line for each op, or for each of its calls where they have different kernels."""
    lines = []
    for name, group in groupby(ops, key=lambda op: op["op"]):
        calls = list(group)
        alike = len({op["kernel"] for op in calls}) == 1
        for op in calls[:1] if alike else calls:
            invariance = "batch-invariant" if op["batch_invariant"] else "not batch-invariant"
            which = "" if alike else f" for {op['call']}"
            lines.append(f"{name}: {op['kernel']} ({op['evidence']}, {invariance}){which}")
    return lines


def _passed_over(plan: Plan) -> list[str]:
    """Why kernels lost that rank above the winner, and whose hardware is here."""
    device = describe(plan.device)
    present = device.features | (device.blocked.keys() - {INTERPRETER})
    ops: dict[tuple[str, str], dict[str, None]] = {}
    for selection in plan.selections:
        for loser in selection.losers:
            kernel = loser.kernel
            here = kernel.device_type in (None, device.type) and present >= {*kernel.features}
            if here and rank(kernel) < rank(selection.require()):
                why = "; ".join(reason.text for reason in loser.reasons)
                ops.setdefault((kernel.name, why), {})[kernel.op] = None
    lines = [f"  {name}, for {', '.join(ops[name, why])}: {why}" for name, why in ops]
    return ["Passed over:", *lines] if lines else []


def _every_verdict(ops: list[dict[str, Any]]) -> list[str]:
    lines = []
    for verdict, calls in groupby(ops, key=lambda op: dict(op, call=None)):
        lines.append(f"{verdict['op']}: {verdict['kernel']}")
        lines += [f"  for {op['call']}" for op in calls]
        lines += [f"  not {name}: {'; '.join(why)}" for name, why in verdict["losers"].items()]
    return lines


def _weight_formats(plan: Plan) -> list[str]:
    specs = (one.spec for one in plan.selections if isinstance(one.spec, Weighted))
    return sorted({format.name for spec in specs for format in spec.formats if format})


def _matrices(plan: Plan) -> list[dict[str, Any]]:
    """For each format, the modules that have it. Numbers in their names become "*"."""
    by_format: dict[str, list[Param]] = {}
    for one in plan.blocks:
        for param in (p for part in one.parts.values() for p in part.params() if p.key.kind):
            format = plan.weights.formats[param.key]
            by_format.setdefault(format.name if format else show(plan.dtype), []).append(param)

    def module(param: Param) -> str:
        name = plan.weights.found[param.key].origin.name.removesuffix(".weight")
        return re.sub(r"\b\d+\b", "*", name)

    return [
        {
            "format": name,
            "bytes": bytes_of(params, plan.weights.formats, plan.dtype),
            "modules": list(dict.fromkeys(map(module, params))),
        }
        for name, params in by_format.items()
    ]


def _matrix_lines(matrices: list[dict[str, Any]]) -> list[str]:
    lines = ["Weights:"]
    for one in sorted(matrices, key=lambda one: -one["bytes"]):
        modules = ", ".join(re.sub(r".*\blayers\.\*\.", "", name) for name in one["modules"])
        lines.append(f"  {one['format']}, {size(one['bytes'])}: {modules}")
    return lines


def _precision(plan: Plan) -> str:
    formats = " and ".join(_weight_formats(plan))
    return f"{show(plan.dtype)}{f' with {formats} weights' * bool(formats)}"


def _cache_lines(plan: Plan) -> list[str]:
    options, lines = plan.options, []
    if options.kv_cache_dtype != "auto" and plan.skipped_layers:
        by_default = " by default; kv_cache_dtype_skip_layers chooses them"
        lines.append(
            f"KV cache format {options.kv_cache_dtype} skips layers "
            f"{', '.join(map(str, plan.skipped_layers))}, which keep {show(plan.dtype)}"
            f"{by_default if options.kv_cache_dtype_skip_layers is None else ''}"
        )
    positions = plan.description.max_positions
    if options.max_model_len is None and plan.max_model_len < positions:
        lines.append(
            f"max_model_len is cut from {positions:,} to {plan.max_model_len:,} to "
            "fit the KV cache; kv_cache_memory_bytes raises it"
        )
    lines.append(
        f"{device_label(plan.device.type)} KV cache size: {plan.kv_tokens:,} tokens, Maximum "
        f"concurrency for {plan.max_model_len:,} tokens per request: {plan.concurrency:.2f}x"
    )
    return lines


def _selection_data(selection: Selection) -> dict[str, Any]:
    kernel = selection.require()
    return {
        "op": kernel.op,
        "call": _call(selection.spec),
        "backend": kernel.backend,
        "kernel": kernel.name,
        "evidence": evidence_of(kernel),
        "batch_invariant": kernel.invariant,
        "losers": {loser.kernel.name: list(map(str, loser.reasons)) for loser in selection.losers},
    }


def _call(spec: Spec | KvLayout | LatentLayout) -> str:
    parts = []
    for field in dataclasses.fields(spec):  # type: ignore[arg-type]
        value = getattr(spec, field.name)
        if isinstance(value, KvLayout | LatentLayout):
            parts.append(_call(value))
        elif field.name == "mix" and value:
            parts.append(f"mix={'+'.join(one.name if one else 'plain' for one in value)}")
        elif value not in (None, SILU, ()):
            parts.append(f"{field.name}={show(getattr(value, 'name', value))}")
    return " ".join(parts)
