"""The routes, and who may use them."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from . import origins
from .call import Json
from .clients import Ledger, identify
from .errors import ApiError
from .exchange import JSON, Generate, Lookup, Service
from .fields import check_model
from .protocols import chat, completions, messages, responses, tokens
from .protocols.reply import encode, openai_error
from .settings import Settings
from .worker import Worker

_POSTS: dict[str, Callable[[Service, Request], Response]] = {
    "/v1/completions": partial(Generate, read=completions.read, reply=completions.Reply),
    "/v1/chat/completions": partial(Generate, read=chat.read, reply=chat.Reply),
    "/v1/responses": partial(Generate, read=responses.read, reply=responses.Reply),
    "/v1/messages": partial(Generate, read=messages.read, reply=messages.Reply),
    "/v1/messages/count_tokens": partial(Lookup, answer=messages.count_tokens),
    "/tokenize": partial(Lookup, answer=tokens.tokenize),
    "/detokenize": partial(Lookup, answer=tokens.detokenize),
}
_A_NAME = re.compile(r"[\w/.:-]{1,64}", re.ASCII)

_logger = logging.getLogger("verikern")


def make_app(worker: Worker, settings: Settings) -> ASGIApp:
    name = settings.served_model_name
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "verikern",
        "max_model_len": worker.engine.plan.max_model_len,
    }
    ledger = Ledger(worker.engine.plan.options.max_num_seqs + settings.max_queued_requests)
    service = Service(worker, ledger, name)

    async def authorize(http: Request) -> None:
        http.state.client = identify(http, settings.api_keys)

    app = FastAPI(openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(authorize)])

    @guarded.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        check_model(model, name)
        return _json(card)

    def post(path: str) -> None:
        @guarded.post(path)
        async def exchange(http: Request) -> Response:
            return _POSTS[path](service, http)

    for path in _POSTS:
        post(path)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        worker.check()
        return _json({"status": "ok"})

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(worker.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    app.include_router(guarded)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return _for_pages_from(settings.allowed_origins, app)


def _for_pages_from(allowed: Sequence[str], app: ASGIApp) -> ASGIApp:
    if allowed:
        app = CORSMiddleware(app, allowed, ["*"], ["*"], expose_headers=["Retry-After"])

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        answer, http = app, Request(scope)
        try:
            origins.check(http, allowed)
        except ApiError as error:
            answer = await _error_response(http, error)
        await answer(scope, receive, send)

    return checked


def _json(data: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(data), status, headers, JSON)


async def _error_response(http: Request, error: Exception) -> Response:
    path, headers = http.scope["path"], None
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        error = ApiError(error.status_code, f"{error.detail}: {http.method} {path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed with {type(error).__name__}; see its log")
    _log(http, error)
    shape = messages.anthropic_error if path.startswith("/v1/messages") else openai_error
    return _json(shape(error), error.status, headers or error.headers)


def _log(http: Request, error: ApiError) -> None:
    """Without the message, which may quote the request. Of its own words, only names appear."""

    def name(text: str) -> str:
        return text if _A_NAME.fullmatch(text) else "?"

    client = getattr(http.state, "client", None)
    who = client.name if client else http.client and http.client.host
    line = f"Refused {name(http.method)} {name(http.scope['path'])} from {who}: {error.status}"
    line += f" {error.code or HTTPStatus(error.status).phrase}"
    _logger.warning(line + (f" ({name(error.param)})" if error.param else ""))
