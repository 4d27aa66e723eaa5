"""Which web pages may call the server."""

import pytest
from served import COMPLETIONS, error_of, serve

from verikern.server.settings import Settings

PAGE, OTHER = "http://localhost:3000", "https://other.test"
BODY = '{"prompt": "a", "max_tokens": 1}'
ALLOW = "access-control-allow-origin"


def post(http, origin, **headers):
    headers |= {"Origin": origin, "Content-Type": "text/plain"}  # which needs no preflight
    return http.post(COMPLETIONS, content=BODY, headers=headers)


def preflight(http, origin):
    asks = {"Method": "POST", "Headers": "authorization,x-api-key"}
    headers = {f"Access-Control-Request-{name}": value for name, value in asks.items()}
    return http.options(COMPLETIONS, headers=headers | {"Origin": origin})


def test_by_default_a_foreign_pages_request_does_not_run(tiny, caplog):
    with serve(tiny("dense")) as http:
        for response in (
            *(post(http, origin) for origin in (PAGE, OTHER, "null")),
            post(http, "http://rebound.test:8000", Host="rebound.test:8000"),
            preflight(http, PAGE),
            http.get("/metrics", headers={"Origin": PAGE}),
        ):
            assert "--allowed-origins" in error_of(response, 403)["message"]
            assert ALLOW not in response.headers
        assert http.metric("prompt_tokens_total") == 0
        assert caplog.text.count("403 origin_not_allowed") == 6
        assert post(http, http.server.url).status_code == 200


def test_an_allowed_page_gets_cors_headers_and_still_needs_the_key(tiny):
    with serve(tiny("dense"), allowed_origins=[f"{PAGE}/"], api_keys=["k"]) as http:
        responses = (
            preflight(http, PAGE),
            post(http, PAGE, Authorization="Bearer k"),
            post(http, PAGE),
        )
        assert [(r.status_code, r.headers[ALLOW]) for r in responses] == [
            (status, PAGE) for status in (200, 200, 401)
        ]
        assert "x-api-key" in responses[0].headers["access-control-allow-headers"]
        error_of(post(http, OTHER, Authorization="Bearer k"), 403)


def test_a_star_allows_any_page(tiny):
    with serve(tiny("dense"), allowed_origins=["*"]) as http:
        response = post(http, OTHER)
        assert (response.status_code, response.headers[ALLOW]) == (200, "*")


def test_origins_are_written_as_a_browser_writes_them():
    given = ["HTTPS://A.test:443/", "http://a.test:80", "http://a.test:443", "app://obsidian.md"]
    written = "https://a.test", "http://a.test", *given[2:]
    assert Settings(served_model_name="m", allowed_origins=given).allowed_origins == written
    for wrong in ("a.test", "http://a.test/page", "https://*.a.test"):
        with pytest.raises(ValueError, match="allowed_origins"):
            Settings(served_model_name="m", allowed_origins=[wrong])
