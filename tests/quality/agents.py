"""Checks that real clients each finish a turn, against a server with a scripted engine and an API key.

    npm install --prefix /tmp/agents @anthropic-ai/claude-code @openai/codex opencode-ai \\
        @earendil-works/pi-coding-agent openclaw @continuedev/cli cline
    uv tool install hermes-agent; uv tool install aider-chat
    export PATH=/tmp/agents/node_modules/.bin:$PATH PYTHONPATH=tests
    unshare --map-root-user --net python -m quality.agents [CLIENT ...]

Each client runs in an empty home, with the config that `luce connect` prints, and reads a file with a tool call.
This script must run in its own network namespace, so that the clients can reach nothing but its server.
The exit status is 1 if any client fails.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

from luce.serve.clients.connect import CLIENT_CONFIGS, KEY_VARIABLE
from luce.serve.clients.discovery import endpoint_of
from support.chat_formats import xml_call
from support.scripted import scripted_config, scripted_server

TASK = "Say what secret.txt holds."
# The scripted model's tokenizer has about one token for each byte, so an agent's first prompt needs this much.
CONTEXT, MAX_TOKENS = 190_000, 7_000
# These turn the clients' telemetry and update checks off.
OFFLINE = dict.fromkeys(
    (
        *("DO_NOT_TRACK", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "PI_OFFLINE", "OPENCLAW_NO_AUTO_UPDATE"),
        *("OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH", "CLINE_TELEMETRY_DISABLED"),
        "CLINE_NO_AUTO_UPDATE",
    ),
    "1",
) | {"CONTINUE_METRICS_ENABLED": "0", "CONTINUE_CLI_ENABLE_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


@dataclass
class Client:
    # The shell command, to which the task is appended.
    command: str
    # Where its config is saved. Without a path, the config is a script.
    config: str | None
    # The tool call that reads the file at PATH.
    call: str
    # The start of a message that the client moves to the end of each request.
    moved: str = ""


CLIENTS = {
    "claude-code": Client("claude --output-format json -p", None, xml_call("Read", file_path="PATH")),
    "codex": Client(
        "codex -c analytics.enabled=false -c check_for_update_on_startup=false "
        "exec --skip-git-repo-check --sandbox danger-full-access",
        ".codex/config.toml",
        xml_call("exec_command", cmd="cat PATH"),
    ),
    "opencode": Client("opencode run", ".config/opencode/opencode.jsonc", xml_call("read", filePath="PATH")),
    "pi": Client("pi --provider luce --model tiny -p", ".pi/agent/models.json", xml_call("read", path="PATH")),
    "openclaw": Client(
        "openclaw agent --local --agent main --json --message",
        ".openclaw/openclaw.json",
        xml_call("read", path="PATH"),
        moved="<|im_start|>user\n<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT",
    ),
    "hermes": Client("hermes -z", ".hermes/config.yaml", xml_call("read_file", path="PATH")),
    "continue": Client("cn -p", ".continue/config.yaml", xml_call("Read", filepath="PATH")),
    "cline": Client("cline --act", None, xml_call("read_files", files=[{"path": "PATH"}])),
    "aider": Client(
        "aider --no-git --no-analytics --no-check-update --no-show-release-notes --read secret.txt -m", None, ""
    ),
}


def run_client(name, server, home, command):
    client, port = CLIENTS[name], int(server.url.rpartition(":")[2])
    endpoint = endpoint_of(server.config, "127.0.0.1", port, CONTEXT, server.service.model.capabilities)
    script = CLIENT_CONFIGS[name](endpoint)
    if client.config:
        (home / client.config).parent.mkdir(parents=True, exist_ok=True)
        (home / client.config).write_text(script)
        script = ""
    folders = [str(Path(shutil.which(program)).parent) for program in (client.command.split()[0], "node")]
    env = OFFLINE | {"HOME": str(home), "PATH": os.pathsep.join([*folders, os.defpath]), KEY_VARIABLE: "sesame"}
    options = {"env": env, "cwd": home, "stdin": subprocess.DEVNULL, "timeout": 180, "text": True}
    return subprocess.run(["sh", "-c", f"{script}\nexec {command}"], capture_output=True, **options)


def finishes_a_turn(name):
    client, secret, config = CLIENTS[name], uuid.uuid4().hex, scripted_config()
    config.serve.api_key, config.generate.max_tokens = "sesame", MAX_TOKENS

    def reply(prompt):
        thought = "I must look.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
        if secret in prompt:
            return f"{thought}It holds {secret}."
        if "<tools>" not in prompt or "<tool_response>" in prompt.rpartition(TASK)[2]:
            return f"{thought}A title"
        return thought + client.call.replace("PATH", str(home / "secret.txt"))

    with scripted_server("preserving", config) as server, tempfile.TemporaryDirectory() as folder:
        server.engine.says(reply)
        server.engine.group, home = 8, Path(folder)
        (home / "secret.txt").write_text(secret)
        done = run_client(name, server, home, f"{client.command} '{TASK}'")
        turns = [text for text in server.engine.prompts if TASK in text and ("<tools>" in text or not client.call)]
        is_finished = done.returncode == 0 and secret in done.stdout
        extends = bool(turns) and turns[-1].startswith(
            turns[0].rpartition(client.moved)[0] if client.moved else turns[0]
        )
        print(f"{name}: finished {is_finished}; its last prompt extends its first {extends}")
        if not is_finished:
            print(done.stdout, done.stderr)
        if name == "claude-code":
            is_finished &= keeps_its_window_and_reasoning(server, home, done)
    return is_finished and extends


def keeps_its_window_and_reasoning(server, home, first_turn):
    server.use("preserving")  # this forgets the replies' tokens, so any reasoning in the prompt comes from the client
    run_client("claude-code", server, home, "claude --continue -p Why?")
    has_window = f'"contextWindow":{CONTEXT}' in first_turn.stdout
    keeps_reasoning = server.engine.prompts[-1].count("I must look.") == 2
    for arguments in (f"-p '{TASK}'", "--continue -p Why?"):  # a user's own set-up may name any model
        server.use("preserving")
        run_client("claude-code", server, home, f"claude --model other {arguments}")
    keeps_reasoning &= server.engine.prompts[-1].count("I must look.") == 2
    print(f"claude-code: has the server's context {has_window}; sends its earlier reasoning back {keeps_reasoning}")
    return has_window and keeps_reasoning


def main():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(__doc__)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    finished = [finishes_a_turn(name) for name in sys.argv[1:] or CLIENTS]
    return int(not all(finished))


if __name__ == "__main__":
    sys.exit(main())
