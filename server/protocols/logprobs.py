"""Logprobs as completions and chats list them. Each token's is made as it is written."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...engine.text.tokenizer import Tokenizer
from ...reference.ops.sample import Logprob

_FLOOR = -9999.0  # JSON has no infinity

Entry = dict[int, Logprob]


def for_completion(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    entries: Sequence[Entry | None],
    offsets: Sequence[int],
    top: int,
) -> dict[str, Any]:
    """The best `top` tokens come with the one that was chosen. A prompt's first token has none."""

    def best(token: int, entry: Entry) -> dict[str, float]:
        named: dict[str, float] = {}
        for other in (*_best(entry, top), token):  # where two have one name, the likelier keeps it
            named.setdefault(_name(tokenizer, other), _value(entry[other]))
        return named

    pairs = list(zip(tokens, entries, strict=True))
    return {
        "tokens": [_name(tokenizer, token) for token in tokens],
        "token_logprobs": [entry and _value(entry[token]) for token, entry in pairs],
        "top_logprobs": [entry and partial(best, token, entry) for token, entry in pairs],
        "text_offset": offsets,
    }


def for_chat(
    tokenizer: Tokenizer, tokens: Sequence[int], entries: Sequence[Entry], top: int
) -> dict[str, Any]:
    def one(token: int, entry: Entry) -> dict[str, Any]:
        name, raw = _name(tokenizer, token), tokenizer.token_bytes(token)
        return {"token": name, "logprob": _value(entry[token]), "bytes": list(raw)}

    def with_best(token: int, entry: Entry) -> dict[str, Any]:
        return one(token, entry) | {"top_logprobs": [one(t, entry) for t in _best(entry, top)]}

    return {"content": [partial(with_best, *pair) for pair in zip(tokens, entries, strict=True)]}


def by_token_id(tokens: Sequence[int], entries: Sequence[Entry | None], top: int) -> list[Any]:
    """vLLM's `prompt_logprobs`."""

    def one(token: int, entry: Entry) -> dict[int, Any]:
        return {
            t: vars(entry[t]) | {"logprob": _value(entry[t])} for t in (token, *_best(entry, top))
        }

    return [e and partial(one, token, e) for token, e in zip(tokens, entries, strict=True)]


def _best(entry: Entry, top: int) -> list[int]:
    return sorted((t for t in entry if entry[t].rank <= top), key=lambda t: entry[t].rank)


def _value(logprob: Logprob) -> float:
    return logprob.logprob if logprob.logprob > _FLOOR else _FLOOR  # NaN too


def _name(tokenizer: Tokenizer, token: int) -> str:
    raw = tokenizer.token_bytes(token)
    try:
        return raw.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
