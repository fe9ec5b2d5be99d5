"""Merges layers of plain values, and validates the result against the schema.

Hydra composes the config files (groups.py). The layers above them, such as a profile and the command line, are merged
here: Hydra's override grammar cannot take text literally, and a composition takes 0.1 s, too long for a tuner's loop.
"""

import dataclasses
import difflib
import re
import reprlib
import types
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from luce.compat.settings import current_key, with_current_keys
from luce.conf.schema import Config
from luce.errors import LuceError, unknown

# An item and its comma. The groups are the item's text in double quotes, in single quotes, and bare.
_LIST_ITEM = re.compile(r"""(?:\s*"([^"]*)"\s*|\s*'([^']*)'\s*|([^,]*))(?:,|\Z)""")


@dataclass(frozen=True)
class Layer:
    """A layer holds values by nested or dotted keys. `origins` has the file and line of each dotted key, for errors."""

    values: Mapping[str, Any]
    origins: Mapping[str, str] = field(default_factory=dict)


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the dotted keys of a section into nested ones."""
    result: dict[str, Any] = {}
    for key, value in values.items():
        first, *rest = str(key).split(".")
        result = _merged(result, {first: reduce(lambda inner, name: {name: inner}, reversed(rest), value)})
    return result


def checked(layers: Sequence[Layer]) -> Config:
    """Merges the layers, of which the later ones win, into a validated config."""
    values = reduce(_merged, (with_current_keys(nested(layer.values)) for layer in layers))
    try:
        return _adapter().validate_python(values, extra="forbid")
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = ".".join(map(str, error["loc"]))
    origin = _origin_of(key, layers)
    raise LuceError(f"{origin}: {_explain(key, error)}" if origin else _explain(key, error))


def _origin_of(key: str, layers: Sequence[Layer]) -> str | None:
    """Finds the file and line of `key`, or else of the nearest entry that contains it or lies inside it."""
    origins = {current_key(name): origin for layer in layers for name, origin in layer.origins.items()}
    related = [name for name in origins if f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.")]
    nearest = min(related, key=lambda name: abs(len(name) - len(key)), default="")
    return origins.get(nearest)


def top_value(layers: Sequence[Layer], section: str, key: str) -> Any:
    """Returns the unvalidated value of `section.key` in the highest layer that sets it, or None."""
    sections = [nested(layer.values).get(section) for layer in reversed(layers)]
    return next((values[key] for values in sections if isinstance(values, Mapping) and key in values), None)


def parse_value(key: str, text: str) -> object:
    """Parses the value of an override. A scalar stays text, which validation converts to the setting's type."""
    if not (kinds := kinds_of(key)):
        raise unknown_setting(key)
    if Any in kinds:
        is_list = "," in text or text.startswith("[")
        return [_inferred(item) for item in _items(text)] if is_list else _inferred(text)
    if type(None) in kinds and text in ("", "null"):
        return None
    return _items(text) if takes_list(key) else text


def takes_list(key: str) -> bool:
    return any(typing.get_origin(kind) in (list, tuple) for kind in kinds_of(key))


def takes_text(key: str) -> bool:
    """Returns whether every value of the setting, other than null, is a string."""
    kinds = [kind for kind in kinds_of(key) if kind is not type(None)]
    types_of_values = [
        each
        for kind in kinds
        for each in (map(type, typing.get_args(kind)) if typing.get_origin(kind) is typing.Literal else [kind])
    ]
    return bool(kinds) and all(isinstance(each, type) and issubclass(each, str) for each in types_of_values)


def _items(text: str) -> list[str]:
    """Between brackets an item may be quoted, as in JSON or Hydra, and may then contain commas."""
    if text.startswith("[") and text.endswith("]"):
        items = ["".join(groups) for groups in _LIST_ITEM.findall(text[1:-1])]
    else:
        items = text.split(",")
    return [item.strip() for item in items if item.strip()]


def _inferred(text: str) -> object:
    """Infers the type from the text, for a key to which the schema gives none."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False, "null": None, "": None}.get(text.lower(), text)


@cache
def settings(section: type = Config, prefix: str = "") -> dict[str, Any]:
    """Returns the type of every setting, by its dotted key."""
    found: dict[str, Any] = {}
    for name, kind in typing.get_type_hints(section).items():
        sections: list[Any] = [option for option in _union_members(kind) if dataclasses.is_dataclass(option)]
        found |= settings(sections[0], f"{prefix}{name}.") if sections else {prefix + name: kind}
    return found


def kinds_of(key: str) -> tuple[Any, ...]:
    """Returns the types that a setting, or an entry of a dict setting, may have. An unknown key has none."""
    known, key = settings(), current_key(key)
    if key in known:
        return _union_members(known[key])
    for name, kind in known.items():
        for option in _union_members(kind) if key.startswith(f"{name}.") else ():
            if typing.get_origin(option) is dict:
                return (typing.get_args(option)[1],)
    return ()


def _union_members(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else (kind,)


def unknown_setting(key: str) -> LuceError:
    """Makes the error for a key that is not a setting, with the nearest one that is."""
    known, key = settings(), current_key(key)
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return LuceError(f"{key!r} is a section; set one of its keys, such as {inside[0]!r}")
    if same_ending := [name for name in known if name.endswith(f".{key}")]:
        return LuceError(f"unknown setting {key!r}; did you mean {' or '.join(map(repr, same_ending))}?")
    sections = {name.partition(".")[0] for name in known}
    section = key.partition(".")[0]
    if section in sections:
        return unknown("setting", key, [name for name in known if name.partition(".")[0] == section])
    nearest = difflib.get_close_matches(key, [*known, *sections], n=1)
    return unknown("setting", key, nearest or sections)


def _explain(key: str, error: ErrorDetails) -> str:
    if error["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        return str(unknown_setting(key))
    if error["type"] == "missing":
        return f"{key} is missing; set it"
    if error["type"] == "value_error":  # a section's __post_init__, whose message names the keys
        return str(error["ctx"]["error"])
    if error["type"] == "dataclass_type":
        return str(unknown_setting(key))
    return f"{key} cannot be {reprlib.repr(error['input'])}: {error['msg'].replace('Input', 'it', 1)}"


def _merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(lower)
    for key, value in upper.items():
        both = isinstance(value, Mapping) and isinstance(lower.get(key), Mapping)
        result[key] = _merged(lower[key], value) if both else value
    return result


@cache
def _adapter() -> TypeAdapter[Config]:
    return TypeAdapter(Config)
