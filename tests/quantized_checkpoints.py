"""Turns a saved model into a ready-quantized one, and into the plain one that it stands for."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

PROJECTIONS = r".*(_proj|\.w\d)\.weight"


def write(source, to, writer):
    """The two folders. `writer` gives the quantization_config and the tensors of each."""
    settings, stored, decoded = writer(load_file(source / "model.safetensors"))
    config = json.loads((source / "config.json").read_text())
    folders = to / "quantized", to / "decoded"
    extras = {"quantization_config": settings}, {}
    for folder, tensors, extra in zip(folders, (stored, decoded), extras, strict=True):
        shutil.copytree(source, folder)
        tensors = {
            name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
        }
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config | extra))
    return folders


def kernels(decoder):
    """Those that hold matrices, each with its block's number and its part's name."""
    for i, (_, parts) in enumerate(decoder.blocks):
        for name, part in parts.items():
            own = [part] if name == "experts" else getattr(part, "kernels", ())
            yield from ((f"{i} {name}", kernel) for kernel in own)


def matrices(engine):
    """Every matrix as its kernels give it back."""
    table = engine.decoder.blocks[0].parts.get("table")
    found = {"0 table": table} if isinstance(table, torch.Tensor) else {}
    for name, kernel in kernels(engine.decoder):
        if name.endswith("experts"):
            found[f"{name} gate_up"], found[f"{name} down"] = kernel.dequantized()
        else:
            rows = kernel.rows(torch.arange(kernel.spec.out_features))
            found[name] = torch.cat([found[name], rows]) if name in found else rows
    return {name: matrix.float() for name, matrix in found.items()}


def _each(settings, pack, names):
    def writer(tensors):
        stored, decoded = dict(tensors), dict(tensors)
        for name in filter(re.compile(names).fullmatch, tensors):
            parts, decoded[name] = pack(name, stored.pop(name).float())
            stored |= parts
        return settings, stored, decoded

    return writer


def _by_block(weight, rows, columns, reduce):
    """One value for each block, and the same spread over the weight."""
    n, k = weight.shape[-2:]
    rows, columns = rows or n, columns or k
    padded = nn.functional.pad(weight, (0, -k % columns, 0, -n % rows))
    grid = reduce(padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)))
    return grid, grid.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :n, :k]


def _largest(blocks):
    return blocks.abs().amax((-3, -1))


def fp8(block=None, names=PROJECTIONS, suffix="_scale_inv", **settings):
    def pack(name, weight):
        grid, scales = _by_block(weight, *block or (0, 0), lambda b: _largest(b) / 448)
        codes = (weight / scales).to(torch.float8_e4m3fn)
        parts = {name: codes, name + suffix: grid if block else grid.reshape(())}
        if settings.get("activation_scheme") == "static":
            parts[name.replace(".weight", ".input_scale")] = torch.tensor(0.1)
        return parts, codes.float() * scales

    return _each({"quant_method": "fp8", "weight_block_size": block} | settings, pack, names)


def int4(weight, group, symmetric):
    """Codes [n, k], scales and zero points [n, groups], and what they stand for."""
    group = max(group, 0)
    grid, scales = _by_block(weight, 1, group, lambda b: (_largest(b) / 7).half().float())
    rng = torch.Generator().manual_seed(weight.numel())
    points = torch.randint(6, 11, grid.shape, generator=rng)
    points[:2, 0] = torch.tensor([0, 15])
    points = torch.full_like(points, 8) if symmetric else points
    zeros = points.repeat_interleave(group or weight.shape[1], 1)[:, : weight.shape[1]]
    codes = ((weight / scales).round().long() + zeros).clamp(0, 15)
    return codes, grid.half(), points, (codes - zeros) * scales


def words(nibbles, order=range(8)):
    """Each eight along a row as an int32, with the `order[i]`th of them in bits 4i to 4i + 3."""
    eights = nn.functional.pad(nibbles, (0, -nibbles.shape[1] % 8)).unflatten(1, (-1, 8))
    return sum(eights[..., column] << 4 * i for i, column in enumerate(order)).int()


def awq(group, names=PROJECTIONS, **settings):
    def pack(name, weight):
        codes, scales, zeros, decoded = int4(weight, group, symmetric=False)
        order, module = (0, 2, 4, 6, 1, 3, 5, 7), name.removesuffix("weight")
        parts = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order)}
        return {module + key: part for key, part in (parts | {"scales": scales.T}).items()}, decoded

    usual = {"quant_method": "awq", "bits": 4, "version": "GEMM", "zero_point": True}
    return _each(usual | {"group_size": group} | settings, pack, names)


def gptq(group, sym, names=PROJECTIONS, **settings):
    def pack(name, weight):
        order, rng = torch.arange(weight.shape[1]), torch.Generator().manual_seed(len(name))
        if settings.get("desc_act") and group > 0:
            order = torch.randperm(len(order), generator=rng)
        codes, scales, zeros, decoded = int4(weight[:, order], group, sym)
        place = order.argsort()
        codes, decoded = codes[:, place], decoded[:, place]
        less = settings.get("checkpoint_format") != "gptq_v2"
        parts = {
            "qweight": words(codes).T,
            "qzeros": words(zeros.T) - less * 0x11111111,
            "scales": scales.T,
            "g_idx": place.int() // (group if group > 0 else 1 << 30),
            "bias": torch.zeros(len(weight)).half(),
        }
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, decoded

    usual = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": sym}
    return _each(usual | settings, pack, names)


def mxfp4():
    """Random codes, which transformers decodes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = torch.Generator().manual_seed(0)

    def pack(name, weight):
        experts, k, n = weight.shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), generator=rng).byte()
        scales = torch.randint(120, 123, blocks.shape[:-1], generator=rng).byte()
        decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, decoded

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    return _each(settings, pack, r".*experts\.\w+_proj")


def compressed_tensors(*groups, ignore=("lm_head", "re:.*gate$")):
    """Written and decoded by the library. A group is the arguments of its QuantizationScheme."""

    def writer(tensors):
        library = pytest.importorskip("compressed_tensors")
        quantization, model = library.quantization, _modules(tensors)
        schemes = {f"group_{i}": {"targets": ["Linear"]} | group for i, group in enumerate(groups)}
        config = quantization.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
        quantization.apply_quantization_config(model, config)
        for module in model.modules():
            if scheme := getattr(module, "quantization_scheme", None):
                _calibrate(module, scheme.weights, quantization.utils.calculate_qparams)
        compressor = library.ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        stored = tensors | {name: t.clone() for name, t in model.state_dict().items()}
        stored = {name: t for name, t in stored.items() if f"{name}_packed" not in stored}
        # As it was asked for: the library would list every module that a pattern left out.
        settings = compressor.quantization_config.model_dump(mode="json") | {"ignore": list(ignore)}
        compressor.decompress_model(model)
        decoded = model.state_dict()
        return settings, stored, {name: decoded.get(name, t) for name, t in tensors.items()}

    return writer


def with_act_order(writer):
    """Shuffles its words of 4-bit codes, as compressed-tensors no longer writes such an order."""

    def shuffling(tensors):
        settings, stored, decoded = writer(tensors)
        (group,) = settings["config_groups"].values()
        group["weights"]["actorder"], rng = "group", torch.Generator().manual_seed(0)
        for name in [name.removesuffix("_packed") for name in stored if name.endswith("_packed")]:
            words = torch.randperm(stored[f"{name}_packed"].shape[1], generator=rng)
            columns = (8 * words[:, None] + torch.arange(8)).flatten()
            stored[f"{name}_packed"] = stored[f"{name}_packed"][:, words]
            stored[f"{name}_g_idx"] = (columns // group["weights"]["group_size"]).int()
            decoded[name] = decoded[name][:, columns]
        return settings, stored, decoded

    return shuffling


def _modules(tensors):
    """A tree of modules with the checkpoint's names, so that each expert is a Linear."""
    root = nn.Module()
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            *path, last, _ = name.split(".")
            parent = root
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, nn.Module())
                parent = getattr(parent, step)
            is_table = last == "embed_tokens"
            module = nn.Embedding(1, 1) if is_table else nn.Linear(1, 1, bias=False)
            module.weight = nn.Parameter(tensor.clone(), requires_grad=False)
            parent.add_module(last, module)
    return root


def _calibrate(module, arguments, calculate):
    whole = {"tensor": (0, 0), "channel": (1, 0), "group": (1, arguments.group_size)}
    block = arguments.block_structure or whole[arguments.strategy]
    low, _ = _by_block(module.weight, *block, lambda blocks: blocks.amin((-3, -1)))
    high, _ = _by_block(module.weight, *block, lambda blocks: blocks.amax((-3, -1)))
    names = "weight_scale", "weight_zero_point"
    for name, values in zip(names, calculate(low, high, arguments), strict=True):
        parameter = getattr(module, name)
        parameter.data = values.reshape(parameter.shape).to(parameter.dtype)


def packed_bytes(kernel):
    """Of a C++ kernel's panels."""
    places = getattr(kernel, "_places", None)
    panels = {place[0] for place in places.values()} if places else {kernel._weight}
    return sum(each.data.nbytes for each in panels)
