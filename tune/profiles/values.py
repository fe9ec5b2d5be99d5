"""The settings that a study may search and a profile may hold, by dotted key."""

from collections.abc import Mapping
from dataclasses import asdict
from enum import Enum
from operator import attrgetter
from typing import Annotated

from pydantic import AfterValidator

from luce.compat.settings import current_key, with_current_keys
from luce.conf.layers import Layer, checked, parse_value, settings, takes_list
from luce.conf.schema import Config
from luce.conf.schema.draft import DraftKind
from luce.errors import LuceError

Value = bool | int | float | str | None
Values = dict[str, Value]
# Values in a stored record. An earlier release may have written them, so their keys are updated on reading.
StoredValues = Annotated[Values, AfterValidator(lambda values: with_current_keys(values))]

# These settings affect only the generated source, so candidates whose source is identical are duplicates.
COMPILED = ("kernels.", "megakernel.", "batch.")
THREADS = "split.threads"
# The kernel stage searches these, and the serving stage searches all others.
KERNELS = ("kernels.", "megakernel.", "hardware.compute_units", THREADS)
# These suit only the drafter that they were tuned with.
DRAFTING = ("ddtree.", "draft.block", "draft.vocab", "draft.residency", *(f"draft.{kind}." for kind in DraftKind))
# Profiles get passed around, so they cannot name a compiler to run or an address to listen on.
TUNABLE = (*KERNELS, *DRAFTING, "batch.", "kv.", "experts.", "split.", "pflash.", "prefix_cache.")


def require_known(key: str) -> None:
    parse_value(key, "")  # raises the command line's error for an unknown key


def require_tunable(key: str) -> None:
    require_known(key)
    if not current_key(key).startswith(TUNABLE):
        raise LuceError(f"{key} cannot be tuned or kept in a profile; give it on the command line")


def value_of(config: Config, key: str) -> Value:
    if current_key(key) not in settings():
        mapping, _, entry = key.rpartition(".")
        return next((value for name, value in attrgetter(mapping)(config).items() if str(name) == entry), None)
    value: Value | list[object] = attrgetter(key)(config)
    if isinstance(value, list):
        return ",".join(map(str, value))
    return value.value if isinstance(value, Enum) else value


def as_layer(values: Mapping[str, Value]) -> dict[str, object]:
    """A list is kept as the command line spells it, such as "cuda:0,cpu". This parses it."""
    lists = {key: str(value) for key, value in values.items() if takes_list(key) and value is not None}
    return {**values, **{key: parse_value(key, text) for key, text in lists.items()}}


def with_values(config: Config, values: Mapping[str, Value]) -> Config:
    """Returns a validated copy of the config with these values."""
    return checked([Layer(asdict(config)), Layer(as_layer(values))])


def describe(values: Mapping[str, Value]) -> str:
    """Returns the values as they would be typed on the command line."""
    return " ".join(f"{key}={'null' if value is None else value}" for key, value in values.items())
