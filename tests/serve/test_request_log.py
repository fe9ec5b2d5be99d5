"""The line that the server logs for each request."""

import re

import pytest

from support.dialects import CHAT
from support.scripted import scripted_config, scripted_server
from support.server import eventually


@pytest.fixture(scope="module")
def server():
    """No other module's requests reach this server's log."""
    with scripted_server() as server:
        yield server


@pytest.fixture
def logged(server, capsys):
    """Returns a function that waits for that many lines. A request's line follows its response."""
    server.engine.reset()
    chunks = []

    def lines(count):
        eventually(lambda: chunks.append(capsys.readouterr().err) or "".join(chunks).count("\n") >= count)
        return "".join(chunks).splitlines()

    return lines


def test_a_reply_is_logged_once_with_its_status_tokens_and_speeds(server, logged, dialect, stream):
    dialect.ask(server, stream=stream)
    logged(1)
    server.http.get("/v1/models")  # a second line for the reply would come before this request's
    line, following = logged(2)
    assert following.startswith("GET /v1/models")
    [request] = server.engine.requests
    work = rf"prompt {len(request.prompt)} tokens \(\d+ cached\), prefill \d+ tok/s, generated [1-9]\d* tokens"
    assert re.fullmatch(rf"POST {dialect.route} 200 in [\d.]+ s: {work}, decode [\d.]+ tok/s.*, finish stop", line)


def test_a_refusal_is_logged_with_its_cause_and_polling_is_not_logged(server, logged):
    for path in ("/health", "/metrics", "/v1/models?key=secret", "/v1/a%0Ab%1B"):
        server.http.get(path)
    server.post(CHAT.route, {})
    assert [re.sub(r" in [\d.]+ s|; the base URL .*", "", line) for line in logged(3)] == [
        "GET /v1/models 200",
        "GET /v1/a%0Ab%1B 404: Not Found: GET /v1/a b ",
        "POST /v1/chat/completions 400: messages: Field required",
    ]


def test_the_log_can_be_turned_off(capsys):
    config = scripted_config()
    config.serve.log_requests = False
    with scripted_server(config=config) as server:
        assert server.http.get("/v1/models").is_success
    assert not capsys.readouterr().err
