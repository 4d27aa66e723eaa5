"""What an op is: a spec, a signature, a reference and one small case."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, get_type_hints

import torch
from torch import Tensor

from ..reference.formats.weight_formats import Weight
from ..registry import Kernel, Spec
from . import checks

#: A call whose arguments are fixed. Each time it runs, it reads and writes the same tensors.
Bound = Callable[[], object]
Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Operand:
    """Annotates a tensor in a signature."""

    #: Each is a number, an attribute of the spec, or a name for a size that the call chooses.
    dims: str
    #: "dtype" is the spec's. A tuple allows any of its members.
    dtype: torch.dtype | str | tuple[torch.dtype | str, ...] = "dtype"
    _: KW_ONLY
    #: Whether its first dimension may have any stride. All else is contiguous.
    strided: bool = False
    #: For indices: the pool whose rows they name, and of which a call touches no others.
    into: str | None = None
    #: How many indices name one row of that pool, as a dimension.
    per: str = "1"

    def dtypes(self, spec: Spec) -> list[torch.dtype]:
        each = self.dtype if isinstance(self.dtype, tuple) else (self.dtype,)
        return [getattr(spec, one) if isinstance(one, str) else one for one in each]

    def shape(self, spec: Spec, sizes: Mapping[str, int]) -> list[Any]:
        """A dimension that neither the spec nor `sizes` fixes stays a name."""
        return [sizes.get(dim, _size(spec, dim)) for dim in self.dims.split()]

    def per_row(self, spec: Spec) -> int:
        return int(_size(spec, self.per))

    def checked(
        self, name: str, value: object, spec: Spec, device: torch.device, sizes: Mapping[str, int]
    ) -> Tensor:
        """`value`, detached and laid out as kernels take it; or a `ValueError` about `name`."""
        tensor = checks.tensor(name, value, self.dtypes(spec), self.shape(spec, sizes), device)
        return checks.with_dense_rows(tensor) if self.strided else tensor.contiguous()


class Reads(Operand):
    """The kernel leaves it as it is."""


class Writes(Operand):
    """The kernel fills all of it, whatever it held."""


class Updates(Operand):
    """The kernel changes it in place."""


class Implementation:
    """The base of each op's reference. Other kernels have its methods, and need not inherit."""

    spec: Any

    def __init__(self, spec: Any, device: torch.device) -> None:
        self.spec = spec

    def _loaded(self) -> Mapping[str, Weight]:
        """What its `load` methods were given, by the names that the op's record uses."""
        return {}


class Op(ABC):
    """Validation, the self-check, and conformance's and shadow mode's calls follow from this."""

    #: Its `spec` annotation is the op's spec, and its `method` has the op's signature.
    reference: ClassVar[type[Implementation]]
    method: ClassVar[str] = "bind"
    #: Whether a model may run it, so that `op_backends` may name it.
    in_models: ClassVar[bool] = True

    def __init__(self) -> None:
        self.spec: type[Spec] = get_type_hints(self.reference)["spec"]
        self.name = self.spec.op
        sources = (Path(inspect.getfile(self.reference)),)
        self.kernel = Kernel(self.name, "reference", "reference", self.reference, sources=sources)
        _, *parameters = inspect.signature(getattr(self.reference, self.method)).parameters.values()
        self.signature = inspect.Signature(parameters)
        self.operands: dict[str, Operand] = {
            p.name: note for p in parameters for note in getattr(p.annotation, "__metadata__", ())
        }

    @abstractmethod
    def small_case(self, kernel: Any, spec: Any, device: torch.device) -> Iterator[Arguments]:
        """Loads any weights, and gives the arguments of a few calls. It may leave outputs out."""

    def stand_ins(self, spec: Any) -> list[Any]:
        """Small specs that take the same code. A model's layers share them, and so one check."""
        return [spec]

    def run(self, kernel: Any, spec: Any, arguments: Arguments) -> dict[str, Tensor]:
        """Makes one call, and gives what the self-check compares. Integers must be exact."""
        kernel.bind(*self.in_order(arguments))()
        return {name: arguments[name] for name in self.named(arguments, Writes, Updates)}

    def run_small_case(self, kernel: Any, spec: Spec, device: torch.device) -> dict[str, Tensor]:
        """Each output of `run`, flattened and joined over the calls."""
        results: dict[str, list[Tensor]] = {}
        for given in self.small_case(kernel, spec, device):
            outputs = {
                name: torch.ones(shape, dtype=dtype, device=device)
                for name, shape, dtype in self.missing_outputs(spec, given)
            }
            for name, result in self.run(kernel, spec, {**given, **outputs}).items():
                results.setdefault(name, []).append(result.flatten().to("cpu", copy=True))
        return {name: torch.cat(parts) for name, parts in results.items()}

    def checked(self, spec: Spec, device: torch.device, **tensors: object) -> list[Tensor]:
        """These arguments, held to the signature and to each other's sizes."""
        done: dict[str, Tensor] = {}
        for name, value in tensors.items():
            done[name] = self.operands[name].checked(name, value, spec, device, self._sizes(done))
        return list(done.values())

    def named(self, arguments: Arguments, *kinds: type[Operand]) -> list[str]:
        """The names of the tensors of these kinds that a call has."""
        return [
            name
            for name, operand in self.operands.items()
            if isinstance(operand, kinds) and arguments.get(name) is not None
        ]

    def missing_outputs(
        self, spec: Spec, arguments: Arguments
    ) -> Iterator[tuple[str, list[int], torch.dtype]]:
        for name, operand in self.operands.items():
            if isinstance(operand, Writes) and name not in arguments:
                yield name, operand.shape(spec, self._sizes(arguments)), operand.dtypes(spec)[0]

    def in_order(self, arguments: Arguments) -> list[Any]:
        """Up to the last one given. A plug-in may have other names, and so gets no keywords."""
        parameters = self.signature.parameters
        count = 1 + max(map(list(parameters).index, arguments))
        return [arguments.get(name, p.default) for name, p in parameters.items()][:count]

    def _sizes(self, arguments: Arguments) -> dict[str, int]:
        return {
            dim: size
            for name in self.named(arguments, Operand)
            for dim, size in zip(
                self.operands[name].dims.split(), arguments[name].shape, strict=False
            )
        }


def _size(spec: Spec, dim: str) -> int | str:
    if dim.isdecimal():
        return int(dim)
    return int(attrgetter(dim)(spec)) if hasattr(spec, dim.partition(".")[0]) else dim
