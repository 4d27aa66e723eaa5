"""How a checkpoint says that it generates: the tokens that end a text, and sampling defaults."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...reference.sampling.sampling_params import SamplingParams
from ...registry import warn_once
from ..checkpoint.source import Source
from .tokenizer import Tokenizer
from .tokenizer_files import optional_json

_FILE = "generation_config.json"
FILTERS = "top_k", "top_p", "min_p"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_FIELDS = {name: name for name in ("temperature", *FILTERS, *_PENALTIES)} | {
    "max_new_tokens": "max_tokens"
}
#: Ways of sampling that we lack, each with the value that does not ask for it.
_LACKING = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "stop_strings": [],
    "mirostat": 0,
    "xtc_probability": 0,
}


@dataclass(frozen=True)
class Generation:
    eos_token_ids: frozenset[int]
    #: Fields of `SamplingParams`.
    defaults: Mapping[str, Any]

    def params(self, given: Mapping[str, Any], **fallbacks: Any) -> SamplingParams:
        """What the caller gave, then the model's defaults, then the caller's own fallbacks."""
        values = {**fallbacks, **self.defaults}
        if values.get("temperature") == 0 and (given.keys() & FILTERS or given.get("n", 1) != 1):
            values["temperature"] = 1  # they ask for a draw
        if isinstance(least := given.get("min_tokens"), int) and "max_tokens" in self.defaults:
            values["max_tokens"] = max(values["max_tokens"], least)
        return SamplingParams(**values | dict(given))


class Suggested(NamedTuple):
    """What a model's files say, before it is checked."""

    ends: set[int]
    #: With the keys of generation_config.json.
    settings: dict[str, Any]
    #: Where the settings are, for messages.
    where: str


def suggested_in(source: Source) -> Suggested:
    own = optional_json(source, _FILE)
    ends: set[int] = set()
    config = source.read_json("config.json")
    for name, settings in (
        ("config.json", config),
        ("config.json", config.get("text_config", {})),
        (_FILE, own),
    ):
        ends.update(_ends(f"{name} of {source.name}", settings.get("eos_token_id")))
    return Suggested(ends, own, f"{_FILE} of {source.name}")


def read_generation(
    suggested: Suggested,
    tokenizer: Tokenizer,
    vocab_size: int,
    defaults_from: str | os.PathLike[str],
) -> Generation:
    """`defaults_from` is "auto" for the model's own, "vllm" for none, or another folder."""
    ends, settings, where = suggested
    if tokenizer.exists and (eos := tokenizer.require().named.get("eos_token")):
        ends = ends | {tokenizer.specials.get(eos, -1)}
    if defaults_from == "vllm":
        settings = {}
    elif defaults_from != "auto":
        source = Source(defaults_from)
        settings, where = source.read_json(_FILE), f"{_FILE} of {source.name}"
    defaults = _defaults(where, settings)
    return Generation(frozenset(id for id in ends if 0 <= id < vocab_size), defaults)


def _ends(where: str, value: Any) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(id) is not int for id in ids):
        raise ValueError(f"{where}: eos_token_id must be an id or a list of ids, not {value!r:.40}")
    return ids


def _defaults(where: str, settings: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in settings.items() if value is not None}
    defaults = {field: settings[name] for name, field in _FIELDS.items() if name in settings}
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0
    elif settings.get("do_sample") or defaults.keys() & FILTERS:
        defaults.setdefault("temperature", 1)
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(f"{where}: {error}; generation_config='vllm' ignores it") from None
    if lacking := [name for name, off in _LACKING.items() if settings.get(name, off) != off]:
        warn_once(f"{where} suggests {', '.join(lacking)}, which verikern does not take from it.")
    return defaults
