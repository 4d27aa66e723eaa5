"""Text to token ids, and each token's bytes."""

import functools
import re
from typing import Any, Protocol

import tokenizers

from .tokenizer_files import TokenizerFiles

# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 upwards.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_NEIGHBOUR = "a"
_BEFORE_A_WORD = "\n", "("
_REMEMBERED_WORDS = 1024


class Provenance(Protocol):
    """Where a tokenizer is from. It is asked about the files that a model's folder would have."""

    name: str

    def unreached(self, name: str) -> bool:
        """Whether it could not tell if the model has this."""

    def missing(self, name: str) -> str:
        """Says why it is not there."""


class Tokenizer:
    """A model without tokenizer files still takes and gives token ids; its text is empty."""

    def __init__(self, source: Provenance, files: TokenizerFiles | None) -> None:
        self.source, self._files = source, files
        self.exists = files is not None
        #: The tokens that are matched whole, before the rest of a text is split.
        self.added = files.backend.get_added_tokens_decoder() if files else {}
        self.added_ids = {one.content: id for id, one in self.added.items()}
        special = files.special if files else ()
        #: Those of them that are no part of any text, by their spellings.
        self.specials = {
            one.content: id for id, one in self.added.items() if one.content in special
        }
        self.special_ids = frozenset(self.specials.values())
        self._bytes: dict[tuple[int, bool], bytes] = {}
        self._spellings: dict[str, list[list[int]]] = {}

    def require(self) -> TokenizerFiles:
        if self._files is None:
            raise ValueError(
                f"{self.source.missing('tokenizer.json')}, so it cannot work with text; "
                "give {'prompt_token_ids': [...]}"
            )
        return self._files

    @functools.cached_property
    def for_transformers(self) -> Any:
        """A copy, as transformers keeps each call's padding and truncation in the backend."""
        from transformers import PreTrainedTokenizerFast

        files = self.require()
        usual = PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES
        # It would add any other token to the vocabulary.
        settings = {r: t for r, t in files.named.items() if r in usual and t in self.specials}
        for name in ("model_max_length", "padding_side", "truncation_side"):
            if files.settings.get(name) is not None:
                settings[name] = files.settings[name]
        templates = dict(files.templates)
        return PreTrainedTokenizerFast(
            tokenizer_object=files.backend,
            chat_template=templates if len(templates) > 1 else templates.get("default"),
            name_or_path=self.source.name,
            **settings,
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        ids: list[int] = encoding(self.require().backend, text, add_special_tokens).ids
        return ids

    def offsets(self, text: str) -> list[int]:
        """Where each token of a prompt starts. What the tokenizer adds, as a BOS, has no length."""
        offsets, reached = [], 0
        for start, end in encoding(self.require().backend, text, True).offsets:
            # A span may leave out its token's leading space, or be shared by a character's bytes.
            offsets.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return offsets

    def token_bytes(self, token: int, *, opening: bool = False) -> bytes:
        """What a token adds to a text. One that opens the text may drop its leading space."""
        if (key := (token, opening)) not in self._bytes:
            self._bytes[key] = self._decode(token, opening)
        return self._bytes[key]

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def spellings(self, word: str) -> list[list[int]]:
        """A bad word's tokens: as a text starts, after a space, and with no space before it."""
        if (found := self._spellings.get(word)) is None:
            if len(self._spellings) >= _REMEMBERED_WORDS:
                self._spellings = {}
            self._spellings[word] = found = self._spell(word.lstrip() or word)
        return found

    def _spell(self, word: str) -> list[list[int]]:
        encode = functools.partial(self.encode, add_special_tokens=False)
        ways = {tuple(encode(word)), tuple(encode(" " + word))}
        for before in _BEFORE_A_WORD:
            start, whole = encode(before), encode(before + word)
            if whole[: len(start)] == start:
                ways.add(tuple(whole[len(start) :]))
        ways.discard(())
        # Where a space is a token of its own, the spelling without it already covers the word.
        return [list(way) for way in sorted(ways) if way[1:] not in ways]

    def _decode(self, token: int, opening: bool) -> bytes:
        """A decoder treats a text's ends apart, so the token is decoded between neighbours."""
        if not self._files or (piece := self._files.backend.id_to_token(token)) is None:
            return b""
        if token in self.special_ids:
            return str(self.added[token].content).encode()
        decoder = self._files.backend.decoder
        decode = decoder.decode if decoder else " ".join
        before, after = decode([_NEIGHBOUR]), decode([_NEIGHBOUR] * 2)[len(_NEIGHBOUR) :]
        if opening:
            text = decode([piece, _NEIGHBOUR]).removesuffix(after)
        else:
            text = decode([_NEIGHBOUR, piece, _NEIGHBOUR]).removeprefix(before).removesuffix(after)
        if "\ufffd" not in text or "\ufffd" in piece:
            return str(text).encode()
        if token in self.added:  # its letters were taken for a byte-level vocabulary's
            return str(self.added[token].content).encode()
        if re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(piece.translate(_BYTE_LEVEL), "latin-1")


def encoding(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
    # Unlike `encode`, this lets other threads run meanwhile.
    return backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
