import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from luce.cli.main import main
from support.scripted import scripted_server


class Foreign(ThreadingHTTPServer):
    """Another maker's server. `answer` turns a body into text, a status with its message, or a whole stream."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {"/v1/models": {"data": [{"id": "other"}]}}
        self.answer, self.bodies, self.headers = lambda body: "Paris.", [], []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        page = self.server.pages.get(self.path)
        self._send(404 if page is None else 200, page if isinstance(page, bytes) else json.dumps(page).encode())

    do_HEAD = do_GET

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self.server.headers.append(self.headers)
        match self.server.answer(body):
            case int(status), message:
                self._send(status, json.dumps({"error": {"message": message}}).encode())
            case str(text):
                frame = {"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]}
                self._send(200, f"data: {json.dumps(frame, ensure_ascii=False)}\r\n\r\ndata: [DONE]\r\n\r\n".encode())
            case stream:
                self._send(200, stream)

    def _send(self, status, content):
        self.send_response(status)
        # The last two are the hub's.
        told = {"content-length": len(content), "retry-after": 0, "etag": f'"{hash(content)}"'}
        for name, value in (told | {"x-repo-commit": self.path.partition("/resolve/")[2][:40]}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):  # an interrupted client has gone
                self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def foreign():
    with Foreign() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def scripted_luce():
    with scripted_server() as server:
        yield server


@pytest.fixture
def served(scripted_luce):
    scripted_luce.engine.reset()
    scripted_luce.engine.group = 16
    return scripted_luce


class Command:
    def __init__(self, capsys):
        self._capsys, self.err = capsys, ""

    def __call__(self, *words, status=0):
        found = main(["bench", *map(str, words)])
        out, self.err = self._capsys.readouterr()
        assert found == status, self.err
        return out

    def scores(self, *words):
        return json.loads(self(*words, "--json"))["scores"]

    def fault(self, *words):
        assert not self(*words, status=1)
        return self.err.splitlines()[-1]


@pytest.fixture
def luce_bench(capsys):
    return Command(capsys)
