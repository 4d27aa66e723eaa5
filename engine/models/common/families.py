"""Finds a config's family. Each module beside this package is one, named as its model_type."""

import pkgutil
from importlib import import_module
from typing import Any

from ....ops.checks import positive_int
from ....registry import UnsupportedError
from ... import models
from ...checkpoint.settings import errors_in
from .config import Config
from .description import Description
from .foreign_settings import refuse_foreign_code, refuse_foreign_settings
from .rope import with_one_rope

_MAX_LAYERS = 4096


def families() -> list[str]:
    return [one.name for one in pkgutil.iter_modules(models.__path__) if not one.ispkg]


def describe(raw: dict[str, Any], quant_method: str | None = None) -> Description:
    """`raw` is config.json. What cannot be honoured is refused."""
    family = import_module(f"{models.__name__}.{_model_type(raw)}")
    with errors_in("config.json"):
        if positive_int("num_hidden_layers", raw.get("num_hidden_layers")) > _MAX_LAYERS:
            raise UnsupportedError(f"num_hidden_layers must be at most {_MAX_LAYERS}")
        refuse_foreign_code(raw)
        config = Config(with_one_rope(raw))
        description: Description = family.describe(config)
        refuse_foreign_settings(raw, config.read)
        if quant_method not in (None, *description.quant_methods):
            raise UnsupportedError(
                f"quantization_config ({quant_method}) is not implemented for "
                f"{description.model_type}; these are: {', '.join(description.quant_methods)}"
            )
    return description


def _model_type(raw: dict[str, Any]) -> str:
    model_type, architectures = raw.get("model_type"), raw.get("architectures") or []
    if not isinstance(model_type, str):
        raise ValueError("config.json has no model_type")
    causal = not architectures or any(str(name).endswith("ForCausalLM") for name in architectures)
    if model_type not in families() or not causal:
        raise UnsupportedError(
            f"architecture {', '.join(map(str, architectures)) or model_type} (model_type "
            f"{model_type!r}) is not supported; these causal LMs are: {', '.join(families())}"
        )
    return model_type
