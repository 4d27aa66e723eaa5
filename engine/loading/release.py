"""A model as it is published: safetensors with JSON files beside them, or GGUF."""

import os
from pathlib import Path
from typing import Protocol

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.files import TensorFiles, at_hand, refuse_adapter
from ..checkpoint.gguf.locate import named_file, only_file
from ..checkpoint.quantization import read_quantization, read_side_files
from ..checkpoint.safetensors import Safetensors
from ..checkpoint.source import Source
from ..models.common.description import Description
from ..models.common.families import describe
from ..text.generation import Suggested, suggested_in
from ..text.tokenizer import Tokenizer
from ..text.tokenizer_files import read_tokenizer


class Release(Protocol):
    name: str
    description: Description

    def checkpoint(self, *, fetch: bool) -> Checkpoint:
        """Unless told to fetch them, it has files only if they are at hand."""

    def tokenizer(self) -> Tokenizer: ...

    def suggested(self) -> Suggested: ...


def open_release(model: str | os.PathLike[str], revision: str | None) -> Release:
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if name and isinstance(name, str) and (path := named_file(name, revision)):
        return _gguf(name, path)
    try:
        source = Source(model, revision)
    except FileNotFoundError:
        if path := only_file(name, revision):
            return _gguf(name, path)
        raise
    # Many repositories of GGUF files have a config.json too.
    if not at_hand(source) and (path := only_file(name, revision)):
        return _gguf(name, path)
    return _Folder(source)


def open_tokenizer(model: str, revision: str | None) -> Tokenizer:
    if path := named_file(model, revision):
        return _gguf(model, path).tokenizer()
    source = Source(model, revision, first="tokenizer_config.json")
    return Tokenizer(source, read_tokenizer(source))


def _gguf(name: str, path: Path) -> Release:
    from .gguf_release import GgufRelease  # only now, as it imports `gguf`

    return GgufRelease(name, path)


class _Folder:
    def __init__(self, source: Source) -> None:
        self._source, self.name = source, source.name
        refuse_adapter(source)
        config = source.read_json("config.json")
        self._quantization = stored = read_quantization(config, read_side_files(source, config))
        self.description = describe(config, stored.method if stored else None)

    def checkpoint(self, *, fetch: bool) -> Checkpoint:
        has_files = fetch or at_hand(self._source)
        files = TensorFiles(self._source, self.description.renamed) if has_files else None
        return Safetensors(self.name, self._quantization, self.description.dtype, files)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._source, read_tokenizer(self._source))

    def suggested(self) -> Suggested:
        return suggested_in(self._source)
