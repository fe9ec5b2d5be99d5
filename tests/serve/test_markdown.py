"""The Markdown renderer, and the limits of its route."""

import random
import socket
from contextlib import ExitStack

import pytest

from luce.serve.status import rendering
from luce.serve.status.markdown import MarkdownRenderer
from support.server import eventually

RENDERER = MarkdownRenderer()
LINK = '<a href="{}" target="_blank" rel="noopener noreferrer">{}</a>'


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("**a**\n~~b~~", "<p><strong>a</strong><br>\n<s>b</s></p>"),
        ("3. a", '<ol start="3">\n<li>a</li>\n</ol>'),
        ("List<T> <script>x</script>", "<p>List&lt;T&gt; &lt;script&gt;x&lt;/script&gt;</p>"),
        ("a<br>b `<br>` <br onclick=x>", "<p>a<br>\nb <code>&lt;br&gt;</code> &lt;br onclick=x&gt;</p>"),
        ("main.py and https://a.test/b", f"<p>main.py and {LINK.format('https://a.test/b', 'https://a.test/b')}</p>"),
        ("![a <b>](https://a.test/?secret)", f"<p>{LINK.format('https://a.test/?secret', 'a &lt;b&gt;')}</p>"),
        ("```no-such\n<b>\n```", '<pre><code data-language="no-such">&lt;b&gt;\n</code></pre>'),
        ('```"onclick="x\n```', '<pre><code data-language="&quot;onclick=&quot;x"></code></pre>'),
        ("```Python\n\npass\n```", '<pre><code data-language="Python">\n<span class="k">pass</span>\n</code></pre>'),
        ("|a|\n|-:|", '<table>\n<thead>\n<tr>\n<th align="right">a</th>\n</tr>\n</thead>\n</table>'),
    ],
)
def test_it_renders(text, html):
    assert RENDERER.render(text).stable.strip() == html


@pytest.mark.parametrize(
    "url", ["javascript:x", "JaVa&#83;cript:x", "data:text/html,x", "data:image/png;base64,AA", "/props", "//a.test"]
)
def test_a_link_with_another_scheme_stays_text(url):
    assert "<a" not in RENDERER.render(f"[a]({url}) ![b]({url}) <{url}> [c]\n\n[c]: {url}").stable


def test_the_sanitizer_holds_even_if_the_parser_lets_html_through():
    renderer = MarkdownRenderer()
    renderer._parser.options["html"] = True
    text = '<p id=key style=a onclick=x><a href=javascript:x>a</a><span class="k banner">b</span><img src=x><script>c'
    link = '<a target="_blank" rel="noopener noreferrer">a</a>'
    assert renderer.render(text).stable == f'<p>{link}<span class="k">b</span></p>'


LINES = [
    "",
    "",
    "",
    "a 😀 *b*",
    "# h",
    "---",
    "===",
    "- a",
    "  b",
    "1. a",
    "22. b",
    "    c",
    "> q",
    "```",
    "|a|b|",
    "|-|-|",
]


@pytest.mark.parametrize("seed", range(4))
def test_the_stable_blocks_of_a_stream_are_those_of_the_whole_text(seed):
    rng = random.Random(seed)
    text = "".join(rng.choice(LINES) + rng.choice(["\n", "\n", "\r\n"]) for _ in range(120))
    html, tail = "", ""
    for character in text:
        tail += character
        rendered = RENDERER.render(tail, is_partial=True)
        html, tail = html + rendered.stable, tail.encode("utf-16-le")[2 * rendered.stable_length :].decode("utf-16-le")
    assert html + RENDERER.render(tail).stable == RENDERER.render(text).stable
    assert len(tail) < len(text) / 2


def test_the_route_needs_the_key_and_logs_only_refusals(api, monkeypatch, capsys):
    monkeypatch.setattr(api.service.settings, "api_key", "k")
    response = api.http.post("/markdown?partial", content=b"a\n\nb\xff\n", headers={"x-api-key": "k"})
    assert response.json() == {"stable": "<p>a</p>\n", "stable_length": 3, "tail": "<p>b\ufffd</p>\n"}
    assert api.http.get("/chat.js").status_code == 200
    assert api.http.post("/markdown", content="a").status_code == 401
    api.http.get("/health")  # by now the line for the last request has been written
    assert [line.split(" in ")[0] for line in capsys.readouterr().err.splitlines()] == ["POST /markdown 401"]


@pytest.mark.parametrize(
    ("text", "seconds", "status", "message"),
    [
        ("a" * (2**20 + 1), 10, 413, "the Markdown is over 1 MiB"),
        (f"[a]: http://a.test/{'b' * 10_000}\n\n{'[a] ' * 900}", 10, 400, "expands to over 8 MiB of HTML"),
        ("![" * 500_000, 0.2, 400, "rendering Markdown took over serve.prepare_seconds=0.2"),
    ],
    ids=["text", "html", "cpu time"],
)
def test_a_text_past_a_limit_is_refused_and_the_next_is_rendered(api, monkeypatch, text, seconds, status, message):
    monkeypatch.setattr(api.service.settings, "prepare_seconds", seconds)
    response = api.http.post("/markdown", content=text)
    assert response.status_code == status and message in response.json()["error"]["message"]
    assert api.http.post("/markdown", content="a").json()["stable"] == "<p>a</p>\n"


def test_requests_past_the_limit_in_flight_get_a_429(api):
    def status():
        return api.http.post("/markdown", content="a").status_code

    with ExitStack() as stack:

        def stall_a_request():
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", api.http.base_url.port)))
            connection.sendall(b"POST /markdown HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1\r\n\r\n")

        for _ in range(rendering.MAX_IN_FLIGHT - 1):
            stall_a_request()
        assert status() == 200
        eventually(lambda: stall_a_request() or status() == 429)
    eventually(lambda: status() == 200)
