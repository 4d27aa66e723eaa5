"""Guesses at a completion's next tokens, and how often each kind of guess has been right."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

_TOKEN_BYTES = 4
#: The lengths of the endings that are searched for, and the longest match that is told apart.
_KEYS, _LONGEST = (2, 4, 8), 16
#: A guess's kind is FORCED, or else the number of binary digits in the length of its match.
_FORCED = 0
_FIRST_ODDS = {_FORCED: 0.9, 2: 0.4, 3: 0.65, 4: 0.85, 5: 0.95}
_LEARNING_RATE = 1 / 16
_LEAST_CHANCE = 0.1


class Guess(NamedTuple):
    token: int
    kind: int
    #: That it is right, and all before it too.
    chance: float


class Guesser:
    """What followed the last time that the text ended in this way, or else what a grammar forces.

    It learns from each first guess, whether or not that was drafted.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._packed = tokens, bytearray()
        #: The last `_matched` tokens are also those before `_source`.
        self._source = self._matched = 0
        self._odds = dict(_FIRST_ODDS)
        self._last: list[Guess] = []

    def guess(self, most: int, least_match: int, forced: Sequence[int]) -> list[Guess]:
        new = self._tokens[len(self._packed) // _TOKEN_BYTES :]
        self._learn(new)
        self._follow(new)
        choices = [self._with_chances([(token, _FORCED) for token in forced])]
        if most and self._matched >= least_match:
            earlier = self._tokens[self._source : self._source + most]
            repeated = (earlier * -(-most // len(earlier)))[:most]  # the text may be periodic
            kinds = (min(self._matched + i, _LONGEST).bit_length() for i in range(most))
            choices.append(self._with_chances(list(zip(repeated, kinds, strict=True))))
        self._last = max(choices, key=lambda guesses: sum(guess.chance for guess in guesses))
        return self._last

    def _with_chances(self, guesses: list[tuple[int, int]]) -> list[Guess]:
        kept, chance = list[Guess](), 1.0
        for token, kind in guesses:
            if (chance := chance * self._odds[kind]) < _LEAST_CHANCE and kept:
                break
            kept.append(Guess(token, kind, chance))
        return kept

    def _learn(self, new: list[int]) -> None:
        for guess, token in zip(self._last, new, strict=False):
            right = guess.token == token
            self._odds[guess.kind] += (right - self._odds[guess.kind]) * _LEARNING_RATE
            if not right:
                break

    def _follow(self, new: list[int]) -> None:
        tokens, packed, source, matched = self._tokens, self._packed, self._source, self._matched
        if matched and tokens[source : source + len(new)] == new:
            source, matched = source + len(new), matched + len(new)
        else:
            matched = 0
        packed += array("I", new)
        for length in (key for key in _KEYS if matched < key < len(tokens)):
            at = packed.rfind(packed[-length * _TOKEN_BYTES :], 0, -_TOKEN_BYTES)
            if at < 0 or at % _TOKEN_BYTES:
                break
            source, matched = at // _TOKEN_BYTES + length, length
            while (
                matched < min(source, _LONGEST)
                and tokens[source - matched - 1] == tokens[-matched - 1]
            ):
                matched += 1
        self._source, self._matched = source, matched
