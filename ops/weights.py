"""Brings a weight into the form that its kernel loads."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat
from ..reference.ops.quantize import CONVERSIONS, QuantizeSpec
from ..registry import Kernel
from . import checks
from .catalog import CPU, best_on_cpu, select, select_together
from .definitions import QuantizeKernel

_LARGEST = 2.0**126  # rounding may double a weight, and fp32 must still hold it


@dataclass(frozen=True)
class Converter:
    """Converts a tensor to `dtype` or, given a kernel, quantizes it on the CPU."""

    dtype: torch.dtype
    quantizer: QuantizeKernel | None = None

    def __call__(self, name: str, weight: Weight) -> Weight:
        if isinstance(weight, QuantizedWeight):
            return weight
        if self.quantizer is None:
            return checks.converted(name, weight, self.dtype)
        weight = (weight.float() if weight.dtype == torch.float64 else weight).cpu()
        if not all(abs(float(extreme)) <= _LARGEST for extreme in weight.aminmax()):
            raise ValueError(
                f"{name} has NaN or infinity, or values near it, which cannot be quantized"
            )
        format = CONVERSIONS[self.quantizer.spec.quantization]
        result = QuantizedWeight.empty(format, weight.shape, CPU)
        self.quantizer.bind(checks.with_dense_rows(weight), result.codes, result.scales)()
        return result


def format_for(name: str, weight: Weight, quantization: str | None) -> WeightFormat | None:
    """The format that a public op keeps `weight` in."""
    checks.quantization(quantization)
    if isinstance(weight, Tensor):
        return CONVERSIONS[quantization] if quantization else None
    if quantization not in (None, weight.format.code.name):
        raise ValueError(
            f"{name} is already {weight.format.code.name}, and is not converted to {quantization}"
        )
    return weight.format


def activation_dtype(weight: Weight, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is None:
        dtype = weight.dtype if isinstance(weight, Tensor) else torch.bfloat16
    return checks.float_dtype(dtype)


def kernel_and_converter(spec: Any, weight: Weight, backend: str) -> tuple[Kernel, Converter]:
    """For a public op with this spec, and weights like `weight`."""
    converts = spec.quantization and isinstance(weight, Tensor)
    if not converts:
        return select(spec, weight.device, backend).require(), Converter(spec.dtype)
    conversion = QuantizeSpec(spec.quantization)
    if weight.device.type == "cpu":
        chosen, quantizer = select_together([spec, conversion], CPU, backend)
    else:
        # A device's backend says nothing of the CPU's, and every quantizer gives the same bits.
        chosen = select(spec, weight.device, backend).require()
        quantizer = best_on_cpu(conversion)
    return chosen, Converter(spec.dtype, quantizer.factory(conversion, CPU))
