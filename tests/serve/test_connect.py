import json
import re
import subprocess
import tomllib

import pytest
import yaml

from luce.cli.main import main
from luce.serve.clients.connect import CLIENT_CONFIGS, warnings_for
from luce.serve.clients.discovery import Endpoint, running
from support.engine import SETTINGS
from support.scripted import template
from support.server import eventually, serving


def test_it_describes_the_server_that_runs_and_keeps_its_key(tmp_path, weights, capsys):
    with serving(tmp_path, f"model={weights.path}", *SETTINGS, "kv.context=4096", "serve.api_key=sesame") as server:
        eventually(lambda: running()[0].tool_calls is not None)
        for client in CLIENT_CONFIGS:
            assert main(["connect", client]) == 0
            out, err = capsys.readouterr()
            assert all(fact in out for fact in (server.url, weights.path.stem, "4096", "LUCE_API_KEY"))
            assert "sesame" not in out + err
            assert ("needs tool calls" in err) == (client not in ("aider", "open-webui"))
    assert main(["connect", "codex", "model=qwen3.6-27b", "serve.port=9000"]) == 0
    out, err = capsys.readouterr()
    assert "127.0.0.1:9000/v1" in out and "not from a running server" in err
    assert "needs tool calls" not in err


def test_without_a_server_the_models_file_says_whether_it_has_tool_calls(tmp_path, weights, capsys):
    assert main(["connect", "pi", f"model={weights.path}"]) == 0
    assert "needs tool calls" in capsys.readouterr().err
    (path := tmp_path / "qwen.jinja").write_text(template("Qwen3.5-4B"))
    assert main(["connect", "pi", f"model={weights.path}", f"model.chat_template={path}"]) == 0
    out, err = capsys.readouterr()
    assert "needs tool calls" not in err and '"reasoning": true' in out


def test_claude_code_gets_the_model_by_name_and_hermes_its_min_context():
    server = Endpoint(host="::", port=8000, model="agent", context=32768, max_tokens=32768, needs_key=False)
    script = CLIENT_CONFIGS["claude-code"](server)
    assert "export ANTHROPIC_MODEL=agent\n" in script and "AUTO_COMPACT_WINDOW" not in script
    assert not warnings_for("claude-code", server) and "64000" in warnings_for("hermes", server)[0]


def test_an_unknown_client_gets_the_nearest(capsys):
    assert main(["connect", "claude"]) == 1 and "claude-code" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["plain", "a \"b' $(exit 3) `c`\nexit 4 é"])
def test_a_models_name_stays_text(name, tmp_path):
    server = Endpoint(host="::", port=8000, model=name, context=65536, max_tokens=32768, needs_key=False)
    assert tomllib.loads(CLIENT_CONFIGS["codex"](server))["model"] == name
    assert list(json.loads(CLIENT_CONFIGS["opencode"](server).partition("\n")[2])["provider"]["luce"]["models"]) == [
        name
    ]
    script = "\n".join([CLIENT_CONFIGS["claude-code"](server), CLIENT_CONFIGS["open-webui"](server)])
    shown = 'printf %s "$ANTHROPIC_DEFAULT_OPUS_MODEL $OPENAI_API_BASE_URL"'
    assert subprocess.check_output(["sh", "-c", f"{script}\n{shown}"], text=True) == f"{name} http://[::1]:8000/v1"

    assert yaml.safe_load(CLIENT_CONFIGS["hermes"](server))["model"]["default"] == name
    assert yaml.safe_load(CLIENT_CONFIGS["continue"](server))["models"][0]["model"] == name
    pi, openclaw = (json.loads(re.sub(r"(?m)^//.*", "", CLIENT_CONFIGS[each](server))) for each in ("pi", "openclaw"))
    assert {config["providers"]["luce"]["models"][0]["id"] for config in (pi, openclaw["models"])} == {name}
    script = "\n".join(
        ['cline() { printf %s "$7"; }', CLIENT_CONFIGS["aider"](server), CLIENT_CONFIGS["cline"](server)]
    )
    assert subprocess.check_output(["/bin/sh", "-c", script], text=True, env={"HOME": str(tmp_path)}) == name
    assert json.loads((tmp_path / ".aider.luce.json").read_text())[f"openai/{name}"]["max_input_tokens"] == 65536
