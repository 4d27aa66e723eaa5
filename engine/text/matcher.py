"""Compiles Lark grammars for one vocabulary, and says which tokens a completion may take next."""

import functools
import re
import time
from collections.abc import Callable, Collection
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ...reference.sampling.structured_outputs import StructuredOutputsParams
from ...registry import UnsupportedError
from ...registry.forks import fork_safe_lock
from .grammar import expression
from .grammar_trial import try_compiling
from .tokenizer import Tokenizer

_REMEMBERED_GRAMMARS = 16
_MESSAGE_LENGTH = 400
_TAG = re.compile(r"<.+>|\[/?[A-Z_]+\]")
_UNSUPPORTED = re.compile(
    r"Unimplemented|(not|only) supported|Unknown format|too (big|large|many|deep)|recursion|retriev"
)
#: The usual row is too short for an object with 500 optional keys. A step's work has its own limit.
_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
#: Forcing looks ahead through all the text that must follow, at a cost that nothing limits.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
#: Of CPU time. Within llguidance's limits, an ambiguous grammar's masks get ever slower.
MASK_SECONDS = 0.25
_FORCING_SECONDS, _MOST_BEGINNINGS = 0.002, 32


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
                self._vocabulary = _vocabulary(self._tokenizer, self._vocab_size, self._eos)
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
        self._grammar, self._ends, self._too_slow = grammar, ends, False
        self._bits: bytes | None = None

    @functools.cached_property
    def _state(self) -> LLMatcher:
        """Copied on first use, so that completions which are waiting hold none."""
        return self._grammar.start.deep_copy()

    def mask(self) -> bytes:
        """For `SampleRow.mask`. After an `error` it allows nothing."""
        size, state, bits = self._grammar.vocab_size, self._state, self._allowed()
        if self._too_slow or state.is_error():
            return bytes(-(-size // 8))
        mask = bytearray(bits[: -(-size // 8)])
        if bits[size // 8] >> size % 8 & 1:
            for token in self._ends:
                mask[token // 8] |= 1 << token % 8
        return bytes(mask)

    def advance(self, token: int) -> None:
        """Takes a token that the mask allowed, other than one that ended the completion."""
        self._state.consume_token(token)
        self._bits = None

    def forced(self, most: int, spelling: Callable[[int], bytes]) -> list[int]:
        """The longest tokens that spell what must come next, for as long as there is no choice."""
        size, bits, tokens = self._grammar.vocab_size, self._allowed(), list[int]()
        state, deadline = None, time.thread_time() + _FORCING_SECONDS
        while len(tokens) < most and (token := _only_way(bits, size, spelling)) is not None:
            tokens.append(token)
            state = state or self._state.deep_copy()
            if not state.consume_token(token) or time.thread_time() > deadline:
                break
            bits = state.compute_bitmask()
        return tokens

    def _allowed(self) -> bytes:
        if self._bits is None:
            state, start = self._state, time.thread_time()
            self._bits = state.compute_bitmask()
            self._too_slow |= time.thread_time() - start > MASK_SECONDS
        return self._bits

    @property
    def finished(self) -> bool:
        """The text is whole, and nothing can follow it."""
        return self._state.is_stopped() and not self._state.is_error()

    @property
    def error(self) -> str:
        """Why it cannot go on, such as a step that passed its limit of work; else empty."""
        if self._too_slow:
            return f"its grammar took more than {MASK_SECONDS} seconds for one token"
        return _brief(self._state.get_error())


def _only_way(bits: bytes, size: int, spelling: Callable[[int], bytes]) -> int | None:
    """The longest of the allowed tokens, if all the others are beginnings of it."""
    allowed, texts = int.from_bytes(bits, "little"), {}
    if not 0 < allowed.bit_count() <= _MOST_BEGINNINGS or allowed >> size:
        return None
    while allowed:
        token = allowed.bit_length() - 1
        texts[token], allowed = spelling(token), allowed ^ 1 << token
    longest = max(texts, key=lambda token: len(texts[token]))
    return longest if all(map(texts[longest].startswith, texts.values())) else None


def over_bytes(lark: str) -> LLMatcher:
    """One whose tokens are bytes. It is compiled without a trial."""
    return LLMatcher(_bytes(), _NO_FORCING + lark, log_level=0, limits=_LIMITS)


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def _compile(vocabulary: LLTokenizer, lark: str, name: str, _scope: bytes) -> Grammar:
    try_compiling(lark := _NO_FORCING + lark, name)
    start = LLMatcher(vocabulary, lark, log_level=0, limits=_LIMITS)
    start.compute_bitmask()  # the first is the slowest, and some faults show only here
    if problem := start.get_error() or "; ".join(start.get_grammar_warnings()):
        kind = UnsupportedError if _UNSUPPORTED.search(_brief(problem)) else ValueError
        line = re.search(r"\n +\d+ \| (?!start: [%/])(.{0,80}).*\n +\^", problem)
        raise kind(f"{name}: {_brief(problem)}" + (f", in `{line[1].strip()}`" if line else ""))
    return Grammar(start, vocabulary.vocab_size - 1)


def _brief(error: str) -> str:
    """Without the line numbers and the excerpt, which are of our Lark and not the user's."""
    error = re.split(r"\n +\d+ \| |\n<non-verbose", error)[0]
    error = re.sub(
        r"(at )?\b\d+\(\d+\): |failed to compile JSON schema: |\. Enable 'coerce.*", "", error
    )
    return error.strip()[:_MESSAGE_LENGTH]


def _vocabulary(tokenizer: Tokenizer, size: int, eos: Collection[int]) -> LLTokenizer:
    """With the bytes that our detokenizer gives, so that a grammar sees the reply's own text.

    Its end token is one past the model's last, as the tokens that end a reply vary by request.
    Nothing is forced, so it never has to tokenize.
    """
    tokenizer.require()
    tags = (id for id, one in tokenizer.added.items() if _TAG.fullmatch(one.content))
    tokens = SimpleNamespace(
        tokens=[*map(tokenizer.token_bytes, range(size)), b"<verikern:end>"],
        special_token_ids=[id for id in {*tokenizer.special_ids, *tags, *eos, size} if id <= size],
        bos_token_id=None,
        eos_token_id=size,
    )
    return LLTokenizer(TokenizerWrapper(tokens))
