"""What the subcommands have in common: `key=value` overrides and `--json`."""

import argparse
import difflib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields

from luce.conf.schema import Config


def add_overrides(parser: argparse.ArgumentParser, *, metavar: str = "key=value") -> None:
    """`args.overrides` gets every word that is not an option, wherever it stands."""
    parser.add_argument("overrides", nargs="*", metavar=metavar, help="settings, such as model=smollm2-360m")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def print_json(result: Mapping[str, object]) -> None:
    """Paths become strings."""
    print(json.dumps(result, indent=2, default=str))


def split_overrides(words: Iterable[str]) -> tuple[list[str], list[str]]:
    """Parts the overrides from the other words, for a command that also takes free text."""
    overrides: list[str] = []
    text: list[str] = []
    for word in words:
        (overrides if _is_override(word) else text).append(word)
    return overrides, text


def _is_override(word: str) -> bool:
    """True of `model=My Files/a.gguf`, and of a misspelt key so that it is reported, but not of `x=2; and x+1?`."""
    key = re.match(r"\+*([\w-]+)(\.[\w-]+)*=", word)
    if key is None:
        return False
    return " " not in word or bool(difflib.get_close_matches(key[1], [f.name for f in fields(Config)], cutoff=0.8))
