"""Errors in the shape of OpenAI's."""

from typing import Any

_LONGEST_MESSAGE = 1000  # one may quote what the client sent
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status, self.message, self.param, self.code = status, message, param, code

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    @property
    def body(self) -> dict[str, Any]:
        general = "invalid_request_error" if self.status < 500 else "server_error"
        error = {
            "message": self.message[:_LONGEST_MESSAGE],
            "type": _TYPES.get(self.status, general),
            "param": self.param and self.param[:_LONGEST_MESSAGE],
            "code": self.code,
        }
        return {"error": error}
