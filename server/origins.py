"""Which web pages may call the server.

A browser sends any page's plain POST without asking first. CORS would only keep the answer from
the page, so the request itself is refused.
"""

import re
from collections.abc import Collection

from starlette.requests import Request

from .errors import ApiError

#: Any other name may be one that a foreign page has pointed at this machine.
_ADDRESS = re.compile(r"(localhost|[0-9.]+|\[[0-9a-f:]+\])(:[0-9]+)?")


def check(http: Request, allowed: Collection[str]) -> None:
    origin, host = http.headers.get("origin"), http.headers.get("host", "")
    if origin is None or origin in allowed or "*" in allowed:
        return
    if origin.partition("://")[2] != host or not _ADDRESS.fullmatch(host):
        message = f"pages from {origin} may not call this server; see --allowed-origins"
        raise ApiError(403, message, code="origin_not_allowed")
