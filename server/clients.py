"""Who is asking, and how much of the server each client may hold."""

import asyncio
import json
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request

from ..registry import UnsupportedError
from .errors import ApiError

T = TypeVar("T")

#: A size counts what is kept in memory, in tokens. This is one request's most, and one client's.
MAX_SIZE = 1 << 24
_CLIENTS_AT_THEIR_MOST = 4
_LIGHT_SIZE = 1 << 14  # up to this, reading or writing takes milliseconds


class Client(NamedTuple):
    #: Its API key's number, or with no keys its address.
    name: str
    #: The address that a proxy says it came from. It could be forged, so it only ever divides.
    behind: str = ""

    def cache_scope(self, labels: Sequence[str]) -> bytes:
        return json.dumps([*self, *labels]).encode()


def identify(http: Request, api_keys: Sequence[str]) -> Client:
    if not api_keys:
        forwarded = ",".join(http.headers.getlist("x-forwarded-for"))
        return Client(http.client.host if http.client else "", forwarded.rpartition(",")[2].strip())
    scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
    for given in (bearer if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")):
        right = [secrets.compare_digest(given.encode("latin-1"), os.fsencode(k)) for k in api_keys]
        if any(right):
            return Client(f"key {right.index(True)}")
    raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


@dataclass
class _Account:
    sequences: int = 0
    size: int = 0
    #: A client has only so many tasks before the threads at a time, so clients take turns.
    light_turn: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    heavy_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    compiling_turn: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


class Ledger:
    """The event loop's. A client that has taken all of its room leaves room for the others."""

    def __init__(self, sequences: int) -> None:
        self._most_sequences = sequences
        self._accounts: dict[str, _Account] = {}
        self._total = _Account()
        self.heavy_thread = ThreadPoolExecutor(1, "heavy")
        self.compiling_threads = ThreadPoolExecutor(2 * _CLIENTS_AT_THEIR_MOST, "compiling")

    @contextmanager
    def ticket(self, client: Client) -> Iterator["Ticket"]:
        account = self._accounts.setdefault(client.name, _Account())
        ticket = Ticket(self, account)
        try:
            ticket.hold(1, 0)
            yield ticket
        finally:
            ticket.hold(0, 0)
            if not account.sequences:
                del self._accounts[client.name]

    def change(self, account: _Account, old: tuple[int, int], new: tuple[int, int]) -> None:
        """A request that finds any room gets in whole, so that none is too large ever to get in."""
        holders = (account, 1, "this client's"), (self._total, _CLIENTS_AT_THEIR_MOST, "the")
        for holder, times, whose in holders if new[0] else ():
            sequences, size = holder.sequences - old[0], holder.size - old[1]
            if sequences >= times * self._most_sequences or size >= times * MAX_SIZE:
                message = f"{whose} queue is full, with {sequences} requests; try again later"
                raise ApiError(429, message, code="queue_full")
        for holder, _, _ in holders:
            holder.sequences += new[0] - old[0]
            holder.size += new[1] - old[1]


class Ticket:
    """What one request holds, from before its body is read until its answer has been sent."""

    def __init__(self, ledger: Ledger, account: _Account) -> None:
        self._ledger, self._account, self._held = ledger, account, (0, 0)

    @property
    def size(self) -> int:
        return self._held[1]

    def hold(self, sequences: int, size: int) -> None:
        self._ledger.change(self._account, self._held, (sequences, size))
        self._held = sequences, size

    async def run(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """Works beside the event loop. Heavy work has one thread, so that it leaves the rest free.

        If the client leaves, work that has not begun never does.
        """
        if size <= _LIGHT_SIZE:
            async with self._account.light_turn:
                return await asyncio.to_thread(work, *arguments)
        async with self._account.heavy_turn:
            return await asyncio.wrap_future(self._ledger.heavy_thread.submit(work, *arguments))

    async def read(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """Like `run`, for work on the client's input. What it refuses is the client's mistake."""
        with _as_the_clients_mistake():
            return await self.run(size, work, *arguments)

    async def compile(self, work: Callable[..., T], *arguments: Any) -> T:
        """Like `read`, on threads of its own: even a short grammar can take seconds."""
        with _as_the_clients_mistake():
            async with self._account.compiling_turn:
                started = self._ledger.compiling_threads.submit(work, *arguments)
                return await asyncio.wrap_future(started)


@contextmanager
def _as_the_clients_mistake() -> Iterator[None]:
    try:
        yield
    except (ValueError, UnsupportedError, RecursionError) as error:
        raise ApiError(400, str(error)) from None
