"""Images by URL. Every connection goes to a loopback server that the test starts."""

import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from luce.conf.schema.serve import ServeImagesConfig
from luce.errors import LuceError
from luce.serve.images import fetching
from luce.serve.images.fetching import Fetcher, is_public
from support.dialects import CHAT, DIALECTS
from support.images import BLUE, RED, colours, image_file, image_part, install, seeing_model
from support.scripted import scripted_config


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["Host"], self.path))
        route, _, rest = self.path[1:].partition("/")
        self.send_response({"missing": 404, "to": 302, "hops": 302}.get(route, 200))
        if route == "to":
            self.send_header("Location", rest)
        elif route == "hops":
            self.send_header("Location", f"/hops/{int(rest) - 1}" if int(rest) > 1 else "/image")
        self.end_headers()
        with suppress(ConnectionError):
            while route in ("endless", "slow"):
                self.wfile.write(bytes(2**16 if route == "endless" else 1))
                time.sleep(0.01 * (route == "slow"))
            self.wfile.write(self.server.file)

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.file, server.url = [], image_file(RED), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetcher(**settings):
    return Fetcher(ServeImagesConfig(**{"fetch": True, "fetch_private": True} | settings))


def test_only_global_unicast_addresses_are_public():
    """This only classifies text, and connects to nothing."""
    private = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.9 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 255.255.255.255 "
    private += ":: ::1 fe80::1%eth0 fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::"
    assert not list(filter(is_public, private.split()))
    assert all(map(is_public, ["93.184.215.14", "2606:2800::1", "::ffff:93.184.215.14", "64:ff9b::93.184.215.14"]))


@pytest.mark.parametrize(
    ("settings", "cause"), [({}, "serve.images.fetch=true"), ({"fetch": True}, "serve.images.fetch_private")]
)
def test_neither_setting_is_on_by_default(site, settings, cause):
    with pytest.raises(LuceError, match=cause):
        Fetcher(ServeImagesConfig(**settings)).fetch(f"{site.url}/image")
    assert not site.asked


def test_a_redirect_is_checked_as_the_first_url_is(site, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(fetching, "is_public", lambda _: next(verdicts))
    with pytest.raises(LuceError, match="private address"):
        fetcher(fetch_private=False).fetch(f"{site.url}/hops/1")
    assert len(site.asked) == 1


def test_a_name_is_looked_up_once_and_stays_in_the_host_header(site, monkeypatch):
    looked_up, port = [], site.server_port

    def getaddrinfo(host, *_, **__):
        looked_up.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    assert fetcher().fetch(f"http://localhost:{port}/image") == site.file
    assert (looked_up, site.asked) == ([b"localhost"], [(f"localhost:{port}", "/image")])


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("hops/4", "redirects more than 3 times"),
        ("to/file:///image.png", "not an http or https URL"),
        ("missing", "status 404"),
        ("endless", "fetch_mib=1"),
        ("slow", "fetch_seconds=0.5"),
    ],
)
def test_a_download_has_limits(site, path, cause):
    with pytest.raises(LuceError, match=cause):
        fetcher(fetch_mib=1, fetch_seconds=0.5 if path == "slow" else 60).fetch(f"{site.url}/{path}")


def test_the_downloads_of_a_request_share_their_limit(site):
    site.file, shared = bytes(600_000), fetcher(fetch_mib=1)
    assert shared.fetch(f"{site.url}/hops/3") == site.file
    with pytest.raises(LuceError, match="fetch_mib=1"):
        shared.fetch(f"{site.url}/image")


def test_every_dialect_gets_the_file_that_a_url_has_now(api, site):
    def question(dialect):
        return {dialect.history: [{"role": "user", "content": [image_part(dialect, f"{site.url}/image")]}]}

    install(api, seeing_model("Qwen3.5-4B", scripted_config()))
    response = api.post(CHAT.route, question(CHAT))
    assert response.status_code == 400 and "serve.images.fetch=true" in response.text and not site.asked
    (config := scripted_config()).serve.images = ServeImagesConfig(fetch=True, fetch_private=True)
    install(api, seeing_model("Qwen3.5-4B", config))
    for dialect, colour in zip(DIALECTS, (RED, BLUE, RED), strict=True):
        site.file = image_file(colour)
        dialect.ask(api, **question(dialect))
        assert colours(api.engine.requests[-1]) == [colour]
