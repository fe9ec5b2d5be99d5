"""The text of the systemd unit that runs `luce serve`."""

import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from luce.conf.compose import parse_overrides
from luce.conf.schema import Config
from luce.errors import LuceError
from luce.storage import home

# luce recognises its own unit file by this first line.
MARK = "# Written by `luce service install`, which replaces it. Keep your changes with `systemctl --user edit luce`."
# A service inherits none of the shell's variables. These locate weights, compilers and devices, and hold no secrets.
_FORWARDED_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT", "XDG_CACHE_HOME", "OLLAMA_MODELS"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
)
_SPARE_SECONDS = 30
_UNPRINTABLE = r"\x00-\x1f\x7f\udc80-\udcff"  # the surrogates stand for bytes that are not UTF-8

_TEXT = """\
{mark}
[Unit]
Description=luce, a language model server
StartLimitIntervalSec=300
StartLimitBurst=5

[Service]
Type=exec
# The colon keeps a $ literal.
ExecStart={command}
# Relative paths in the settings start here.
WorkingDirectory=-{folder}
{environment}
SyslogIdentifier=luce
Restart=on-failure
RestartSec=5
# SIGTERM goes to the server alone, which finishes its requests and then stops its engines.
KillMode=mixed
TimeoutStopSec={stop_seconds}

[Install]
WantedBy=default.target
"""


def unit_text(config: Config, overrides: Sequence[str]) -> str:
    """`config` is the result of composing the overrides."""
    given = parse_overrides(overrides)
    if "model" not in given and "model.source" not in given and not (given.get("profile") and config.profile):
        given = {"model": config.choices["model"], **given}  # or the next `luce build` would change what is served
    python = _plain(sys.executable, "install luce in", forbidden="\"'\\\\")
    command = [f":{python}", "-P", "-m", "luce.cli", "serve", *(f"{key}={text}" for key, text in given.items())]
    variables = {"LUCE_HOME": str(home())}
    variables |= {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
    return _TEXT.format(
        mark=MARK,
        command=" ".join(map(_quoted, command)),
        # The trailing slash preserves a space or a backslash at the end of the name.
        folder=_plain(str(Path.cwd()), "run this in").replace("%", "%%").rstrip("/") + "/",
        environment="\n".join(f"Environment={_quoted(f'{name}={text}')}" for name, text in variables.items()),
        stop_seconds=math.ceil(config.serve.drain_seconds + config.prefix_cache.shutdown_seconds) + _SPARE_SECONDS,
    )


def _quoted(word: str) -> str:
    """Quotes a word as systemd.syntax(7) specifies, and doubles each % as systemd.unit(5) requires."""
    text = re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%")
    return '"' + re.sub(f"[{_UNPRINTABLE}]", lambda found: f"\\x{os.fsencode(found[0]).hex()}", text) + '"'


def _plain(path: str, remedy: str, *, forbidden: str = "") -> str:
    """Checks a path for a setting in which systemd allows no escapes."""
    if found := re.search(f"[{_UNPRINTABLE}{forbidden}]", path):
        raise LuceError(f"systemd cannot take the {found[0]!r} in {path!r}; {remedy} a folder with a plainer name")
    return path
