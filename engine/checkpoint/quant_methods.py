"""What the keys of each `quant_method` mean.

Keys about activations are harmless throughout: they say how the writer's own kernels round them to
gain speed, and the weights stand for the same values either way.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...ops.checks import positive_int
from ...reference.formats.weight_codes import FP8, INT4, INT8, MXFP4
from ...registry import UnsupportedError
from .packings import Awq, Dividing, GptqV1, GptqV2, Int4InBytes, Mxfp4, PackedInts, Packing
from .settings import Settings, shown

#: From a module's name and its kind: "Linear", "Embedding", "Head", or "Experts" if stacked.
Rule = Callable[[str, str], Packing | None]
Method = tuple[list[Packing], Rule]

# How transformers, AutoGPTQ, AutoAWQ, GPTQModel and AutoRound chose the codes and the scales.
_CALIBRATION = """
    act_group_aware amp autoround_version batch_size block_name_to_quantize cache_block_outputs
    damp_auto_increment damp_percent dataset enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input fallback foem gptaq gradient_accumulate_steps hessian iters
    low_gpu_mem_usage lr meta minmax_lr model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block mse nsamples pad_token_id provider quant_block_list
    scale_dtype seqlen smooth smoother to_quant_block_names tokenizer train_bs true_sequential
    hyb_act use_quant_input
"""
# Which of their own kernels those libraries run.
_KERNELS = """
    dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length
    modules_to_fuse run_compressed use_cuda_fp16 use_exllama use_optimized_inference
    disable_exllamav2
"""
_ACTIVATIONS = """
    act_bits act_data_type act_dynamic act_group_size act_sym activation activation_scheme
    kv_cache_scheme
"""
_HARMLESS = (_CALIBRATION + _KERNELS + _ACTIVATIONS).split()
_E4M3 = "e4m3", "fp8", "float8_e4m3", "float8_e4m3fn"
_PACKED = "pack-quantized"
_BYTE_FORMATS = "int-quantized", "float-quantized", "naive-quantized"


def fp8(settings: Settings) -> Method:
    settings.harmless("modules_to_convert")  # more modules to pack, which the files show
    packings, rule = _by_module(settings, _fp8_packing, "Linear", "Experts")
    # Under either name, a scale multiplies unless the settings say that it divides.
    renamed = (
        replace(packing, scale_suffix=suffix)
        for packing in packings
        for suffix in ("_scale_inv", "_scale")
        if not isinstance(packing, Dividing)
    )
    return [*packings, *renamed], rule


def _fp8_packing(settings: Settings) -> Packing:
    for key in ("fmt", "format", "checkpoint_format", "expert_dtype", "store_dtype"):
        settings.one_of(key, *_E4M3)
    for key, only in (("bits", 8), ("group_size", -1), ("sym", True), ("desc_act", False)):
        settings.one_of(key, only)
    settings.one_of("scale_fmt", "float", "ue8m0")  # whether the scales are powers of two
    settings.harmless("pack_dtype")  # a byte is not packed
    block = settings.get("weight_block_size")
    rows, columns = (0, 0) if block is None else _block("weight_block_size", block)
    # Only GPTQModel writes these two. Its scales divide, and by default there is one for a row.
    method = settings.one_of(
        "weight_scale_method", None, *["block"] if block else ["row", "tensor"]
    )
    if settings.one_of("weight_scale_semantics", None, "inverse") or method:
        rows = rows or int(method != "tensor")
        return Dividing(FP8, rows, columns, torch.float32, scale_suffix="_scale_inv")
    return Packing(FP8, rows, columns, torch.float32, scale_suffix="_scale" + "_inv" * bool(block))


def mxfp4(settings: Settings) -> Method:
    return _by_module(settings, lambda _: Mxfp4(MXFP4, 1, 32, torch.uint8), "Experts")


def awq(settings: Settings) -> Method:
    if settings.get("backend") == "llm-awq":  # the others are kernels for one layout
        raise UnsupportedError("backend='llm-awq' is not implemented")
    return _by_module(settings, _awq_packing, "Linear")


def _awq_packing(settings: Settings) -> Packing:
    for key in ("version", "format", "checkpoint_format"):
        settings.one_of(key, "gemm")
    for key, only in (("bits", 4), ("w_bit", 4), ("desc_act", False)):
        settings.one_of(key, only)
    settings.one_of("pack_dtype", "int32")
    settings.one_of("data_type", "int")
    settings.harmless("zero_point", "sym")  # the zero points are stored and applied either way
    group = _group(_agreed(settings, "group_size", "q_group_size", default=128))
    return Awq(INT4, 1, group, torch.float16, zero_points=True)


def gptq(settings: Settings) -> Method:
    settings.harmless("backend")
    return _by_module(settings, _gptq_packing, "Linear")


def _gptq_packing(settings: Settings) -> Packing:
    code = INT4 if settings.one_of("bits", 4, 8) == 4 else INT8
    settings.one_of("pack_dtype", "int32")
    settings.one_of("data_type", "int")
    settings.one_of("is_marlin_format", False)
    for key in ("checkpoint_format", "format"):
        settings.one_of(key, "gptq", "gptq_v2")
    version = _agreed(settings, "checkpoint_format", "format", default="gptq")
    group = _group(settings.get("group_size", 128))
    # Static groups are fixed before the columns are sorted, so they stay runs of columns.
    static = settings.flag("static_groups") or settings.get("meta", {}).get("static_groups")
    reordered = bool(settings.flag("desc_act") and group and not static)
    symmetric = settings.flag("sym", default=code == INT8)
    layout = GptqV2 if version == "gptq_v2" else GptqV1
    return layout(code, 1, group, torch.float16, not symmetric, reordered=reordered)


def _by_module(settings: Settings, read: Callable[[Settings], Packing], *kinds: str) -> Method:
    """One packing for these kinds of module, with the exceptions that the writers can list."""
    settings.harmless(*_HARMLESS)
    usual = read(settings)
    kinds = (*kinds, "Head") if settings.flag("lm_head") else kinds
    skipped = settings.strings("ignored_layers") + settings.strings("modules_to_not_convert")
    listed = [name for run in settings.get("modules_in_block_to_quantize", []) for name in run]
    is_skipped, is_listed = _has_a_run_of(skipped), _has_a_run_of(listed)
    dynamic, exceptions = settings.child("dynamic"), dict[re.Pattern[str], Packing | None]()
    # As GPTQModel ranks them: the patterns that exclude, and then the others in order.
    for pattern in sorted(dynamic.names(), key=lambda pattern: not pattern.startswith("-:")):
        if pattern.startswith("-:"):
            dynamic.harmless(pattern)
            exceptions[_regex(pattern.removeprefix("-:"))] = None
        else:
            changes = dynamic.child(pattern, defaults=settings)
            changes.harmless(*_HARMLESS)
            exceptions.setdefault(_regex(pattern.removeprefix("+:")), read(changes))

    def rule(module: str, kind: str) -> Packing | None:
        unlisted = listed and kind == "Linear" and not is_listed(module)
        if kind not in kinds or unlisted or is_skipped(module):
            return None
        return next((own for regex, own in exceptions.items() if regex.match(module)), usual)

    return [usual, *filter(None, exceptions.values())], rule


def compressed_tensors(settings: Settings) -> Method:
    # The tensors' own dtypes show whether they are compressed.
    settings.harmless("version", "provider", "global_compression_ratio", "quantization_status")
    settings.harmless(*_KERNELS.split())
    sparsity = settings.child("sparsity_config")
    if (format := sparsity.get("format", "dense")) != "dense":
        raise UnsupportedError(f"sparsity_config ({format}) is not implemented")
    sparsity.harmless(
        "global_sparsity", "sparsity_structure", "registry_requires_subclass", "targets", "ignore"
    )
    cache = settings.child("kv_cache_scheme")
    cache.one_of("symmetric", True)  # its scales may be used, and they have no zero points
    _activations(cache)
    groups, usual_format = settings.child("config_groups"), settings.get("format")
    targets: dict[str, Packing | None] = {}
    for name in groups.names():
        if isinstance(groups[name], list):
            raise UnsupportedError(f"the preset {name} in config_groups is not implemented")
        group = groups.child(name)
        _activations(group.child("input_activations"))
        _activations(group.child("output_activations"))
        weights, format = group.child("weights"), group.get("format", usual_format)
        packing = _compressed_packing(weights, format) if weights.names() else None
        if not group.strings("targets"):
            raise ValueError(f"{name} in config_groups has no targets")
        targets |= dict.fromkeys(group.strings("targets"), packing)
    target_of, ignored = _best_target(list(targets)), _best_target(settings.strings("ignore"))

    def rule(module: str, kind: str) -> Packing | None:
        kind = "Linear" if kind == "Head" else kind
        target = None if ignored(module, kind) else target_of(module, kind)
        return targets[target] if target else None

    return [packing for packing in targets.values() if packing], rule


def _activations(arguments: Settings) -> None:
    arguments.harmless("type", "num_bits", "symmetric", "dynamic", "actorder")
    arguments.harmless("strategy", "group_size", "block_structure")
    arguments.harmless("observer", "observer_kwargs", "scale_dtype", "zp_dtype")


def _compressed_packing(weights: Settings, format: str | None) -> Packing:
    weights.harmless("observer", "observer_kwargs", "scale_dtype", "zp_dtype")
    kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
    code = {("int", 8): INT8, ("float", 8): FP8, ("int", 4): INT4}.get((kind, bits))
    packed = format not in _BYTE_FORMATS if code == INT4 else (code, format) == (INT8, _PACKED)
    formats = (_PACKED,) if packed else _BYTE_FORMATS
    if code is None or format not in (*formats, "mixed-precision", None):
        raise UnsupportedError(f"{kind}{bits} weights in the format {format} are not implemented")
    order = weights.one_of("actorder", False, True, "weight", "static", "group", "dynamic")
    weights.one_of("dynamic", False)
    zero_points = not weights.flag("symmetric", default=True)
    if zero_points and not packed:
        raise UnsupportedError(f"asymmetric {code.name} weights are not implemented in {format}")
    size = weights.get("group_size")
    strategies = ("group", "channel") if packed else ("group", "channel", "tensor", "block")
    implied = {None: "tensor", -1: "channel"}.get(size, "group")
    strategy = weights.one_of("strategy", None, *strategies) or implied
    if strategy == "block":
        rows, columns = _block("block_structure", weights["block_structure"])
    else:
        rows, columns = int(strategy != "tensor"), _group(size) if strategy == "group" else 0
    layout = PackedInts if packed else Int4InBytes if code == INT4 else Packing
    reordered = order in (True, "group", "dynamic") and strategy == "group" and columns > 0
    return layout(code, rows, columns, zero_points=zero_points, reordered=reordered)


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


def _has_a_run_of(patterns: Sequence[str]) -> Callable[[str], object]:
    """Whether whole pieces of a dotted name match a pattern: "gate" is not in "mlp.gate_proj"."""
    # Names such as "*.gate" are globs, which are no regular expressions.
    either = "|".join(re.sub(r"^\*", ".*", pattern) for pattern in patterns)
    return _regex(rf"(?:^|\.)(?:{either})(?:\.|$)").search


def _agreed(settings: Settings, key: str, other_name: str, default: object) -> Any:
    """A setting that has two names."""
    given = [value for name in (key, other_name) if (value := settings.get(name)) is not None]
    values = [value.lower() if isinstance(value, str) else value for value in given] or [default]
    if values[0] != values[-1]:
        raise ValueError(f"{key} is {shown(values[0])}, but {other_name} is {shown(values[-1])}")
    return values[0]


def _group(size: Any) -> int:
    return 0 if size == -1 else positive_int("group_size", size)


def _block(key: str, value: Any) -> tuple[int, int]:
    sizes = list(map(int, value.split("x"))) if isinstance(value, str) else value
    if not isinstance(sizes, list) or len(sizes) != 2:
        raise ValueError(f"{key} must be [rows, columns], not {shown(value)}")
    rows, columns = (positive_int(f"each size of {key}", size) for size in sizes)
    return rows, columns


def _regex(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{shown(pattern)} is not a regular expression: {error}") from None
