"""A refusal or a failure. Each protocol writes it in its own shape."""

_LONGEST_MESSAGE = 1000  # one may quote what the client sent
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status, self.message = status, message[:_LONGEST_MESSAGE]
        self.param, self.code = param and param[:_LONGEST_MESSAGE], code

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})
