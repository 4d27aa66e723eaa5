"""Compiles Lark grammars for one vocabulary, and says which tokens a completion may take next."""

import functools
import re
from collections.abc import Collection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ...reference.sampling.structured_outputs import StructuredOutputsParams
from ...registry import UnsupportedError
from ...registry.forks import fork_safe_lock
from .grammar import expression
from .tokenizer import Tokenizer

_REMEMBERED_GRAMMARS = 16
_MESSAGE_LENGTH = 400
_UNSUPPORTED = re.compile(
    "Unimplemented|not supported|only supported|Unknown format|too (big|many)"
)


class Grammars:
    """Any thread may compile, and the others run meanwhile.

    Special tokens, and added ones such as <think>, match no string or regex. A grammar names one
    by its id, as in <[7]>.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos = tokenizer, vocab_size, eos
        self._lock = fork_safe_lock()
        self._vocabulary: LLTokenizer | None = None
        self._compiled = functools.lru_cache(_REMEMBERED_GRAMMARS)(_compile)

    def vocabulary(self) -> LLTokenizer:
        """The first call indexes the tokens, which takes a second or so."""
        with self._lock:
            if self._vocabulary is None:
                tokens = _Tokens(self._tokenizer, self._vocab_size, self._eos)
                self._vocabulary = LLTokenizer(TokenizerWrapper(tokens))
            return self._vocabulary

    def compile(self, lark: str, name: str, scope: bytes = b"") -> "Grammar":
        """Errors call the grammar `name`. Only callers with one `scope` share the work."""
        return self._compiled(self.vocabulary(), lark, name, scope)

    def of(self, constraint: StructuredOutputsParams, scope: bytes = b"") -> "Grammar":
        [kind] = constraint.as_data()
        return self.compile(f"start: {expression(constraint)}", f"structured_outputs.{kind}", scope)


class Grammar:
    """A checked grammar. It never changes, so any number of matchers may start from it."""

    def __init__(self, start: LLMatcher, vocab_size: int) -> None:
        self.start, self.vocab_size = start, vocab_size


class Matcher:
    """One completion's place in a grammar. `ends` are allowed wherever the grammar may end."""

    def __init__(self, grammar: Grammar, ends: Collection[int]) -> None:
        self._grammar, self._ends = grammar, ends

    @functools.cached_property
    def _state(self) -> LLMatcher:
        """Copied on first use, so that completions which are waiting hold none."""
        return self._grammar.start.deep_copy()

    def mask(self) -> bytes:
        """For `SampleRow.mask`. After an `error` it allows nothing."""
        size, bits = self._grammar.vocab_size, self._state.compute_bitmask()
        if self._state.is_error():
            return bytes(-(-size // 8))
        mask = bytearray(bits[: -(-size // 8)])
        if bits[size // 8] >> size % 8 & 1:
            for token in self._ends:
                mask[token // 8] |= 1 << token % 8
        return bytes(mask)

    def advance(self, token: int) -> None:
        """Takes a token that the mask allowed, other than one that ended the completion."""
        self._state.consume_token(token)

    @property
    def finished(self) -> bool:
        """The text is whole, and nothing can follow it."""
        return self._state.is_stopped() and not self._state.is_error()

    @property
    def error(self) -> str:
        """Why it cannot go on, such as a step that passed its limit of work; else empty."""
        return _brief(self._state.get_error())


def _compile(vocabulary: LLTokenizer, lark: str, name: str, _scope: bytes) -> Grammar:
    start = LLMatcher(vocabulary, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    start.compute_bitmask()  # the first is the slowest, and some faults show only here
    if problem := start.get_error() or "; ".join(start.get_grammar_warnings()):
        kind = UnsupportedError if _UNSUPPORTED.search(_brief(problem)) else ValueError
        raise kind(f"{name}: {_brief(problem)}")
    return Grammar(start, vocabulary.vocab_size - 1)


def _brief(error: str) -> str:
    """Without the place in our Lark and the excerpt of it, which the user did not write."""
    error = re.split(r"\n +\d+ \| |\n<non-verbose", error)[0]
    error = re.sub(
        r"at \d+\(\d+\): |failed to compile JSON schema: |\. Enable 'coerce.*", "", error
    )
    return error.strip()[:_MESSAGE_LENGTH]


class _Tokens:
    """The vocabulary as llguidance takes it, with the bytes that our detokenizer gives.

    Its end token is one past the model's last, as the tokens that end a reply vary by request.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: Collection[int]) -> None:
        tokenizer.require()
        self._tokenizer, self.eos_token_id = tokenizer, vocab_size
        self.tokens = [*map(tokenizer.token_bytes, range(vocab_size)), b"<verikern:end>"]
        tags = (id for id, one in tokenizer.added.items() if re.fullmatch("<.+>", one.content))
        special = {*tokenizer.special_ids, *tags, *eos, vocab_size}
        self.special_token_ids = sorted(id for id in special if id <= vocab_size)
        self._plain = {id: one for id, one in enumerate(self.tokens) if one and id not in special}
        self._ids = {one: id for id, one in self._plain.items()}
        self._longest = max(map(len, self._ids))

    def __call__(self, data: bytes) -> list[int]:
        """The tokens of text that a grammar forces: the usual ones, if they spell exactly it."""
        for before in (b"", b"\n"):  # SentencePiece adds a space to the start of a text
            ids = self._tokenizer.encode((before + data).decode(), add_special_tokens=False)
            pieces = [self._plain.get(id, b"\xff") for id in ids]
            for skipped in range(3 if before else 1):
                if b"".join(pieces[skipped:]) == data:
                    return ids[skipped:]
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        ids, at = [], 0
        while at < len(data):
            starts = (data[at : at + length] for length in range(self._longest, 0, -1))
            if (piece := next(filter(self._ids.__contains__, starts), None)) is None:
                break
            ids.append(self._ids[piece])
            at += len(piece)
        return ids
