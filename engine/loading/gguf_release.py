"""A model that is one GGUF file, or the splits of one."""

from pathlib import Path

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.gguf.architectures import translate
from ..checkpoint.gguf.header import read_header
from ..checkpoint.gguf.tensors import GgufTensors
from ..models.common.families import describe_complete
from ..text.generation import Suggested
from ..text.tokenizer import Tokenizer
from ..text.tokenizer_gguf import suggested_in, tokenizer_in

#: What stands in for each of a folder's files.
_KEYS = {
    "tokenizer.json": "tokenizer.ggml.tokens",
    "chat_template.jinja": "tokenizer.chat_template",
}


class GgufRelease:
    def __init__(self, name: str, path: Path) -> None:
        self.name, self._header = name, read_header(path)
        self._translation = translate(self._header, name)
        self.description = describe_complete(self._translation.config, name)

    def checkpoint(self, *, fetch: bool) -> Checkpoint:
        return GgufTensors(self.name, self._header, self._translation)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(_Metadata(self.name), tokenizer_in(self._header.metadata, self.name))

    def suggested(self) -> Suggested:
        return suggested_in(self._header.metadata, self.name)


class _Metadata:
    def __init__(self, name: str) -> None:
        self.name = name

    def unreached(self, name: str) -> bool:
        return False

    def missing(self, name: str) -> str:
        return f"{_KEYS[name]} is missing from {self.name}"
