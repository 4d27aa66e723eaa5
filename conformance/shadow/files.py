"""One call in a safetensors file.

Its tensors are `input.NAME` and `output.NAME`. With a mask `touched.NAME`, the input has only
those rows, and the rest are read back as zeros. The metadata has the format and its version, the
case's id and the fault as JSON, and a SHA-256 of that JSON and the tensors.
"""

import hashlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...reference.formats.kv_layout import KvLayout
from ..harness.record import Case, Tensors
from ..records import RECORDS
from .calls import Call
from .report import Fault, Site

_FORMAT, _VERSIONS = "verikern-call", ("1", "2")


@dataclass(frozen=True)
class SavedCall:
    fault: Fault
    case: Case
    inputs: Tensors


def save(fault: Fault, call: Call, outputs: Tensors) -> Path:
    """Writes a new file in the temporary folder."""
    groups = {
        "input": {
            n: t[call.touched[n]] if n in call.touched else t for n, t in call.inputs.items()
        },
        "touched": call.touched,
        "output": outputs,
    }
    tensors = {
        f"{group}.{name}": tensor.clone(memory_format=torch.contiguous_format)
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    about = json.dumps(
        {"case": call.case.id, "step": fault.step, "problem": fault.problem, **fault.site._asdict()}
    )
    metadata = {"format": _FORMAT, "version": _VERSIONS[-1], "call": about}
    handle, name = tempfile.mkstemp(".safetensors", f"verikern-{fault.site.op}-")
    os.close(handle)
    try:
        save_file(tensors, name, metadata | {"sha256": _digest(about, tensors)})
    except SafetensorError as error:
        os.unlink(name)
        raise OSError(error) from None
    return Path(name)


def load(path: Path) -> SavedCall:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{path} is not a call that shadow mode saved")
            if (version := metadata.get("version")) not in _VERSIONS:
                known = " and ".join(_VERSIONS)
                raise ValueError(f"{path} has version {version}; this verikern reads {known}")
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    if metadata.get("sha256") != _digest(metadata.get("call", ""), tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    try:
        saved = _unpack(metadata["call"], tensors)
        if version == "1" and "pages" in saved.inputs:
            _regroup_keys(saved.inputs["pages"], saved.case)
        return saved
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} does not describe a call that can be run: {error!r}") from None


def _unpack(text: str, tensors: Tensors) -> SavedCall:
    inputs, touched = (
        {name.removeprefix(group): t for name, t in tensors.items() if name.startswith(group)}
        for group in ("input.", "touched.")
    )
    for name, mask in touched.items():
        rows = inputs[name]
        inputs[name] = rows.new_zeros(len(mask), *rows.shape[1:])
        inputs[name][mask] = rows
    about = json.loads(text)
    fault = Fault(about["step"], Site(*(about[name] for name in Site._fields)), about["problem"])
    return SavedCall(fault, RECORDS[fault.site.op].parse(about["case"]), inputs)


def _regroup_keys(pages: Tensor, case: Any) -> None:
    """In version 1, keys of under 8 bits were transposed byte by byte, and not in larger units."""
    layout = case.layout
    if isinstance(layout, KvLayout) and layout.key.bits < 8:
        keys = layout.fields(pages)[0]
        blocks, tokens, heads, units, unit = keys.shape
        stored = keys.permute(0, 2, 3, 1, 4).reshape(blocks, heads, units, unit, tokens)
        keys.copy_(stored.permute(0, 4, 1, 2, 3).clone())


def _digest(about: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(about.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
