"""Base URLs as people spell them, and the web pages that may call the server."""

import pytest

from support.dialects import CHAT, HELLO, MESSAGES, Said

PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-app"}


@pytest.mark.parametrize("base", ["", "/", "/v1/", "/v1%20", "/V1", "/v1/v1", "/api/v1", "/v1/chat/completions"])
def test_a_base_url_works_however_it_is_spelt(api, dialect, base):
    route = dialect.route if dialect is MESSAGES else dialect.route.removeprefix("/v1")
    for url in (api.url + base + route, api.url + base + route + "/"):
        assert dialect.read(api.post(url, dialect.body()).json()) == Said("Hello.")
    assert api.http.get(f"{api.url}{base}/models").json()["object"] == "list"


def test_another_spelling_still_needs_the_key(api, monkeypatch):
    monkeypatch.setattr(api.config.serve, "api_key", "key")
    assert [api.http.get(path).status_code for path in ("/models", "/v1/props", "/v1/health")] == [401, 401, 200]
    assert api.post("/messages", {"messages": HELLO}).json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("path", ["/v1", "/v2/models", "/api/v0/model"])
def test_a_404_gives_the_base_url(api, path):
    response = api.http.get(path)
    assert response.status_code == 404 and f"base URL is {api.url}/v1" in str(response.json()["error"])


@pytest.mark.parametrize(
    ("entry", "origin", "allowed"),
    [
        ("http://localhost:3000", "http://localhost:3000", True),
        ("HTTPS://App.test:443/chat/", "https://app.test", True),
        ('"localhost:3000"', "http://localhost:3000", True),
        ("*", "null", True),
        ("http://localhost:3000", "http://localhost:3001", False),
        ("https://app.test", "http://app.test", False),
        ("https://app.test", "https://app.test.other.test", False),
        ("app.test", "null", False),
    ],
)
def test_only_a_named_page_may_call_the_server(api, monkeypatch, stream, entry, origin, allowed):
    """Only the header is foreign: the connection is to the test's own server."""
    monkeypatch.setattr(api.config.serve, "cors_origins", [entry])
    monkeypatch.setattr(api.config.serve, "api_key", "key")
    preflight = api.http.options(CHAT.route, headers=PREFLIGHT | {"Origin": origin})
    keyless = api.post(CHAT.route, CHAT.body(), headers={"Origin": origin})
    answered = api.post(CHAT.route, CHAT.body(stream=stream), headers={"Origin": origin, "x-api-key": "key"})
    responses = [preflight, keyless, answered]
    assert [each.status_code for each in responses] == ([200, 401, 200] if allowed else [403] * 3)
    assert {each.headers.get("access-control-allow-origin") for each in responses} == {origin if allowed else None}
    if allowed:
        assert "authorization" in preflight.headers["access-control-allow-headers"]
    else:
        assert "serve.cors_origins" in preflight.json()["error"]["message"]
