"""The tokenizer, chat templates and sampling defaults in a GGUF file's metadata."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from ...registry import UnsupportedError
from ..checkpoint.settings import Settings, errors_in, shown
from .generation import Suggested
from .sentencepiece_model import SPACE, merges_of, pieces_decoder
from .tokenizer_files import TokenizerFiles

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
#: The longest real token has 256 characters, and the largest vocabulary 2 million in all.
_LONGEST_TOKEN, _MOST_CHARACTERS = 1024, 1 << 23

_SHORT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    marks = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join((_SHORT, f"{_LEAD}[{letters}]+", digits, marks, _SPACES))


def _by_case(digits: str, tail: str = "", but: str = "", ends: str = r"\r\n/") -> str:
    upper, lower = (f"[{one}&&[^{but}]]" if but else one for one in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{tail}", f"{_LEAD}{upper}+{lower}*{tail}"
    return "|".join((*words, digits, rf" ?[^\s\p{{L}}\p{{N}}]+[{ends}]*", _SPACES))


class _Splitting(NamedTuple):
    #: A text is split at the matches of each in turn. With none, spaces are as in SentencePiece.
    patterns: tuple[str, ...]
    #: Whether a word that is a token is taken whole, whatever the merges would make of it.
    whole_words: bool = False
    #: Whether a text starts with BOS, where the file does not say.
    bos: bool = False


_DEEPSEEK_3 = (
    _THREE,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_CODER = r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _ONE
_KIMI = r"\p{Han}+|" + _by_case(_THREE, f"{_SHORT}?", r"\p{Han}", r"\r\n")
#: By the values of tokenizer.ggml.pre.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 mpt olmo mellum gigachat trillion granite-docling": _Splitting((_GPT_2,)),
        "refact starcoder smollm command-r exaone minerva-7b mellum2": _Splitting((_ONE, _GPT_2)),
        "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": _Splitting(
            (_by_words(_THREE),), whole_words=True, bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": _Splitting((_by_words(_THREE),)),
        "glm4 glm5": _Splitting((_by_words(_THREE),), whole_words=True),
        "qwen2 deepseek-r1-qwen stablelm2 megrez solar-open": _Splitting((_by_words(_ONE),)),
        "qwen35": _Splitting((_by_words(_ONE, r"\p{L}\p{M}"),)),
        "tekken pixtral": _Splitting((_by_case(_ONE),), whole_words=True, bos=True),
        "gpt-4o llama4 kanana2": _Splitting((_by_case(_THREE, f"{_SHORT}?"),)),
        "deepseek-v3 joyai-llm": _Splitting(_DEEPSEEK_3),
        "deepseek-coder": _Splitting(_DEEPSEEK_CODER),
        "kimi-k2": _Splitting((_KIMI,)),
        "gemma4 granite-embed-multi-311m": _Splitting((), bos=True),
    }.items()
    for name in names.split()
}
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "mask": "mask"}
#: A file lists one or two of the tokens that end a turn. llama.cpp knows the rest by spelling.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "[EOT]", "[EOS]", "<EOT>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "mirostat": "mirostat",
    "xtc_probability": "xtc_probability",
}


def tokenizer_in(metadata: Mapping[str, Any], where: str) -> TokenizerFiles | None:
    """None if it has no vocabulary."""
    keys = _keys(metadata)
    with errors_in(where):
        try:
            kind = keys.one_of("model", "none", "no_vocab", "gpt2", "llama", "gemma4")
            return None if kind in ("none", "no_vocab") else _read(kind, keys, metadata)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}; tokenizer= can name the original model") from None


def suggested_in(metadata: Mapping[str, Any], where: str) -> Suggested:
    with errors_in(where):
        keys = _keys(metadata)
        ends = _ends(keys, keys.strings("tokens"))
    settings = {ours: metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    settings["suppress_tokens"] = keys.get("suppress_tokens")
    return Suggested(ends, settings, f"general.sampling of {where}")


def _keys(metadata: Mapping[str, Any]) -> Settings:
    own = {key.removeprefix(_PREFIX): v for key, v in metadata.items() if key.startswith(_PREFIX)}
    return Settings(own, _PREFIX[:-1])


def _read(kind: str, keys: Settings, metadata: Mapping[str, Any]) -> TokenizerFiles:
    tokens, types = _tokens(keys)
    used = max((id for id, type in enumerate(types) if type != TokenType.UNUSED), default=-1) + 1
    ids = dict(zip(tokens[:used], range(used), strict=False))
    if len(ids) != used:
        twice = next(token for id, token in enumerate(tokens) if ids[token] != id)
        raise ValueError(f"{_PREFIX}tokens has {shown(twice)} twice")
    usual = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    roles = {role: _id(keys, role, tokens, usual.get(role)) for role in _ROLES}
    known = ((role, id) for role, id in roles.items() if id is not None and id < used)
    named = {f"{_ROLES[role]}_token": tokens[id] for role, id in known}
    backend, starts = _backend(kind, keys, ids, named.get("unk_token"))
    special = _ends(keys, tokens) | {
        id for id, type in enumerate(types) if type in (TokenType.CONTROL, TokenType.UNKNOWN)
    }
    added = special | {id for id, type in enumerate(types) if type == TokenType.USER_DEFINED}
    # GGUF has no flags for a token. llama.cpp knows Phi-3's by the model's name.
    name = str(metadata.get("general.name")).lower()
    strips = "phi-3" in name or "phi3" in name
    backend.add_tokens(
        [
            AddedToken(
                tokens[id],
                special=id in special,
                normalized=False,
                rstrip=strips and tokens[id] not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for id in sorted(added)
            if id < used
        ]
    )
    # Some of Gemma 4's files say that it has no BOS, and it writes nonsense without one.
    starts = keys.flag("add_bos_token", starts) or kind == "gemma4"
    around = {"bos_token": starts, "eos_token": keys.flag("add_eos_token")}
    around = {role: True for role, wanted in around.items() if wanted and role in named}
    backend.post_processor = processors.TemplateProcessing(
        [name for name in ("bos_token", "$A", "eos_token") if name in ("$A", *around)],
        special_tokens=[{"id": r, "ids": [ids[named[r]]], "tokens": [named[r]]} for r in around],
    )
    for key in ("add_padding_token", "add_unknown_token"):
        keys.one_of(key, False)
    keys.harmless("add_sep_token", "token_type_count", "clean_spaces", "suppress_tokens")
    keys.harmless("scores", "merges", *(key for key in keys.names() if key.endswith("_token_id")))
    keys.refuse_the_rest()
    spellings = {tokens[id] for id in special} | set(named.values())
    return TokenizerFiles(backend, spellings, named, _templates(metadata), {})


def _tokens(keys: Settings) -> tuple[list[str], list[int]]:
    tokens = [token or f"[EMPTY_{id}]" for id, token in enumerate(keys.strings("tokens"))]
    lengths = list(map(len, tokens))
    if not tokens or max(lengths) > _LONGEST_TOKEN or sum(lengths) > _MOST_CHARACTERS:
        raise ValueError(
            f"{_PREFIX}tokens must have tokens, of at most {_LONGEST_TOKEN:,} characters each and "
            f"{_MOST_CHARACTERS:,} in all"
        )
    return tokens, _for_each_token(keys, "token_type", len(tokens), TokenType.NORMAL)


def _for_each_token(keys: Settings, key: str, count: int, default: int) -> list[Any]:
    values = keys.get(key, [default] * count)
    if not isinstance(values, list) or len(values) < count or isinstance(values[0], str):
        raise ValueError(f"{_PREFIX}{key} must have a number for each of {count:,} tokens")
    return values[:count]


def _id(keys: Settings, role: str, tokens: list[str], default: int | None = None) -> int | None:
    id = keys.get(key := f"{role}_token_id", default)
    if id is not None and type(id) is not int:
        raise ValueError(f"{_PREFIX}{key} must be an id, not {shown(id)}")
    if id is None or id in range(len(tokens)):
        return id
    if role in ("bos", "eos") and tokens:
        raise ValueError(f"{_PREFIX}{key} is {id}, but there are {len(tokens):,} tokens")
    return None  # converters have written -1 for a token that the model lacks


def _ends(keys: Settings, tokens: list[str]) -> set[int]:
    spelled = {token: id for id, token in enumerate(tokens) if token in _ENDS}
    if spelled.keys() & {"<|call|>", "<|calls|>"}:  # there it ends a message within a turn
        spelled.pop("<|end|>", None)
    eos = _id(keys, "eos", tokens, 2 if keys.get("model") == "llama" else None)
    listed = eos, _id(keys, "eot", tokens), _id(keys, "eom", tokens)
    return {*spelled.values(), *(id for id in listed if id is not None)}


def _backend(
    kind: str, keys: Settings, ids: dict[str, int], unknown: str | None
) -> tuple[Tokenizer, bool]:
    """With whether a text starts with BOS, where the file does not say."""
    name = "gemma4" if kind == "gemma4" else keys.get("pre", "default")
    keys.harmless("pre")
    for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
        keys.one_of(key, False)
    steps: list[Any] = [normalizers.NFC()] * keys.flag("normalizer.nfc")
    scheme = keys.one_of("metaspace.prepend_scheme", None, "first", "always", "never")
    prefixed = keys.flag("add_space_prefix", kind == "llama") and kind == "llama"
    if kind == "llama":
        scores = _for_each_token(keys, "scores", len(ids), 0)
        splitting, merges = _Splitting((), bos=True), merges_of(ids, scores)
    elif not isinstance(name, str) or name not in SPLITTINGS:
        raise UnsupportedError(f"{_PREFIX}pre={shown(name)} is not implemented")
    else:
        splitting, merges = SPLITTINGS[name], _merges(keys, ids)
    if splitting.patterns:
        backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
        splits = [splitters.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        bytewise = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = splitters.Sequence([*splits, bytewise])
        backend.decoder = decoders.ByteLevel()
    else:
        fallbacks = {"unk_token": unknown, "fuse_unk": True} if unknown else {}
        backend = Tokenizer(models.BPE(ids, merges, byte_fallback=True, **fallbacks))
        if scheme == "first":
            backend.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
        elif prefixed := prefixed and scheme != "never":
            steps.append(normalizers.Prepend(SPACE))
        steps.append(normalizers.Replace(" ", SPACE))
        backend.decoder = pieces_decoder(prefixed or scheme == "first")
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    return backend, splitting.bos


def _merges(keys: Settings, ids: dict[str, int]) -> list[tuple[str, str]]:
    """`tokenizers` would panic at some of the faults that are looked for here."""
    if not (written := keys.strings("merges")):
        raise ValueError(f"{_PREFIX}merges is missing")
    merges = [merge.partition(" ")[::2] for merge in written]
    if not ids.keys() >= {*chain.from_iterable(merges), *map("".join, merges)}:
        odd = next(" ".join(pair) for pair in merges if not ids.keys() >= {*pair, "".join(pair)})
        raise ValueError(f"{_PREFIX}merges has {shown(odd)}, which is not of its tokens")
    return merges


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    templates = {}
    for key, template in metadata.items():
        if f"{key}.".startswith(f"{_TEMPLATE}."):
            if not isinstance(template, str):
                raise ValueError(f"{key} must be a string")
            templates[key.removeprefix(_TEMPLATE)[1:] or "default"] = template
    return templates
