"""Lists the completions of a command line for the shells' scripts.

Collecting them imports every command and the schema, which is too slow for a key press. So they are cached in a file
until luce's source, the user's configs or the profiles change.
"""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args, get_origin

from luce.cli.main import COMMANDS
from luce.storage import home, replacing


class _Command(TypedDict):
    options: list[str]
    # The options that take a file, whose name the shell completes.
    file_options: list[str]
    actions: list[str]
    # The setting whose values may follow the action.
    names: str | None
    takes_settings: bool


class _Index(TypedDict):
    stamps: dict[str, int]
    commands: dict[str, _Command]
    # The possible values of each setting. The list is empty for a number, a path or free text.
    values: dict[str, list[str]]


def completions(words: Sequence[str]) -> list[str]:
    """Completes the last of the words after `luce`. A result that ends in `=` or `.` is itself incomplete."""
    *before, typed = words
    offered = _after(before, typed) if before else [*COMMANDS, *(["--help", "--version"] if typed else [])]
    return sorted({word for word in offered if word.startswith(typed) and word.isprintable()})


def _after(before: Sequence[str], typed: str) -> list[str]:
    if before[0] not in COMMANDS:
        return []
    index = _load_index()
    command, values = index["commands"][before[0]], index["values"]
    if before[-1] in command["file_options"]:
        return []
    if typed.startswith("-"):
        return command["options"]
    if "=" in typed:
        key = typed.partition("=")[0]
        return [f"{key}={value}" for value in values.get(key, ())]
    if command["actions"] and not set(before[1:]) & set(command["actions"]):
        if actions := [action for action in command["actions"] if action.startswith(typed)]:
            return actions
    elif names := [name for name in values.get(command["names"] or "", ()) if name.startswith(typed)]:
        return names
    if not command["takes_settings"]:
        return [] if command["names"] else command["actions"]
    # Keys are completed one section at a time, as paths are, because there are hundreds of them.
    levels = (re.match(rf"{re.escape(typed)}[^.]*[.=]", f"{key}=") for key in values)
    return [level[0] for level in levels if level]


def _load_index() -> _Index:
    path, stamps = home() / "completion.json", _modification_times()
    with suppress(OSError, ValueError, LookupError, TypeError):
        cached: _Index = json.loads(path.read_bytes())
        if cached["stamps"] == stamps:
            return cached
    collected = _Index(stamps=stamps, commands={name: _command(name) for name in COMMANDS}, values=_values())
    with suppress(OSError), replacing(path) as temporary:
        temporary.write_text(json.dumps(collected), encoding="utf-8")
    return collected


def _modification_times() -> dict[str, int]:
    package = Path(__file__).parent.parent
    paths = [
        *package.glob("cli/*.py"),
        *package.glob("conf/[!_]*"),
        *package.glob("conf/schema/*.py"),
        *home().glob("conf/*"),
        *home().glob("profiles"),
    ]
    return {str(path): path.stat().st_mtime_ns for path in paths if path.exists()}


def _command(name: str) -> _Command:
    module, parser = import_module(f"luce.cli.{name}"), argparse.ArgumentParser(prog=f"luce {name}")
    module.add_arguments(parser)
    usage = parser.format_usage()
    return _Command(
        options=["--help", *re.findall(r"(?m)^  (?:-\w[^,\n]*, )?(--[\w-]+)", parser.format_help())],
        file_options=re.findall(r"(--[\w-]+) FILE", usage),
        actions=list(getattr(module, "ACTIONS", ())),
        names=getattr(module, "NAMES", None),
        takes_settings="key=value" in usage,
    )


def _values() -> dict[str, list[str]]:
    from luce.conf import files
    from luce.conf.compose import FILELESS_DRAFTS
    from luce.conf.layers import settings
    from luce.models.gguf.quant_mix import QUANT_MIXES
    from luce.tune.profiles.record import stored_profiles

    values = {key: _choices(kind) for key, kind in settings().items() if key != "choices"}
    values |= {group: files.names(group) for group in files.GROUPS}
    values["hardware"].append("auto")
    values["draft"] += FILELESS_DRAFTS
    values["profile"] = [path.stem for path in stored_profiles()]
    values["model.quant"] = values["draft.quant"] = list(QUANT_MIXES)
    return values


def _choices(kind: Any) -> list[str]:
    if kind is bool:
        return ["true", "false"]
    if get_origin(kind) is Literal:
        return [str(value) for value in get_args(kind)]
    if isinstance(kind, type) and issubclass(kind, Enum):
        return [str(member.value) for member in kind]
    return [choice for option in get_args(kind) for choice in _choices(option)]
