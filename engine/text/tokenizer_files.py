"""A checkpoint's tokenizer as its files have it. No library's class adds a default of its own."""

from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import AddedToken

from ..checkpoint.source import Source
from .sentencepiece_model import converted

_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


@dataclass(frozen=True)
class TokenizerFiles:
    backend: tokenizers.Tokenizer
    #: The spellings of the tokens that are no part of any text.
    special: set[str]
    #: The tokens that have a role, such as {"eos_token": "</s>"}.
    named: dict[str, str]
    #: By name. A checkpoint with one template calls it "default".
    templates: dict[str, str]
    #: Of tokenizer_config.json.
    settings: dict[str, Any]


def read_tokenizer(source: Source) -> TokenizerFiles | None:
    """None if it has no vocabulary."""
    vocabulary = next(filter(source.find, ("tokenizer.json", "tokenizer.model", "vocab.json")), "")
    if not vocabulary:
        return None
    settings = optional_json(source, _SETTINGS)
    if source.find(older := "special_tokens_map.json"):
        settings = source.read_json(older) | {k: v for k, v in settings.items() if v is not None}
    if not settings.get("added_tokens_decoder") and source.find(older := "added_tokens.json"):
        ids = source.read_json(older).items()
        settings["added_tokens_decoder"] = {str(id): {"content": token} for token, id in ids}
    if not isinstance(length := settings.get("model_max_length"), int | float | None):
        raise ValueError(
            f"{_SETTINGS} of {source.name}: model_max_length must be a number, not {length!r:.40}"
        )
    try:
        backend, implied = _backend(source, vocabulary, settings)
    except OSError:
        raise
    except Exception as error:  # the libraries raise many types, even plain Exception
        cause = " ".join(str(error).split())
        raise ValueError(f"{vocabulary} of {source.name} did not load: {cause}") from None
    settings = implied | settings
    backend.no_truncation()
    backend.no_padding()
    try:
        named = _named(settings)
        special = _special_tokens(backend, settings, named)
        templates = _templates(settings.get("chat_template") or [])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"{_SETTINGS} of {source.name}: {cause}") from None
    if not templates and source.find(processors := "chat_template.json"):  # a multimodal model's
        templates = {"default": str(source.read_json(processors).get("chat_template"))}
    if source.find(_TEMPLATE):
        templates = {"default": _read_text(source, _TEMPLATE)}
    return TokenizerFiles(backend, special, named, templates, settings)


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


def _backend(
    source: Source, name: str, settings: dict[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """With the tokens that the vocabulary's own file names."""
    if name == "tokenizer.json":
        return tokenizers.Tokenizer.from_str(_read_text(source, name)), {}
    if name == "tokenizer.model":
        return converted(source.require(name).read_bytes(), settings)
    from transformers import AutoConfig, AutoTokenizer

    source.require("merges.txt")
    config = AutoConfig.for_model(source.read_json("config.json")["model_type"])
    only_these_files = {"trust_remote_code": False, "local_files_only": True}
    loaded = AutoTokenizer.from_pretrained(source.folder, config=config, **only_these_files)
    return loaded.backend_tokenizer, {}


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
        if token and role.endswith("_token") and not isinstance(token, bool)
    }


def _special_tokens(
    backend: tokenizers.Tokenizer, settings: dict[str, Any], named: dict[str, str]
) -> set[str]:
    """All that any file calls special. Tokens that only the settings declare are added first."""
    added = backend.get_added_tokens_decoder().values()
    known, special = {one.content for one in added}, {one.content for one in added if one.special}
    declared = {int(id): t for id, t in (settings.get("added_tokens_decoder") or {}).items()}
    for id, token in sorted(declared.items()):
        flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        if (spelling := _spelling(token)) not in known:
            backend.add_tokens([AddedToken(spelling, **flags)])
            known.add(spelling)
        if (actual := backend.token_to_id(spelling)) != id:
            raise ValueError(f"{spelling!r} has the id {id}, but the vocabulary gives it {actual}")
        if flags.get("special"):
            special.add(spelling)
    if "eos_token" in named and backend.token_to_id(named["eos_token"]) is None:
        raise ValueError(f"eos_token {named['eos_token']!r} is not in the vocabulary")
    listed = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    ends = [named[role] for role in ("bos_token", "eos_token") if role in named]
    for spelling in (*ends, *map(_spelling, listed)):
        if spelling not in known and backend.token_to_id(spelling) is not None:
            backend.add_special_tokens([spelling])
        special.add(spelling)
    return special | set(named.values())


def _templates(written: Any) -> dict[str, str]:
    each = [{"name": "default", "template": written}] if isinstance(written, str) else written
    if not isinstance(each, list) or not all(isinstance(one["template"], str) for one in each):
        raise ValueError("chat_template must be a string, or a list of named templates")
    return {one["name"]: one["template"] for one in each}
