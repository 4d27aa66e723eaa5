"""The sparse form of every processor that singles out tokens, which the fused samplers read."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import chain

#: bias, repetition, penalty. A logit x becomes y = x + bias, then y / repetition if y > 0 and
#: y * repetition otherwise, less the penalty. A bias of -inf bans the token.
Terms = tuple[float, float, float]


class TokenEdits:
    """Ascending int32 `ids`, and three fp32 `terms` for each."""

    __slots__ = ("ids", "terms")

    def __init__(self, tokens: Iterable[int], terms_of: Callable[[int], Terms]) -> None:
        self.ids = array("i", sorted(tokens))
        self.terms = array("f", chain.from_iterable(map(terms_of, self.ids)))

    def set(self, token: int, terms: Terms) -> None:
        at = bisect_left(self.ids, token)
        known = at < len(self.ids) and self.ids[at] == token
        self.terms[3 * at : 3 * (at + known)] = array("f", terms)
        if not known:
            self.ids.insert(at, token)
