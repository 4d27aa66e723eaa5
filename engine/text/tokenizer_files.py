"""A checkpoint's tokenizer as its files have it. No library's class adds a default of its own."""

import re
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import AddedToken

from ..checkpoint.source import Source

_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


@dataclass(frozen=True)
class TokenizerFiles:
    backend: tokenizers.Tokenizer
    #: The tokens that have a role, such as {"eos_token": "</s>"}.
    named: dict[str, str]
    #: By name. A checkpoint with one template calls it "default".
    templates: dict[str, str]
    #: Of tokenizer_config.json.
    settings: dict[str, Any]


def read_tokenizer(source: Source, model_config: Any) -> TokenizerFiles | None:
    """None if it has no vocabulary. `model_config` is transformers'."""
    vocabulary = next(filter(source.find, ("tokenizer.json", "tokenizer.model", "vocab.json")), "")
    if not vocabulary:
        return None
    settings = optional_json(source, _SETTINGS)
    if source.find(older := "special_tokens_map.json"):
        settings = source.read_json(older) | {k: v for k, v in settings.items() if v is not None}
    if not isinstance(length := settings.get("model_max_length"), int | float | None):
        raise ValueError(
            f"{_SETTINGS} of {source.name}: model_max_length must be a number, not {length!r:.40}"
        )
    if vocabulary == "tokenizer.json":
        backend = _as_written(source)
    else:
        backend, implied = _converted(source, vocabulary, model_config, settings)
        settings = implied | settings
    backend.no_truncation()
    backend.no_padding()
    try:
        named = _named(settings)
        _add_missing_tokens(backend, settings, named)
        templates = _templates(settings.get("chat_template") or [])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{_SETTINGS} of {source.name}: {cause}") from None
    if source.find(_TEMPLATE):
        templates = {"default": _read_text(source, _TEMPLATE)}
    return TokenizerFiles(backend, named, templates, settings)


def optional_json(source: Source, name: str) -> dict[str, Any]:
    """Empty if the model lacks the file. Not knowing is an error: it may hold stop tokens."""
    if source.find(name):
        return source.read_json(name)
    if source.unreached(name):
        raise FileNotFoundError(
            f"{source.missing(name)}; connect once, or give the model's folder if it has none"
        )
    return {}


def _read_text(source: Source, name: str) -> str:
    try:
        return source.require(name).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{name} of {source.name} is not UTF-8 text") from None


def _as_written(source: Source) -> tokenizers.Tokenizer:
    text = _read_text(source, "tokenizer.json")
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        raise ValueError(f"tokenizer.json of {source.name} did not load: {error}") from None


def _converted(
    source: Source, name: str, model_config: Any, settings: dict[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """An older vocabulary, and the tokens that it names itself."""
    from transformers import AutoTokenizer

    for companion in ("merges.txt", "added_tokens.json"):
        source.find(companion)  # downloads it
    implied, arguments = {}, {}
    try:
        if name == "tokenizer.model":
            from sentencepiece import SentencePieceProcessor

            pieces = SentencePieceProcessor(str(source.require(name)))
            ids = {"bos_token": pieces.bos_id(), "eos_token": pieces.eos_id()}
            implied = {role: pieces.id_to_piece(id) for role, id in ids.items() if id >= 0}
            arguments["add_bos_token"] = settings.get("add_bos_token", "bos_token" in implied)
        converted = AutoTokenizer.from_pretrained(
            source.folder,
            config=model_config,
            trust_remote_code=False,
            local_files_only=True,
            **arguments,
        )
        return converted.backend_tokenizer, implied
    except Exception as error:  # of many types
        cause = " ".join(str(error).split())
        raise ValueError(f"{name} of {source.name} did not load: {cause}") from None


def _spelling(token: Any) -> str:
    spelling = token["content"] if isinstance(token, dict) else token
    if not isinstance(spelling, str):
        raise ValueError(f"a token must be a string, not {spelling!r:.40}")
    return spelling


def _named(settings: dict[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    entries = settings | (extra if isinstance(extra, dict) else {})
    return {
        role: _spelling(token)
        for role, token in entries.items()
        if token and re.fullmatch(r"(?!add_).+_token", role)
    }


def _add_missing_tokens(
    backend: tokenizers.Tokenizer, settings: dict[str, Any], named: dict[str, str]
) -> None:
    """A fine-tune may declare its new tokens only in the settings."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    declared = {int(id): t for id, t in (settings.get("added_tokens_decoder") or {}).items()}
    for id, token in sorted(declared.items()):
        if (spelling := _spelling(token)) not in known:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            backend.add_tokens([AddedToken(spelling, **flags)])
            known.add(spelling)
        if (actual := backend.token_to_id(spelling)) != id:
            raise ValueError(f"{spelling!r} has the id {id}, but the vocabulary gives it {actual}")
    listed = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    ends = [named[role] for role in ("bos_token", "eos_token") if role in named]
    for spelling in (*ends, *map(_spelling, listed)):
        if spelling not in known and backend.token_to_id(spelling) is not None:
            backend.add_special_tokens([spelling])


def _templates(written: Any) -> dict[str, str]:
    each = [{"name": "default", "template": written}] if isinstance(written, str) else written
    if not isinstance(each, list) or not all(isinstance(one["template"], str) for one in each):
        raise ValueError("chat_template must be a string, or a list of named templates")
    return {one["name"]: one["template"] for one in each}
