"""The search space: the settings that a study may change, each with its choices."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations, product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, TypeAdapter

from luce import conf, optimizations
from luce.compat.settings import with_current_keys
from luce.conf.documents import Document
from luce.conf.files import literal_path
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.conf.split import cpu_assists
from luce.errors import LuceError
from luce.tune.profiles.offload_sizes import SIZES
from luce.tune.profiles.values import (
    KERNELS,
    THREADS,
    Value,
    Values,
    require_known,
    require_tunable,
    value_of,
    with_values,
)

SPACES = Path(conf.__file__).parent / "tune" / "space"
OPTIMIZATIONS = Path(optimizations.__file__).parent
Choices = Annotated[list[Value], Field(min_length=1)]
RELATIVE = (*SIZES, THREADS)


class Declared(BaseModel, frozen=True, extra="forbid"):
    """A setting's entry in a space's file, where a plain list stands for `choices`."""

    choices: Choices
    # For a key of RELATIVE: each choice is a share of the largest value that the machine and command line allow.
    relative: bool = False
    # The setting is searched if every key in `when` has one of its listed values, and no key in `unless` has.
    when: dict[str, list[Value]] = {}
    unless: dict[str, list[Value]] = {}
    # What a change gives up for speed. It must win its own A/B test, and a value on the command line fixes it.
    trades: Literal["memory", "quality"] | None = None
    # For `trades: quality`, the lossless values of each key. The reference model runs with the first value of each.
    exact: Annotated[dict[str, Choices], AfterValidator(lambda exact: with_current_keys(exact))] = {}

    def applies_to(self, config: Config) -> bool:
        wanted = all(value_of(config, key) in values for key, values in self.when.items())
        return wanted and not any(value_of(config, key) in values for key, values in self.unless.items())


def _as_mapping(entry: Any) -> Any:
    return entry if isinstance(entry, dict) else {"choices": entry}


_ENTRIES = TypeAdapter(dict[str, Annotated[Declared, BeforeValidator(_as_mapping)]])


@dataclass(frozen=True)
class Space:
    """The choices for each dotted key. The first is the default."""

    choices: Mapping[str, list[Value]]
    # The values from the command line, which the search tries right after the defaults.
    start: Values = field(default_factory=dict)
    # The keys that trade memory or quality for time.
    trading: frozenset[str] = frozenset()

    @property
    def defaults(self) -> Values:
        return {key: choices[0] for key, choices in self.choices.items()}

    def changes(self, values: Values) -> Values:
        return {key: values[key] for key, default in self.defaults.items() if values[key] != default}

    def without_trades(self, values: Values) -> Values:
        return values | {key: default for key, default in self.defaults.items() if key in self.trading}

    def of_stage(self, *, kernels: bool) -> "Space":
        choices = {key: listed for key, listed in self.choices.items() if key.startswith(KERNELS) == kernels}
        return Space(choices, {key: self.start[key] for key in choices if key in self.start}, self.trading)

    def around(self, centre: Values) -> Iterator[Values]:
        """Yields every other point, nearest first: those that differ in one key, then in two. Ties are shuffled."""
        others = {key: [choice for choice in choices if choice != centre[key]] for key, choices in self.choices.items()}
        others = dict(random.sample(list(others.items()), len(others)))
        for choices in others.values():
            random.shuffle(choices)
        for distance in range(1, len(others) + 1):
            for keys in combinations(others, distance):
                for values in product(*(others[key] for key in keys)):
                    yield centre | dict(zip(keys, values, strict=True))


class Declarations:
    """The entries of the packaged space files for a back end. If `tune.space` is set, only its keys are searched."""

    def __init__(self, config: Config) -> None:
        on_cpu = config.hardware.backend is Backend.cpu
        names = ["any.yaml", *["cpu.yaml"] * (on_cpu or cpu_assists(config)), *["gpu.yaml"] * (not on_cpu)]
        folders = [SPACES, *sorted(OPTIMIZATIONS.glob("*/space"))]
        paths = [folder / name for folder in folders for name in names if (folder / name).exists()]
        shipped = {key: found for path in paths for key, found in _read(path).items()}
        own = _read(literal_path(config.tune.space)) if config.tune.space else None
        offered = shipped if own is None else own
        self._searched = {key: found for key, found in offered.items() if found[0].applies_to(config)}
        # A user's file cannot exempt a lossy setting from the quality gate.
        declared = [(key, entry) for entries in (shipped, own or {}) for key, (entry, _) in entries.items()]
        self._trading = frozenset(key for key, entry in declared if entry.trades)
        self.lossy = {key: entry.exact for key, entry in declared if entry.trades == "quality"}
        self.exact = {key: values for exact in self.lossy.values() for key, values in exact.items()}

    def losses(self, config: Config) -> Values:
        """Returns the settings that make this config lossy."""
        keys: list[str] = []
        for key, exact in self.lossy.items():
            if inexact := [other for other, values in exact.items() if value_of(config, other) not in values]:
                keys += [*inexact, key]
        return {key: value for key in keys if (value := value_of(config, key)) is not None}

    def starts(self, given: Mapping[str, object]) -> set[str]:
        """Returns the command line's keys that only set the starting point. All its other keys are fixed."""
        return {key for key in given if key in self._searched and key not in self._trading}

    def space(self, defaults: Config, given: Values, largest: Mapping[str, float]) -> Space:
        """`largest` holds the sizes that relative choices are shares of."""
        start, choices = {key: given[key] for key in self.starts(given)}, {}
        for key, (entry, document) in self._searched.items():
            is_free = key in start or key not in given
            if key in largest if entry.relative else is_free:
                with document.blaming(key):
                    listed = [_share(key, each, largest[key]) if entry.relative else each for each in entry.choices]
                    typed = [value_of(with_values(defaults, {key: choice}), key) for choice in listed]
                default = value_of(defaults, key)
                choices[key] = list(dict.fromkeys([default, *typed, start.get(key, default)]))
        return Space(choices, start, self._trading)


def _share(key: str, choice: Value, whole: float) -> float:
    if not (isinstance(choice, int | float) and 0 <= choice <= 1):
        raise LuceError(f"{choice!r} is not a share; give relative choices from 0 to 1")
    return max(1, round(choice * whole)) if key == THREADS else min(whole, round(choice * whole, 4))


def _read(path: Path) -> dict[str, tuple[Declared, Document]]:
    document = Document(path, "correct the file")
    entries = document.parse(_ENTRIES)
    with document.blaming():
        entries = with_current_keys(entries)
    for key, entry in entries.items():
        with document.blaming(key):
            require_tunable(key)
            if entry.relative and key not in RELATIVE:
                raise LuceError(f"{key} cannot be relative; only {', '.join(RELATIVE)} can")
            for other in (*entry.when, *entry.unless, *entry.exact):
                require_known(other)
    return {key: (entry, document) for key, entry in entries.items()}
