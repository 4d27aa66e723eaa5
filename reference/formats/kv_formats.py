"""The formats of the KV cache, by the names that users give as `kv_cache_dtype`."""

from dataclasses import dataclass, replace

import torch

from .kv_codecs import Codec, Fp8, Rotated, Uniform


@dataclass(frozen=True)
class KvFormat:
    """A codec for keys and one for values. None keeps them in the model's dtype."""

    name: str
    key: Codec | None = None
    value: Codec | None = None
    #: How many layers at each end of a model are left unquantized unless the user says otherwise.
    fragile_layers: int = 0

    @property
    def quantized(self) -> bool:
        return self.key is not None

    def scaled(self, key_scale: float, value_scale: float) -> "KvFormat":
        """With a checkpoint's KV scales, which apply to the parts that are stored as fp8."""
        key, value = (
            replace(codec, scale=scale) if isinstance(codec, Fp8) else codec
            for codec, scale in ((self.key, key_scale), (self.value, value_scale))
        )
        return replace(self, key=key, value=value)


_E4M3, _E5M2 = Fp8(torch.float8_e4m3fn), Fp8(torch.float8_e5m2)
AUTO = KvFormat("auto")
KV_FORMATS = {
    kv_format.name: kv_format
    for kv_format in (
        AUTO,
        KvFormat("int8", Uniform(8), Uniform(8)),
        KvFormat("fp8", _E4M3, _E4M3),
        KvFormat("fp8_e5m2", _E5M2, _E5M2),
        KvFormat("turboquant_k8v4", _E4M3, Uniform(4), fragile_layers=2),
        KvFormat("turboquant_4bit_nc", Rotated(4), Uniform(4), fragile_layers=2),
        KvFormat("turboquant_k3v4_nc", Rotated(3), Uniform(4), fragile_layers=2),
        KvFormat("turboquant_3bit_nc", Rotated(3), Uniform(3), fragile_layers=2),
    )
}
_ALIASES = {"fp8_e4m3": "fp8"}


def kv_format(name: object) -> KvFormat:
    if isinstance(name, str) and (found := KV_FORMATS.get(_ALIASES.get(name, name))):
        return found
    raise ValueError(f"unknown kv_cache_dtype {name!r}; choose from {', '.join(KV_FORMATS)}")
