"""Rewrites the support table of selection.md and the signatures of plugins.md from the code."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path

from verikern import plugin
from verikern.accelerated.triton.kernels import INTERPRETER
from verikern.ops.catalog import KERNELS
from verikern.ops.definitions import DEFINITIONS
from verikern.ops.op import Op, Operand
from verikern.registry import Kernel
from verikern.registry.evidence import evidence_of
from verikern.registry.kernel import show
from verikern.registry.selection import rank

PAGE = Path(__file__).with_name("selection.md")
PLUGINS = PAGE.with_name("plugins.md")
#: What a plug-in may use of these classes, beside their fields.
_MEMBERS = {
    "KvLayout": ("slot_bytes", "page_bytes", "write", "read"),
    "LatentLayout": ("head_dim", "page_bytes", "write", "read"),
    "QuantizedWeight": ("shape", "parts", "dequantize", "activations"),
    "WeightFormat": ("name", "activations"),
}
_TABLE = re.compile(r"(?<=<!-- generated -->\n)(?s:.*?)(?=<!-- end -->)")
_HEAD = "kernels", "ops", "limits", "invariant", "evidence"

Row = tuple[str, ...]


def updated(page: str, kernels: tuple[Kernel, ...] = KERNELS) -> str:
    """Ops that declare the same share a row, and so do kernels."""
    best_first = sorted((kernel for kernel in kernels if kernel.name != INTERPRETER), key=rank)
    by_ops = _merged((f"`{k.op}`", f"`{k.name}`", *_declared(k)) for k in best_first)
    rows = _merged((name, ops, *rest) for ops, name, *rest in by_ops)
    head, *body = (f"| {' | '.join(row)} |" for row in (_HEAD, *rows))
    before, after = _TABLE.split(page)
    return "\n".join([before, head, "|---" * len(_HEAD) + "|", *body, "", after])


def _declared(kernel: Kernel) -> Row:
    limits = "; ".join(f"{limit.attribute}: {limit.requirement}" for limit in kernel.limits)
    return limits or "none", "yes" if kernel.invariant else "no", evidence_of(kernel)


def _merged(rows: Iterable[Row]) -> list[Row]:
    """Joins the first cells of rows whose others are equal."""
    firsts: dict[Row, list[str]] = defaultdict(list)
    for row in rows:
        firsts[row[1:]].append(row[0])
    return [(", ".join(cells), *rest) for rest, cells in firsts.items()]


def with_signatures(page: str) -> str:
    sections = {f"`{name}`": _of_op(op) for name, op in DEFINITIONS.items()}
    specs = [op.spec for op in DEFINITIONS.values()]
    types = (getattr(plugin, name) for name in plugin.__all__)
    shared = (kind for kind in types if is_dataclass(kind) and kind not in specs)
    sections["Weights, layouts and outputs"] = (
        line for kind in shared for line in _of_type(kind, _MEMBERS.get(kind.__name__, ()))
    )
    blocks = (
        "\n".join([f"### {title}\n\n```text", *lines, "```\n"]) for title, lines in sections.items()
    )
    before, after = _TABLE.split(page)
    return "\n".join([before, *blocks, after])


def _of_op(op: Op) -> Iterator[str]:
    derived = inspect.getmembers(op.spec, lambda member: isinstance(member, property))
    yield from _of_type(op.spec, [name for name, _ in derived])
    yield f"class {op.reference.__name__}:"
    yield from (f"    # {line}" for line in (op.reference.__doc__ or "").splitlines())
    for name, method in vars(op.reference).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            yield from _of_method(method, op.operands if name == op.method else {})


def _of_type(kind: type, members: Iterable[str]) -> Iterator[str]:
    yield f"class {kind.__name__}:"
    yield from (f"    {field.name}: {_type(field.type)}" for field in fields(kind))
    for name in members:
        if isinstance(member := getattr(kind, name), property):
            yield f"    {name}: {_type(inspect.signature(member.fget).return_annotation)}"
        else:
            yield from _of_method(member, {})


def _of_method(method, operands: dict[str, Operand]) -> Iterator[str]:
    signature = inspect.signature(method)
    parameters = {
        name: f"{name}: {_type(p.annotation)}" + ("" if p.default is p.empty else f" = {p.default}")
        for name, p in list(signature.parameters.items())[1:]
    }
    end = f") -> {_type(signature.return_annotation)}"
    if operands:
        yield f"    def {method.__name__}("
        for name, text in parameters.items():
            yield f"        {text},{f'  # {_operand(operands[name])}' if name in operands else ''}"
        yield f"    {end}"
    else:
        yield f"    def {method.__name__}({', '.join(parameters.values())}{end}"
    yield from (f"        # {line}" for line in (method.__doc__ or "").splitlines()[:1])


def _operand(operand: Operand) -> str:
    dtypes = operand.dtype if isinstance(operand.dtype, tuple) else (operand.dtype,)
    shape = ", ".join(operand.dims.split()).replace("layout.", "")
    text = f"{type(operand).__name__.lower()} {' or '.join(map(show, dtypes))} [{shape}]"
    return text + ", strided" * operand.strided


def _type(annotation: object) -> str:
    """As it is written in the source, and without modules."""
    if hasattr(annotation, "__metadata__"):
        annotation = annotation.__origin__
    aliases = {plugin.Bound: "Bound", plugin.Weight: "Weight"}
    text = aliases.get(annotation) or inspect.formatannotation(annotation)
    return re.sub(r"\b(?:\w+\.)+(?=[A-Z])(?!Size)", "", text)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    PLUGINS.write_text(with_signatures(PLUGINS.read_text(encoding="utf-8")), encoding="utf-8")
