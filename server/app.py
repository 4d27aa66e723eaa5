"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ..engine.text.generation import Generation
from . import body, fields, replies
from .clients import Client, Ledger, Ticket, identify
from .errors import ApiError
from .job import Job, News
from .prepare import prepare
from .settings import Settings
from .worker import Worker

Reader = Callable[[bytes, str, Generation], fields.Call]

_JSON = "application/json"


def make_app(worker: Worker, settings: Settings) -> FastAPI:
    name = settings.served_model_name
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "verikern",
        "max_model_len": worker.engine.plan.max_model_len,
    }

    ledger = Ledger(worker.engine.plan.options.max_num_seqs + settings.max_queued_requests)

    async def authorize(http: Request) -> None:
        http.state.client = identify(http, settings.api_keys)

    def generate(http: Request, read: Reader) -> Response:
        return _Generation(http, read, worker, ledger, name)

    app = FastAPI(openapi_url=None)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])

    @v1.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @v1.get("/models/{model:path}")
    async def model(model: str) -> Response:
        fields.check_model(model, name)
        return _json(card)

    @v1.post("/completions")
    async def completions(http: Request) -> Response:
        return generate(http, fields.completion_call)

    @v1.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return generate(http, fields.chat_call)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        worker.check()
        return _json({"status": "ok"})

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(worker.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    app.include_router(v1)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class _Generation(Response):
    """Does its work while it is being sent, so that one scope holds the job, streamed or not."""

    def __init__(
        self, http: Request, read: Reader, worker: Worker, ledger: Ledger, model: str
    ) -> None:
        super().__init__()
        self._http, self._read, self._model = http, read, model
        self._worker, self._ledger = worker, ledger
        self._client: Client = http.state.client
        self._arrival_time = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._worker.check()
        with self._ledger.ticket(self._client) as ticket:
            answering = self._answer(await body.receive(self._http, ticket), ticket, send)
            await _until_the_client_leaves(answering, receive)

    async def _answer(self, raw: bytes, ticket: Ticket, send: Send) -> None:
        engine, client = self._worker.engine, self._client
        reading = self._read, raw, self._model, engine.prompts.generation
        call = await ticket.read(body.size_of(len(raw)), *reading)
        requests = await prepare(engine, call, client.cache_scope(call.cache_labels), ticket)
        for request in requests:
            request.metrics.arrival_time = self._arrival_time
        job = Job(requests, client.name, stream=call.stream)
        kind = replies.ChatReply if call.chat else replies.CompletionReply
        reply = kind(call, job, engine.prompts.tokenizer, self._model)
        with self._worker.running(job):
            if call.stream:
                headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
                events = StreamingResponse(_events(job, reply, ticket), headers=headers)
                return await events.stream_response(send)
            news: News = {}
            while job.unfinished:
                news |= await job.news()
        whole = await ticket.run(ticket.size, reply.whole, news)
        await Response(whole, media_type=_JSON)(self._http.scope, self._http.receive, send)


async def _events(job: Job, reply: replies.Reply, ticket: Ticket) -> AsyncIterator[bytes]:
    try:
        while job.unfinished:
            news = await job.news()
            size = reply.size_of_chunks(news)
            yield await ticket.run(size, reply.chunks, news) if size else reply.chunks(news)
        last = reply.usage_chunk()
    except ApiError as error:  # the status has been sent
        last = replies.event(error.body)
    yield last + b"data: [DONE]\n\n"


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


def _json(data: replies.Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(replies.encode(data), status, headers, _JSON)


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
        return _json(refusal.body, refusal.status, dict(error.headers or {}))
    if not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed with {type(error).__name__}; see its log")
    return _json(error.body, error.status, error.headers)
