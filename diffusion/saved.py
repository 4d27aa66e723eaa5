"""A saved pipeline: checked from its index, then loaded with no pickle and none of its code."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..engine.checkpoint.source import download_first, read_json
from ..registry import UnsupportedError
from .extra import require
from .families import family_named

_INDEX = "model_index.json"
_LIBRARIES = ("diffusers", "transformers")
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class SavedPipeline:
    """`model` is a folder or a Hub name. Only its index is read until `load`."""

    def __init__(self, model: str) -> None:
        require("diffusers")
        self.name = model
        self._folder = Path(os.path.expanduser(model))
        self._local = bool(model) and self._folder.exists()
        if not self._local:
            self._folder = download_first(model, _INDEX).parent
        if not (self._folder / _INDEX).is_file():
            raise FileNotFoundError(f"{model} has no {_INDEX}, so it is not a diffusers pipeline")
        self.index = read_json(self._folder / _INDEX)
        self.family = family_named(self.index.get("_class_name"))
        #: Each component's library.
        self._components = {
            name: value[0]
            for name, value in self.index.items()
            if not name.startswith("_") and isinstance(value, list) and value and value[0]
        }
        for name, library in self._components.items():
            if library not in _LIBRARIES:
                raise self._own_code(name, library)

    def pipeline_class(self) -> Any:
        import diffusers

        return getattr(diffusers, self.index["_class_name"])

    def load(self, device: torch.device, dtype: torch.dtype | None) -> Any:
        """`dtype` defaults to the one that the transformer was saved in."""
        from diffusers.utils.import_utils import is_accelerate_available

        safely = {"use_safetensors": True, "trust_remote_code": False}
        kind, folder = self.pipeline_class(), self._folder
        if not self._local:
            folder = Path(kind.download(self.name, revision=folder.name, **safely))
        stored = {name: self._check(folder / name) for name in self._components}
        try:
            pipeline = kind.from_pretrained(
                str(folder),
                dtype=dtype or stored.get("transformer") or torch.float32,
                low_cpu_mem_usage=is_accelerate_available(),
                **safely,
            )
            return pipeline.to(device)
        except (
            RuntimeError,
            ImportError,
        ) as error:  # misshapen weights, memory, a tokenizer's needs
            raise ValueError(f"could not load {self.name}: {str(error).strip()}") from None

    def _check(self, component: Path) -> torch.dtype | None:
        """Refuses what diffusers would unpickle or run. Returns the dtype of the first matrix."""
        if (component / f"{self._components[component.name]}.py").exists():
            raise self._own_code(component.name, f"{self._components[component.name]}.py")
        if not component.is_dir():
            raise FileNotFoundError(f"{self.name} has no folder for its {component.name}")
        files = sorted(component.glob("*.safetensors"))
        # A file is read by its suffix, whatever the index that names it is called.
        shards = [
            str(shard)
            for index in component.glob("*.safetensors.index.json")
            for shard in read_json(index).get("weight_map", {}).values()
        ]
        pickled = any(component.glob("*.bin")) and not files
        if pickled or not all(shard.endswith(".safetensors") for shard in shards):
            raise UnsupportedError(
                f"the {component.name} of {self.name} is not saved as safetensors, "
                "and pickled weights are never loaded"
            )
        return next(filter(None, [_matrix_dtype(file) for file in files]), None)

    def _own_code(self, component: str, module: object) -> UnsupportedError:
        return UnsupportedError(
            f"the {component} of {self.name} needs {module}; only {' and '.join(_LIBRARIES)} "
            "are used, and a checkpoint's own code is never run"
        )


def _matrix_dtype(file: Path) -> torch.dtype | None:
    try:
        with safe_open(file, "pt") as tensors:
            slices = map(tensors.get_slice, tensors.keys())
            return next(
                (_DTYPES.get(s.get_dtype()) for s in slices if len(s.get_shape()) == 2), None
            )
    except SafetensorError as error:
        raise ValueError(f"{file} is cut off or not safetensors: {error}") from None
