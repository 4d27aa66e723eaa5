"""One request's way from its body to the last byte of its answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..engine.text.generation import Generation
from ..engine.text.prompts import PromptEncoder
from . import body
from .call import Call, Json
from .clients import Client, Ledger, Ticket
from .errors import ApiError
from .fields import Fields
from .job import Job, News
from .prepare import prepare
from .protocols.reply import Reply, encode
from .worker import Worker

JSON = "application/json"

_HEARTBEAT_SECONDS = 15


@dataclass(frozen=True)
class Service:
    worker: Worker
    ledger: Ledger
    model: str


class _Exchange(Response):
    """Does its work while it is being sent, so that one scope holds the job, streamed or not."""

    def __init__(self, service: Service, http: Request) -> None:
        super().__init__()
        self._worker, self._ledger, self._model = service.worker, service.ledger, service.model
        self._http = http
        self._client: Client = http.state.client
        self._arrival_time = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._worker.check()
        with self._ledger.ticket(self._client) as ticket:
            answering = self._answer(await body.receive(self._http, ticket), ticket, send)
            await _until_the_client_leaves(answering, receive)

    async def _answer(self, raw: bytes, ticket: Ticket, send: Send) -> None:
        raise NotImplementedError

    async def _send(self, whole: bytes, send: Send) -> None:
        await Response(whole, media_type=JSON)(self._http.scope, self._http.receive, send)


class Lookup(_Exchange):
    """A question that the tokenizer answers."""

    def __init__(
        self, service: Service, http: Request, answer: Callable[[Fields, PromptEncoder], Json]
    ) -> None:
        super().__init__(service, http)
        self._look_up = answer

    async def _answer(self, raw: bytes, ticket: Ticket, send: Send) -> None:
        def answer() -> bytes:
            return encode(self._look_up(Fields(raw, self._model), self._worker.engine.prompts))

        await self._send(await ticket.read(body.size_of(len(raw)), answer), send)


class Generate(_Exchange):
    def __init__(
        self,
        service: Service,
        http: Request,
        read: Callable[[Fields, Generation], Call],
        reply: type[Reply],
    ) -> None:
        super().__init__(service, http)
        self._read, self._reply = read, reply

    async def _answer(self, raw: bytes, ticket: Ticket, send: Send) -> None:
        engine, client = self._worker.engine, self._client
        call = await ticket.read(
            body.size_of(len(raw)),
            lambda: self._read(Fields(raw, self._model), engine.prompts.generation),
        )
        requests = await prepare(engine, call, client.cache_scope(call.cache_labels), ticket)
        for request in requests:
            request.metrics.arrival_time = self._arrival_time
        job = Job(requests, client.name, stream=call.stream)
        reply = self._reply(call, job, engine.prompts.tokenizer, self._model)
        with self._worker.running(job):
            if call.stream:
                headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
                events = StreamingResponse(_events(job, reply, ticket), headers=headers)
                return await events.stream_response(send)
            news: News = {}
            while job.unfinished:
                news |= await job.news()
        await self._send(await ticket.run(ticket.size, reply.whole, news), send)


async def _events(job: Job, reply: Reply, ticket: Ticket) -> AsyncIterator[bytes]:
    async def written(write: Callable[[], bytes]) -> bytes:
        return await ticket.run(ticket.size, write) if reply.repeats else write()

    yield await written(reply.opening)
    try:
        while job.unfinished:
            if not (news := await job.news(_HEARTBEAT_SECONDS)):
                yield await written(reply.heartbeat)
            elif size := reply.size_of_chunks(news):
                yield await ticket.run(size, reply.chunks, news)
            else:
                yield reply.chunks(news)
        yield await written(reply.closing)
    except ApiError as error:  # the status has been sent
        yield await written(partial(reply.failure, error))


async def _until_the_client_leaves(work: Awaitable[None], receive: Receive) -> None:
    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.ensure_future(work), asyncio.ensure_future(leaving())
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()
