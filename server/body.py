"""A request's bytes as JSON, at a cost that holds up no other thread."""

import json
from typing import Any

from starlette.requests import ClientDisconnect, Request

from .clients import Ticket
from .errors import ApiError

MAX_BODY_BYTES = 8 << 20
#: The parser keeps Python's lock from one number to the next, so what lies between is limited.
MAX_PARTS = 1 << 17
_BYTES_FOR_A_TOKEN = 4


def size_of(length: int) -> int:
    return length // _BYTES_FOR_A_TOKEN


async def receive(http: Request, ticket: Ticket) -> bytes:
    _check_length(int(http.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for chunk in http.stream():
            body += chunk
            _check_length(len(body))
            ticket.hold(1, size_of(len(body)))
    except ClientDisconnect:
        raise ApiError(400, "the body was cut off") from None
    return bytes(body)


def parse(raw: bytes) -> dict[str, Any]:
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (parts := unescaped.count(b'"') // 2) <= MAX_PARTS:
        between_strings = b"".join(unescaped.split(b'"')[::2])
        parts += between_strings.count(b"[") + between_strings.count(b"{")
    if parts > MAX_PARTS:
        raise ValueError(f"the JSON must have at most {MAX_PARTS:,} strings, lists and objects")
    try:
        # Other threads get their turns in these calls, which they would not in the built-in ones.
        data = json.loads(
            raw.decode("utf-8-sig"),
            parse_int=lambda digits: int(digits),
            parse_float=lambda digits: float(digits),
        )
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(data, dict):
        raise ValueError("the body must be a JSON object")
    return data


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise ApiError(413, f"the body must have at most {MAX_BODY_BYTES:,} bytes")
