"""A checkpoint's quantization settings: which modules they say are packed, and how.

Every key is honoured, listed as harmless, or refused. `quant_methods` knows each method's keys.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...registry import UnsupportedError
from .packings import Packing
from .quant_methods import Method, Rule, awq, compressed_tensors, fp8, gptq, mxfp4
from .settings import Settings, errors_in
from .source import Source

METHODS: dict[str, Callable[[Settings], Method]] = {
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "awq": awq,
    "gptq": gptq,
    "mxfp4": mxfp4,
}
#: A method too, though its files say all about themselves.
GGUF = "gguf"
#: The writers of these methods keep settings in files of their own, which may say more.
_WITH_SIDE_FILES = "gptq", "awq", "fp8"
_SIDE_FILES = "quantize_config.json", "quant_config.json"


@dataclass(frozen=True)
class Quantization:
    method: str
    #: All that its files may hold.
    packings: Sequence[Packing] = ()
    rule: Rule = lambda module, kind: None

    @property
    def names(self) -> list[str]:
        """What `quantization=` may call it."""
        return list(dict.fromkeys([self.method, *(p.code.name for p in self.packings)]))


def read_side_files(source: Source, raw_config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The quantization settings that lie beside config.json, by file name."""
    settings = _settings_in(raw_config)
    if not isinstance(settings, dict) or settings.get("quant_method") not in _WITH_SIDE_FILES:
        return {}
    return {name: source.read_json(name) for name in _SIDE_FILES if source.find(name)}


def read_quantization(
    raw_config: Mapping[str, Any], side_files: Mapping[str, dict[str, Any]]
) -> Quantization | None:
    """None if the weights are plain, as they are where only the KV cache has scales."""
    if not (values := _settings_in(raw_config)):
        return None
    method = str(values.get("quant_method") if isinstance(values, dict) else values)
    where = f"config.json: quantization_config ({method[:40]})"
    if not isinstance(values, dict) or method not in METHODS:
        raise UnsupportedError(f"{where} is not implemented; these are: {', '.join(METHODS)}")
    with errors_in(where):
        quantization = _read(method, values)
    for name, written in side_files.items():
        values, side = _without_nulls(values), _without_nulls(written)
        with errors_in(name):
            # The side file is read last, as only it keeps its patterns in their order.
            ours, quantization = _read(method, side | values), _read(method, values | side)
        if set(ours.packings) != set(quantization.packings):
            keys = [key for key in side if values.get(key, side[key]) != side[key]]
            raise ValueError(f"{name} and config.json disagree on {', '.join(keys)[:200]}")
        values = values | side
    return quantization if quantization.packings else None


def _settings_in(raw_config: Mapping[str, Any]) -> Any:
    return raw_config.get("quantization_config") or raw_config.get("compression_config")


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _read(method: str, values: dict[str, Any]) -> Quantization:
    settings = Settings(values)
    settings.one_of("quant_method", method)
    settings.one_of("method", method)
    packings, rule = METHODS[method](settings)
    settings.refuse_the_rest()
    return Quantization(method, packings, rule)
