"""A config's quantization_config: which modules it says are packed, and how."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..ops.checks import positive_int
from ..reference.weight_codes import FP8, INT4, INT8, MXFP4
from ..registry import UnsupportedError
from .packings import Awq, GptqV1, GptqV2, Mxfp4, PackedInt4, Packing

Settings = dict[str, Any]
#: From a module's name and its kind: "Linear", "Embedding", "Head", or "Experts" if stacked.
Rule = Callable[[str, str], Packing | None]

_BYTE_FORMATS = "int-quantized", "float-quantized", "naive-quantized"


@dataclass(frozen=True)
class Quantization:
    method: str
    #: All that its files may hold.
    packings: Sequence[Packing]
    rule: Rule

    @property
    def names(self) -> list[str]:
        """What `quantization=` may call it."""
        return list(dict.fromkeys([self.method, *(p.code.name for p in self.packings)]))


def read_quantization(settings: Any) -> Quantization | None:
    """None if the weights are plain, as they are where only the KV cache has scales."""
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    where = f"config.json: quantization_config ({str(method)[:40]})"
    if not isinstance(settings, dict) or str(method) not in METHODS:
        raise UnsupportedError(f"{where} is not implemented; these are: {', '.join(METHODS)}")
    try:
        packings, rule = METHODS[str(method)](settings)
    except UnsupportedError as error:
        raise UnsupportedError(f"{where}: {error}") from None
    except KeyError as error:
        raise ValueError(f"{where}: {error} is missing") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None
    return Quantization(str(method), packings, rule) if packings else None


def _fp8(settings: Settings) -> tuple[list[Packing], Rule]:
    _one_of(settings, "fmt", "e4m3")
    _one_of(settings, "expert_dtype", "fp8")
    _one_of(settings, "store_dtype", "fp8")
    block = settings.get("weight_block_size")
    rows, columns = (0, 0) if block is None else _block("weight_block_size", block)
    suffixes = ("_scale_inv", "_scale") if block else ("_scale", "_scale_inv")  # both multiply
    packings = [Packing(FP8, rows, columns, torch.float32, scale_suffix=s) for s in suffixes]
    return packings, _all_but_skipped(settings, packings[0], "Linear", "Experts")


def _mxfp4(settings: Settings) -> tuple[list[Packing], Rule]:
    packing = Mxfp4(MXFP4, 1, 32, torch.uint8)
    return [packing], _all_but_skipped(settings, packing, "Experts")


def _awq(settings: Settings) -> tuple[list[Packing], Rule]:
    _one_of(settings, "bits", 4)
    _one_of(settings, "version", "gemm")
    _one_of(settings, "format", "gemm")
    _one_of(settings, "zero_point", True)
    if settings.get("backend") == "llm-awq":
        raise UnsupportedError("backend='llm-awq' is not implemented")
    packing = Awq(INT4, 1, _group(settings), torch.float16, zero_points=True)
    return [packing], _all_but_skipped(settings, packing, "Linear")


def _gptq(settings: Settings) -> tuple[list[Packing], Rule]:
    usual = _gptq_packing(settings)
    kinds = ("Linear", "Head") if settings.get("lm_head") else ("Linear",)
    listed = [name for run in settings.get("modules_in_block_to_quantize") or () for name in run]
    is_listed = _has_a_run_of("modules_in_block_to_quantize", listed)
    exceptions = [
        (
            _regex(pattern.removeprefix("-:").removeprefix("+:")),
            None if pattern.startswith("-:") else _gptq_packing(settings | changes),
        )
        for pattern, changes in (settings.get("dynamic") or {}).items()
    ]

    def rule(module: str, kind: str) -> Packing | None:
        if kind not in kinds or (listed and kind == "Linear" and not is_listed(module)):
            return None
        return next((packing for regex, packing in exceptions if regex.match(module)), usual)

    return [usual, *(packing for _, packing in exceptions if packing)], rule


def _gptq_packing(settings: Settings) -> Packing:
    _one_of(settings, "bits", 4)
    _one_of(settings, "pack_dtype", "int32")
    _one_of(settings, "is_marlin_format", False)
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = GptqV2 if _one_of(settings, key, "gptq", "gptq_v2") == "gptq_v2" else GptqV1
    group = _group(settings)
    if group and settings.get("desc_act") and not settings.get("static_groups"):
        raise UnsupportedError("act-order (desc_act=true) is not implemented")
    return version(INT4, 1, group, torch.float16, zero_points=not settings.get("sym"))


def _compressed_tensors(settings: Settings) -> tuple[list[Packing], Rule]:
    if (sparsity := settings.get("sparsity_config")) and sparsity.get("format") != "dense":
        raise UnsupportedError(f"sparsity_config ({sparsity.get('format')}) is not implemented")
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.get(key):
            raise UnsupportedError(f"{key} is not implemented")
    targets: dict[str, Packing | None] = {}
    for name, group in (settings.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise UnsupportedError(f"the preset {name} in config_groups is not implemented")
        weights, format = group.get("weights"), group.get("format") or settings.get("format")
        packing = _compressed_packing(weights, format) if weights else None
        targets |= dict.fromkeys(_strings("targets", group["targets"]), packing)
    target_of = _best_target(list(targets))
    ignored = _best_target(_strings("ignore", settings.get("ignore") or []))

    def rule(module: str, kind: str) -> Packing | None:
        kind = "Linear" if kind == "Head" else kind
        target = None if ignored(module, kind) else target_of(module, kind)
        return targets[target] if target else None

    return [packing for packing in targets.values() if packing], rule


def _compressed_packing(weights: Settings, format: str | None) -> Packing:
    kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
    code = {("int", 8): INT8, ("float", 8): FP8, ("int", 4): INT4}.get((kind, bits))
    formats = ("pack-quantized",) if code == INT4 else _BYTE_FORMATS
    if code is None or format not in (*formats, "mixed-precision", None):
        raise UnsupportedError(f"{kind}{bits} weights in the format {format} are not implemented")
    if weights.get("actorder") not in (None, False, "weight", "static"):
        raise UnsupportedError(f"act-order (actorder={weights['actorder']!r}) is not implemented")
    _one_of(weights, "dynamic", False)
    if (zero_points := not weights.get("symmetric", True)) and code != INT4:
        raise UnsupportedError(f"asymmetric {code.name} weights are not implemented")
    implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size"), "group")
    strategies = ("group", "channel") if code == INT4 else ("group", "channel", "tensor", "block")
    strategy = _one_of({"strategy": weights.get("strategy") or implied}, "strategy", *strategies)
    if strategy == "block":
        rows, columns = _block("block_structure", weights["block_structure"])
    else:
        rows, columns = int(strategy != "tensor"), _group(weights) if strategy == "group" else 0
    return (PackedInt4 if code == INT4 else Packing)(code, rows, columns, zero_points=zero_points)


def _best_target(targets: Sequence[str]) -> Callable[[str, str], str | None]:
    """As compressed-tensors ranks them: a module's name, the patterns in order, and its class."""
    names = set(targets)
    patterns = {t: _regex(t.removeprefix("re:")) for t in sorted(targets) if t.startswith("re:")}

    def best(module: str, kind: str) -> str | None:
        if module in names:
            return module
        matching = (target for target, regex in patterns.items() if regex.match(module))
        return next(matching, kind if kind in names else None)

    return best


def _all_but_skipped(settings: Settings, packing: Packing, *kinds: str) -> Rule:
    key = "ignored_layers" if settings.get("ignored_layers") else "modules_to_not_convert"
    is_skipped = _has_a_run_of(key, settings.get(key) or [])
    return lambda module, kind: packing if kind in kinds and not is_skipped(module) else None


def _has_a_run_of(key: str, patterns: Any) -> Callable[[str], object]:
    """Whether whole pieces of a dotted name match a pattern: "gate" is not in "mlp.gate_proj"."""
    # Names such as "*.gate" are globs, which are no regular expressions.
    either = "|".join(re.sub(r"^\*", ".*", pattern) for pattern in _strings(key, patterns))
    return _regex(rf"(?:^|\.)(?:{either})(?:\.|$)").search


def _one_of(settings: Settings, key: str, *implemented: object) -> object:
    """The setting, in lower case. The first of `implemented` is the default."""
    value = implemented[0] if settings.get(key) is None else settings[key]
    if (value := value.lower() if isinstance(value, str) else value) not in implemented:
        known = " or ".join(map(repr, implemented))
        raise UnsupportedError(f"{key}={value!r} is not implemented, only {known}")
    return value


def _group(settings: Settings) -> int:
    size = settings.get("group_size", 128)
    return 0 if size == -1 else positive_int("group_size", size)


def _block(key: str, value: Any) -> tuple[int, int]:
    sizes = list(map(int, value.split("x"))) if isinstance(value, str) else value
    if not isinstance(sizes, list) or len(sizes) != 2:
        raise ValueError(f"{key} must be [rows, columns], not {value!r}")
    rows, columns = (positive_int(f"each size of {key}", size) for size in sizes)
    return rows, columns


def _strings(key: str, value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"{key} must be a list of strings")
    return value


def _regex(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern[:100]!r} is not a regular expression: {error}") from None


METHODS: dict[str, Callable[[Settings], tuple[list[Packing], Rule]]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
