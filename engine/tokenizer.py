"""The model's tokenizer and chat template, through transformers."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..registry import warn_once
from .config import ModelConfig
from .source import Source

Message = Mapping[str, Any]

_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json"
_COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
)
# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 upwards.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    """A model without tokenizer files still takes and gives token ids; its text is empty."""

    def __init__(self, source: Source, config: ModelConfig) -> None:
        self._source = source
        self._inner = _load(source, config)
        self._token_texts: dict[int, str] = {}
        settings = "generation_config.json"
        ends = (
            config.parsed.eos_token_id,
            source.read_json(settings).get("eos_token_id") if source.find(settings) else None,
            getattr(self._inner, "eos_token_id", None),
        )
        needed = [settings, "tokenizer_config.json"]
        if not self.has_chat_template:
            needed.append("chat_template.jinja")
        for name in filter(source.unreached, needed):
            warn_once(f"{source.missing(name)}, so a chat template or stop tokens may be missing.")
        ids = {i for end in ends for i in (end if isinstance(end, list) else [end])}
        self.eos_token_ids = frozenset(
            i for i in ids if type(i) is int and 0 <= i < config.vocab_size
        )

    @property
    def exists(self) -> bool:
        return self._inner is not None

    @property
    def has_chat_template(self) -> bool:
        return bool(getattr(self._inner, "chat_template", None))

    def require(self) -> Any:
        if self._inner is None:
            raise ValueError(
                f"{self._source.missing('tokenizer.json')}, so it cannot work with text; "
                "give {'prompt_token_ids': [...]}"
            )
        return self._inner

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
        return list(
            self.require().encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def decode(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        if self._inner is None:
            return ""
        return str(self._inner.decode(ids, skip_special_tokens, clean_up_tokenization_spaces=False))

    def token_text(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = self.decode([token], skip_special_tokens=False)
        return self._token_texts[token]

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for. Its text alone loses a leading space, or part of a character."""
        piece = self._inner.convert_ids_to_tokens(token) if self.exists else None
        text = self.token_text(token)
        if piece is None or piece == text:
            return text.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if "\ufffd" in text and max(raw := piece.translate(_BYTE_LEVEL)) <= "\xff":
            return bytes(raw, "latin-1")
        return bytes(piece.replace("▁", " ") if piece.startswith("▁") else text, "utf-8")

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt that asks for the assistant's turn. It has its own special tokens."""
        tokenizer = self.require()
        if not self.has_chat_template:
            cause = self._source.missing("chat_template.jinja")
            raise ValueError(f"there is no chat template ({cause}); give a plain prompt")
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise ValueError("messages must be a non-empty list of {'role': ..., 'content': ...}")
        conversation = list(map(_plain_message, messages))
        options = {"add_generation_prompt": True, **variables, "tokenize": False}
        try:
            return str(tokenizer.apply_chat_template(conversation, **options))
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template refused these messages: {error}") from None

    def spellings(self, word: str) -> list[list[int]]:
        """A bad word's tokens, both bare and after a space."""
        bare = self.encode(word.lstrip() or word, add_special_tokens=False)
        spaced = self.encode(" " + word.lstrip(), add_special_tokens=False)
        # Where the space is a token of its own, the bare spelling already covers the word.
        return [ids for ids in ([bare] if spaced[-len(bare) :] == bare else [bare, spaced]) if ids]


def _plain_message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError("each message must be a dict with a 'role' and a 'content'")
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ValueError("a message's 'content' must be a string, or a list of text parts")
    return {**message, "content": content or ""}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _load(source: Source, config: ModelConfig) -> Any:
    if not any(map(source.find, _VOCABULARIES)):
        return None
    for name in _COMPANIONS:
        if source.find(name) and name.endswith(".json"):
            source.read_json(name)
    from transformers import AutoTokenizer

    config.parsed.name_or_path = source.name
    try:
        with _without_boms(source.folder) as folder:
            return AutoTokenizer.from_pretrained(
                folder, config=config.parsed, trust_remote_code=False, local_files_only=True
            )
    except Exception as error:  # the tokenizers library raises plain Exception
        if source.find("tokenizer.json"):
            source.read_json("tokenizer.json")
        cause = " ".join(str(error).split())
        raise ValueError(f"the tokenizer of {source.name} did not load: {cause}") from None


@contextmanager
def _without_boms(folder: Path) -> Iterator[Path]:
    """The folder, or a clean copy. transformers fails on a BOM, or puts it in every chat prompt."""
    paths = (folder / name for name in (*_VOCABULARIES, *_COMPANIONS, "config.json"))
    files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    if not any(content.startswith(BOM_UTF8) for content in files.values()):
        yield folder
        return
    with TemporaryDirectory() as copy:
        for name, content in files.items():
            Path(copy, name).write_bytes(content.removeprefix(BOM_UTF8))
        yield Path(copy)
