"""Finds a config's family. Each module beside this package is one, named as its model_type."""

import pkgutil
from dataclasses import replace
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
_OTHER_SENSES = (
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\..*"
)


def families() -> list[str]:
    return [one.name for one in pkgutil.iter_modules(models.__path__) if not one.ispkg]


def describe(raw: dict[str, Any], quant_method: str | None = None) -> Description:
    """`raw` is config.json. What cannot be honoured is refused."""
    _check_type(raw)
    with errors_in("config.json"):
        refuse_foreign_code(raw)
        description = _described(raw, "model", "lm_head")
        if quant_method not in (None, *description.quant_methods):
            raise UnsupportedError(
                f"quantization_config ({quant_method}) is not implemented for "
                f"{description.model_type}; these are: {', '.join(description.quant_methods)}"
            )
    return description


def describe_complete(raw: dict[str, Any], where: str) -> Description:
    """From a config that leaves no key to its default."""
    with errors_in(where):
        return _described(raw, "model", "lm_head", complete=True)


def text_model(wrapper: Config, usual_type: str, root: str, head: str) -> Description:
    """The language model within a multimodal one, whose tensors' names start with `root`."""
    raw = {"model_type": usual_type, "dtype": wrapper["dtype"], **wrapper.raw["text_config"]}
    if "tie_word_embeddings" in wrapper.raw or not raw.get("tie_word_embeddings"):
        raw["tie_word_embeddings"] = wrapper.flag("tie_word_embeddings")
    _check_type(raw)
    if "text_config" in raw:
        raise ValueError("text_config must describe a text model")
    text = _described(raw, root, head)
    return replace(
        text,
        harmless_tensors=f"{text.harmless_tensors}|{_OTHER_SENSES}",
        renamed={"model.language_model.": f"{root}.", "lm_head.": f"{head}."},
    )


def _described(raw: dict[str, Any], root: str, head: str, complete: bool = False) -> Description:
    layers = raw.get("num_hidden_layers", len(raw.get("layers_block_type") or ()) or None)
    if "text_config" not in raw and positive_int("num_hidden_layers", layers) > _MAX_LAYERS:
        raise UnsupportedError(f"num_hidden_layers must be at most {_MAX_LAYERS}")
    config = Config(with_one_rope(raw), root, head, complete)
    family = import_module(f"{models.__name__}.{raw['model_type']}")
    description: Description = family.describe(config)
    refuse_foreign_settings(raw, config.read)
    return description


def _check_type(raw: dict[str, Any]) -> None:
    model_type, architectures = raw.get("model_type"), raw.get("architectures") or []
    if not isinstance(model_type, str):
        raise ValueError("config.json has no model_type")
    kind = "ForConditionalGeneration" if "text_config" in raw else "ForCausalLM"
    causal = not architectures or any(str(name).endswith(kind) for name in architectures)
    if model_type not in families() or not causal:
        known = (name for name in families() if not name.endswith("_text"))
        raise UnsupportedError(
            f"architecture {', '.join(map(str, architectures)) or model_type} (model_type "
            f"{model_type!r}) is not supported; these causal LMs are: {', '.join(known)}"
        )
