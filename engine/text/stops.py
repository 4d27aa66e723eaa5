"""Stop strings."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

_SURROGATES = range(0xD800, 0xE000)  # no decoded text has one


class Stops:
    """A request's stop strings. One may spell special tokens that are left out of the text.

    Such a token is matched as a stand-in: one character, which no text can hold.
    """

    def __init__(self, strings: Sequence[str], skipped: Mapping[str, int]) -> None:
        joined = "\0".join(strings)
        spelled = sorted((one for one in skipped if one in joined), key=len, reverse=True)
        codes = dict(zip(spelled, map(chr, _SURROGATES), strict=False))
        self.stand_ins = {skipped[spelling]: code for spelling, code in codes.items()}
        self.hidden = dict.fromkeys(map(ord, codes.values()))
        #: Each form that is matched, with the string that it came from.
        self.strings = {string: string for string in strings}
        for string in strings:
            form = string
            for spelling, code in codes.items():
                form = form.replace(spelling, code)
            self.strings[form] = string
        self.forms = tuple(sorted(self.strings))
        self.firsts = frozenset(form[0] for form in self.forms)

    def begin_with(self, text: str) -> bool:
        at = bisect_left(self.forms, text)
        return at < len(self.forms) and self.forms[at].startswith(text)


class StoppingText:
    """Text that ends at the first stop string."""

    def __init__(self, stops: Stops, include_stop: bool) -> None:
        self.text = ""
        self._stops, self._include_stop = stops, include_stop
        #: The longest end of the text that begins a stop string.
        self._held = ""

    def append(self, piece: str, token: int | None = None, *, may_stop: bool = True) -> str | None:
        """Takes a token's piece of text, and returns the stop string that it completed, if any."""
        stops = self._stops
        self.text += piece
        marked = piece + stops.stand_ins.get(-1 if token is None else token, "")
        if not self._held and stops.firsts.isdisjoint(marked):
            return None
        for taken, character in enumerate(marked, 1):
            held = self._held + character
            while held and not stops.begin_with(held):
                held = held[1:]
            self._held = held
            if may_stop and held and held.endswith(stops.forms):
                form = max(filter(held.endswith, stops.forms), key=len)
                cut = marked[taken:] if self._include_stop else form + marked[taken:]
                self.text = self.text[: len(self.text) - len(cut.translate(stops.hidden))]
                return stops.strings[form]
        return None

    def settled(self) -> int:
        """How many characters no later piece can take back."""
        held = "" if self._include_stop else self._held
        return len(self.text) - len(held.translate(self._stops.hidden))
