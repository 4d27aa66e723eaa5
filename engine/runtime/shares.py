"""Who comes first when sequences compete: clients share alike, and so do each client's calls."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

S = TypeVar("S")


@dataclass(eq=False)
class Call(Generic[S]):
    """Sequences that were asked for together. The earlier ones run first."""

    client: Hashable
    number: int
    brief: bool
    waiting: OrderedDict[S, None]
    running: list[S] = field(default_factory=list)

    def start(self, seq: S) -> None:
        del self.waiting[seq]
        self.running.append(seq)

    def stop(self, seq: S) -> None:
        self.running.remove(seq)
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)


class Shares(Generic[S]):
    """Ranks every client's first sequence before any one's second, and so on, the older first.

    Within a client, every call's first sequence comes before any one's second in the same way.
    Each client's oldest brief call goes before them all, as it is soon gone.
    """

    def __init__(self, places: int) -> None:
        self.call_of: dict[S, Call[S]] = {}
        self._places = places
        self._numbers = itertools.count()
        #: Clients and their calls, in the order of their next turns.
        self._queues: OrderedDict[Hashable, OrderedDict[Call[S], None]] = OrderedDict()
        self._briefs: dict[Hashable, dict[Call[S], None]] = {}
        self._ranks: dict[S, tuple[int, int]] = {}

    @property
    def contested(self) -> bool:
        return sum(map(len, self._queues.values())) > 1

    def add(self, seqs: list[S], client: Hashable, brief: bool) -> None:
        if not seqs:
            return
        call = Call(client, next(self._numbers), brief, OrderedDict.fromkeys(seqs))
        self.call_of.update(dict.fromkeys(seqs, call))
        self._queues.setdefault(client, OrderedDict())[call] = None
        if brief:
            self._briefs.setdefault(client, {})[call] = None
        self._ranks = {}

    def remove(self, seq: S) -> None:
        call, self._ranks = self.call_of.pop(seq), {}
        if seq in call.waiting:
            del call.waiting[seq]
        else:
            call.running.remove(seq)
        if not (call.waiting or call.running):
            for queues in (self._queues, self._briefs) if call.brief else (self._queues,):
                del queues[call.client][call]
                if not queues[call.client]:
                    del queues[call.client]

    def turns(self) -> Iterator[Call[S]]:
        """The calls, from the one that has gone longest without a turn."""
        for client, calls in list(self._queues.items()):
            if first := self._first_brief(client):
                yield first
            yield from [call for call in calls if call is not first]

    def served(self, call: Call[S]) -> None:
        self._queues.move_to_end(call.client)
        self._queues[call.client].move_to_end(call)

    def next_place(self, call: Call[S]) -> tuple[int, int, int]:
        """Where the call's first waiting sequence stands among its client's. The least is best."""
        return self._place(call, len(call.running))

    def best_waiting(self) -> S:
        calls = (call for calls in self._queues.values() for call in calls if call.waiting)
        return min((next(iter(call.waiting)) for call in calls), key=self.rank)

    def rank(self, seq: S) -> tuple[int, int]:
        """Of a sequence that is running, or next in its call. The least is best."""
        if not self._ranks:
            for calls in self._queues.values():
                places = {
                    own: self._place(call, index)
                    for call in calls
                    for index, own in zip(
                        range(self._places + 1),
                        itertools.chain(call.running, call.waiting),
                        strict=False,
                    )
                }
                for index, own in enumerate(sorted(places, key=places.__getitem__)):
                    ordinary, _, number = places[own]
                    self._ranks[own] = index if ordinary else -1, number
        return self._ranks[seq]

    def _place(self, call: Call[S], index: int) -> tuple[int, int, int]:
        return call is not self._first_brief(call.client), index, call.number

    def _first_brief(self, client: Hashable) -> Call[S] | None:
        return next(iter(self._briefs.get(client, ())), None)
