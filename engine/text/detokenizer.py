"""A completion's text as its tokens arrive."""

import codecs
from collections.abc import Sequence

from .tokenizer import Tokenizer

_UNFINISHED_BYTES = 3  # a character has at most four


class Detokenizer:
    """Gives each token's text, as soon as its characters are whole. It continues `before`.

    An `exact` text keeps a leading space, as a grammar counts it.
    """

    def __init__(
        self, tokenizer: Tokenizer, before: Sequence[int], skip_special: bool, exact: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        shown = (token for token in reversed(before) if token not in self._skipped)
        last = [token for _, token in zip(range(_UNFINISHED_BYTES), shown, strict=False)]
        self._opening = not (last or exact)
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, reversed(last))))

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        opening, self._opening = self._opening, False
        return self._utf8.decode(self._tokenizer.token_bytes(token, opening=opening))

    def flush(self) -> str:
        """What was held back in case a later token completed it."""
        return self._utf8.decode(b"", final=True)


def pieces(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """Each token's part of the text that they spell, special ones included."""
    detokenizer = Detokenizer(tokenizer, (), skip_special=False)
    found = list(map(detokenizer.push, tokens))
    return [*found[:-1], "".join(found[-1:]) + detokenizer.flush()]
