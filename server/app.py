"""The routes."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..registry import UnsupportedError
from . import fields, replies
from .errors import ApiError
from .job import Job, News
from .prepare import prepare
from .settings import Settings
from .worker import Worker

T = TypeVar("T")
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

    async def authorize(http: Request) -> None:
        if settings.api_key is not None:
            scheme, _, key = http.headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(key.encode("latin-1"), os.fsencode(settings.api_key))
            if not (right and scheme.lower() == "bearer"):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def generate(http: Request, read: Callable[[bytes, str], fields.Call]) -> Response:
        arrival_time = time.monotonic()
        call = await _checked(read, await _body(http), name)
        return _Generation(worker, call, name, arrival_time)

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
        return await generate(http, fields.completion_call)

    @v1.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await generate(http, fields.chat_call)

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

    def __init__(self, worker: Worker, call: fields.Call, model: str, arrival_time: float) -> None:
        super().__init__()
        self._worker, self._call, self._model, self._arrival = worker, call, model, arrival_time

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _until_the_client_leaves(self._answer(scope, receive, send), receive)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        worker, call = self._worker, self._call
        with worker.room_for(call.sequences):
            job = Job(
                await _checked(prepare, worker.engine, call, self._arrival), stream=call.stream
            )
            kind = replies.ChatReply if call.chat else replies.CompletionReply
            reply = kind(call, job, worker.engine.prompts.tokenizer, self._model)
            with worker.running(job):
                if call.stream:
                    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
                    events = StreamingResponse(self._events(job, reply), headers=headers)
                    return await events.stream_response(send)
                news: News = {}
                while job.unfinished:
                    news |= await job.news()
            whole = await asyncio.to_thread(reply.whole, news)
        await Response(whole, media_type=_JSON)(scope, receive, send)

    async def _events(self, job: Job, reply: replies.Reply) -> AsyncIterator[bytes]:
        light = self._call.params.logprobs is None
        try:
            while job.unfinished:
                news = await job.news()
                yield reply.chunks(news) if light else await asyncio.to_thread(reply.chunks, news)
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


async def _body(http: Request) -> bytes:
    too_large = f"the body must have at most {fields.MAX_BODY_BYTES:,} bytes"
    if int(http.headers.get("content-length", 0)) > fields.MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async for chunk in http.stream():
            body += chunk
            if len(body) > fields.MAX_BODY_BYTES:
                raise ApiError(413, too_large)
    except ClientDisconnect:
        raise ApiError(400, "the body was cut off") from None
    return bytes(body)


async def _checked(read: Callable[..., T], *arguments: Any) -> T:
    """Reads a client's input in another thread. What is refused there is the client's mistake."""
    try:
        return await asyncio.to_thread(read, *arguments)
    except (ValueError, UnsupportedError, RecursionError) as error:
        raise ApiError(400, str(error)) from None


def _json(data: replies.Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(replies.encode(data), status, headers, _JSON)


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
        return _json(refusal.body, refusal.status, dict(error.headers or {}))
    if not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed with {type(error).__name__}; see its log")
    return _json(error.body, error.status, error.headers)
