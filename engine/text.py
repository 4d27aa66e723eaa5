"""A completion's text as its tokens arrive: detokenizing, and stop strings."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_UNFINISHED = "\ufffd"  # what the bytes of an incomplete character decode to
_LOOK_BACK = 12  # tokens; a character has at most four


class Detokenizer:
    """Gives pieces that join to the decoding of all the tokens.

    A token's text depends on its neighbours (leading spaces, split characters), so the pending
    tokens are decoded after a context: a few whose text is whole and has been given out.
    """

    def __init__(self, decode: Decode, prompt: list[int]) -> None:
        self._decode = decode
        ends = range(len(prompt), -1, -1)[:_LOOK_BACK]
        whole = (end for end in ends if not decode(self._tail(prompt[:end])).endswith(_UNFINISHED))
        end = next(whole, len(prompt))
        self._restart(self._tail(prompt[:end]), prompt[end:])
        self._given = self._pending_text()

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        piece = self._take(text.rstrip(_UNFINISHED))
        if text and not text.endswith(_UNFINISHED):
            self._restart(self._pending, [])
        return piece

    def flush(self) -> str:
        """What was held back in case a later token completed it."""
        return self._take(self._pending_text())

    def _restart(self, context: list[int], pending: list[int]) -> None:
        self._context, self._context_text = context, self._decode(context)
        self._pending, self._given = pending, ""

    def _tail(self, tokens: list[int]) -> list[int]:
        """The fewest last tokens that have some text, and start where a character does."""
        tails = (tokens[-size:] for size in range(1, _LOOK_BACK))
        return next((t for t in tails if self._decode(t)[:1] not in ("", _UNFINISHED)), tokens)

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte-fallback decoders spoil a whole run of byte tokens for one stray byte.
        return self._decode(self._pending)

    def _take(self, text: str) -> str:
        if self._given.startswith(text):
            return ""
        given, self._given = self._given, text
        pairs = enumerate(zip(given, text, strict=False))
        return text[next((i for i, (old, new) in pairs if old != new), len(given)) :]


class StoppingText:
    """Text that ends at the first stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.text = ""
        self._stops, self._include_stop = stops, include_stop

    def append(self, piece: str, *, may_stop: bool = True) -> str | None:
        """Returns the stop string that the piece completed, if any."""
        before = len(self.text)
        self.text += piece
        if not (piece and may_stop):
            return None
        starts = ((self.text.find(s, max(0, before + 1 - len(s))), s) for s in self._stops)
        matches = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if not matches:
            return None
        end, start, stop = min(matches)
        self.text = self.text[: end if self._include_stop else start]
        return stop

    def settled(self) -> int:
        """How many characters no later piece can take back."""
        text = self.text
        longest = 0 if self._include_stop else max(map(len, self._stops), default=0)
        for start in range(max(0, len(text) + 1 - longest), len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
