import os
import pty
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

from support.machines import write_tree

# This script completes as luce does, and otherwise records its arguments.
STAND_IN = """#!/bin/sh
[ "$1" = completion ] && exec "$PYTHON" -m luce.cli "$@"
printf '%s|' "$@" >>"$TYPED"
echo >>"$TYPED"
"""
SHELLS = {
    "bash": (["bash", "--norc", "-i"], "source <(luce completion bash)"),
    "zsh": (["zsh", "-f", "-i"], "autoload -U compinit; compinit -D -u; source <(luce completion zsh)"),
    "fish": (["fish", "--no-config", "-i"], "luce completion fish | source"),
}
ODD_NAME = "my $(card) 'é'"
KEYS_AND_WORDS = {
    "luce bui\thardware=rtx309\tx": "build|hardware=rtx3090|x|",
    "luce serve megak\tena\tt\tx": "serve|megakernel.enabled=true|x|",
    "luce service unin\t--dr\t": "service|uninstall|--dry-run|",
    "luce build hardware=my\t": f"build|hardware={ODD_NAME}|",
    "luce run model=./wei\t": "run|model=./weights.gguf|",
}


@pytest.fixture
def offered(luce):
    return lambda line: luce("completion", "--next", "--", *line.split(" ")).splitlines()


def test_commands_actions_options_keys_and_values_are_offered(offered):
    expected = {
        "co": ["completion", "config", "connect"],
        "service st": ["start", "status", "stop"],
        "service logs --f": ["--follow"],
        "connect c": ["claude-code", "cline", "codex", "continue"],
        "bench sp": ["speed"],
        "bench acc": ["acceptance", "accuracy"],
        "bench accuracy bench.accuracy.reference_quant=B": ["bench.accuracy.reference_quant=BF16"],
        "models download smollm2-3": ["smollm2-360m"],
        "models hardware=h1": ["hardware=h100"],
        "clean builds pre": ["prefixes"],
        "build mod": ["model.", "model="],
        "build serve.po": ["serve.port="],
        "build hardware=au": ["hardware=auto"],
        "build draft=l": ["draft=laguna-xs-2.1-dflash", "draft=lookup"],
        "build draft.residency=": ["draft.residency=persistent", "draft.residency=request"],
        "build model.thinking.default=a": ["model.thinking.default=always"],
        "build draft.causal=": ["draft.causal=false", "draft.causal=true"],
        "build model.quant=Q6": ["model.quant=Q6_K"],
        "run -- prof": ["profile="],
        "build serve.port=": [],
        "run --image mod": [],
        "profiles show k": [],
        "nonsense ": [],
    }
    assert {line: offered(line) for line in expected} == expected


def test_new_configs_and_profiles_are_seen_and_a_damaged_file_is_made_again(offered, luce_home):
    assert offered("serve profile=") == []
    write_tree(luce_home, {"profiles/coding.yaml": "", "conf/model/mine.yaml": ""})
    assert (offered("profiles show c"), offered("run model=mi")) == (["coding"], ["model=mine"])
    (luce_home / "completion.json").write_text("[")
    assert offered("serve profile=") == ["profile=coding"]


def test_a_later_key_press_imports_no_library(offered):
    offered("build ")
    script = "import sys, luce.cli.main as m; m.main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "completion", "--next", "--", "build", "hardware=h1"]
    found, *modules = subprocess.check_output(command, text=True).split()
    assert found == "hardware=h100"
    assert not {"luce.conf", "numpy", "pydantic", "yaml"} & set(modules)


@pytest.mark.parametrize("shell", ["bash", *(pytest.param(s, marks=pytest.mark.toolchain) for s in ("zsh", "fish"))])
def test_tab_completes_in_a_real_shell(shell, offered, tmp_path, luce_home):
    write_tree(tmp_path, {"bin/luce": STAND_IN, "weights.gguf": ""})
    write_tree(luce_home, {f"conf/hardware/{ODD_NAME}.yaml": "defaults: [sm_86]"})
    (tmp_path / "bin/luce").chmod(0o755)
    offered("build ")
    command, set_up = SHELLS[shell]
    own = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "HOME": tmp_path, "TERM": "dumb", "LC_ALL": "C.UTF-8"}
    environment = own | {"PYTHON": sys.executable, "TYPED": tmp_path / "typed", "LUCE_HOME": luce_home}
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "--ctty", *command], cwd=tmp_path, env=environment, **streams) as process:
        os.close(theirs)
        threading.Thread(target=drain, args=[ours], daemon=True).start()
        os.write(ours, "\n".join([set_up, *KEYS_AND_WORDS, "exit\n"]).encode())
        try:
            process.wait(timeout=120)
        finally:
            process.kill()
    assert (tmp_path / "typed").read_text().splitlines() == list(KEYS_AND_WORDS.values())


def drain(terminal):
    with suppress(OSError), os.fdopen(terminal, "rb", buffering=0) as screen:
        while screen.read(4096):
            pass
