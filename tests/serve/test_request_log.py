"""The line that the server logs for each request."""

import re

import pytest

from support.dialects import CHAT
from support.scripted import scripted_config, scripted_server


@pytest.fixture
def lines_of(capsys):
    def lines(use, **settings):
        config = scripted_config()
        vars(config.serve).update(settings)
        with scripted_server(config=config) as server:
            server.engine.says("Hello.")
            use(server)
        return capsys.readouterr().err.splitlines()

    return lines


def test_a_reply_is_logged_once_with_its_status_tokens_and_speeds(lines_of, dialect, stream):
    requests = []
    [line] = lines_of(lambda server: (dialect.ask(server, stream=stream), requests.extend(server.engine.requests)))
    work = rf"prompt {len(requests[0].prompt)} tokens \(\d+ cached\), prefill \d+ tok/s, generated [1-9]\d* tokens"
    assert re.fullmatch(rf"POST {dialect.route} 200 in [\d.]+ s: {work}, decode [\d.]+ tok/s.*, finish stop", line)


def test_a_refusal_is_logged_with_its_cause_and_polling_is_not_logged(lines_of):
    def use(server):
        for path in ("/health", "/metrics", "/v1/models?key=secret", "/v1/a%0Ab%1B"):
            server.http.get(path)
        server.post(CHAT.route, {})

    assert [re.sub(r" in [\d.]+ s|; the base URL .*", "", line) for line in lines_of(use)] == [
        "GET /v1/models 200",
        "GET /v1/a%0Ab%1B 404: Not Found: GET /v1/a b ",
        "POST /v1/chat/completions 400: messages: Field required",
    ]


def test_the_log_can_be_turned_off(lines_of):
    assert lines_of(CHAT.ask, log_requests=False) == []
