"""Parses the entries of `serve.models` into the overrides of each further model."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from luce.conf import files
from luce.conf.compose import parse_overrides
from luce.conf.devices import find_device
from luce.conf.other_device import hardware_overrides
from luce.conf.schema import Config
from luce.errors import LuceError

# A further model takes these sections from the command line. The other sections describe the default model alone.
_INHERITED = ("serve", "hardware", "toolchain", "prefix_cache", "generate")
# These apply to the server as a whole, so an entry cannot set them.
_SERVER_KEYS = frozenset(
    f"serve.{name}"
    for name in (
        *("host", "port", "api_key", "allowed_hosts", "cors_origins", "body_mib", "read_seconds"),
        *("drain_seconds", "log_requests", "models", "max_loaded"),
    )
)
# An entry is split only before a key, so a path with a space needs no quotes.
_BEFORE_KEY = re.compile(r"\s+(?=\+?[A-Za-z_][\w.]*=)")
_KEY = re.compile(r"\+?[A-Za-z_][\w.]*=")


@dataclass(frozen=True)
class ModelEntry:
    overrides: list[str]
    # The index among the back end's devices.
    device: int


def parse_entry(text: str, default: Config, overrides: Sequence[str], profiles: Collection[str] = ()) -> ModelEntry:
    """`default` is the default model's config, and `overrides` are the command line's.

    An entry's first word may be a bare model or profile. `name` and `device` are an entry's own keys.
    """
    first, *rest = _BEFORE_KEY.split(text.strip())
    if not _KEY.match(first):
        first = f"profile={first}" if first in profiles and first not in files.names("model") else f"model={first}"
    own = parse_overrides([first, *rest])
    if not own.keys() & {"model", "model.source", "profile"}:
        raise LuceError("it names no model; start it with a model or with profile=NAME")
    if key := next((key for key in own if key in _SERVER_KEYS), None):
        raise LuceError(f"{key} applies to the whole server; set it outside serve.models")
    if "name" in own:
        own["model.name"] = own.pop("name")

    given = parse_overrides(overrides)
    inherited = {key: value for key, value in given.items() if _section(key) in _INHERITED and key != "serve.models"}
    if given.get("profile") == "none":
        inherited["profile"] = "none"
    device = own.pop("device", None)
    is_elsewhere = device is not None and device not in (default.hardware.backend, f"{default.hardware.backend}:0")
    if is_elsewhere or "hardware" in own:
        inherited = {key: value for key, value in inherited.items() if _section(key) != "hardware"}
    if device is not None and is_elsewhere:
        detected = hardware_overrides(device, "device")
        inherited |= {} if "hardware" in own else detected
    index = find_device(device, "device").index if device else 0
    return ModelEntry([f"{key}={value}" for key, value in (inherited | own).items()], index)


def _section(key: str) -> str:
    return key.partition(".")[0]
