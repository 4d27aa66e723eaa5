"""A completion's text as its tokens arrive: detokenizing, and stop strings."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_UNFINISHED = "\ufffd"  # what the bytes of an incomplete character decode to
_CONTEXT, _MOST_CONTEXT = 4, 12


class Detokenizer:
    """Gives pieces that join to the decoding of all the tokens.

    A token's text depends on its neighbours (leading spaces, split characters), so each is decoded
    in a short window that begins with text already given out.
    """

    def __init__(self, decode: Decode, prompt: list[int]) -> None:
        self._decode = decode
        for size in range(_CONTEXT, _MOST_CONTEXT):
            self._window = prompt[-size:]
            self._given = decode(self._window)
            if not self._given.startswith(_UNFINISHED):
                break
        self._context = len(self._window)

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        piece = self._take(text.rstrip(_UNFINISHED))
        if piece and not text.endswith(_UNFINISHED):
            del self._window[: self._context]
            self._context, self._given = len(self._window), self._decode(self._window)
        return piece

    def flush(self) -> str:
        """What was held back in case a later token completed it."""
        return self._take(self._decode(self._window))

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
