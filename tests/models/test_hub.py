"""The hub's real client, against a local server that refuses in each of the hub's ways."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

# A repository's name -> the status, the hub's error code, and what luce must say.
REFUSALS = {
    "absent": (404, "RepoNotFound", "neither a local path nor a model on the hub"),
    "gated": (403, "GatedRepo", "accept its terms"),
    "moved": (404, "RevisionNotFound", "no revision"),
    "expired": (401, "", "refused the token"),
    "spent": (402, "", "allowance"),
    "forbidden": (403, "", "403"),
}
SCRIPT = """
import sys
from luce.conf.model_schema import ModelConfig
from luce.errors import LuceError
from luce.models.sources import fetch

for source in sys.argv[1:]:
    try:
        fetch(ModelConfig(source=source))
    except LuceError as error:
        print(error)
"""


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code, _ = next((v for k, v in REFUSALS.items() if f"/{k}/" in self.path), (404, "EntryNotFound", ""))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        if status == 401:
            self.send_header("X-Error-Message", "Invalid credentials in Authorization header")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


def test_each_refusal_of_the_hub_becomes_one_line(tmp_path):
    causes = {f"a/{name}{file}": cause for name, (*_, cause) in REFUSALS.items() for file in ("", "/m.gguf")}
    causes["a/present/m.gguf"] = "has no file 'm.gguf'"
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | hub
        environment |= {"no_proxy": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run([sys.executable, "-c", SCRIPT, *causes], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    for line, cause in zip(done.stdout.splitlines(), causes.values(), strict=True):
        assert cause in line
