"""The search space: the settings that a study may change, each with its choices."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from luce import conf, optimizations
from luce.conf.groups import literal_path
from luce.conf.hardware_schema import Backend
from luce.conf.schema import Config
from luce.tune.documents import Document
from luce.tune.values import Value, Values, require_tunable, value_of, with_values

SPACES = Path(conf.__file__).parent / "tune" / "space"
OPTIMIZATIONS = Path(optimizations.__file__).parent
_CHOICES = TypeAdapter(dict[str, Annotated[list[Value], Field(min_length=1)]])


@dataclass(frozen=True)
class Space:
    """The choices for each dotted key. The first is the value that the search starts from."""

    choices: Mapping[str, list[Value]]

    @property
    def defaults(self) -> Values:
        return {key: choices[0] for key, choices in self.choices.items()}

    def changes(self, values: Values) -> Values:
        return {key: values[key] for key, default in self.defaults.items() if values[key] != default}

    def around(self, centre: Values) -> Iterator[Values]:
        """Every other point of the space: those that differ in one key, then in two, and so on, shuffled."""
        others = {key: [choice for choice in choices if choice != centre[key]] for key, choices in self.choices.items()}
        others = dict(random.sample(list(others.items()), len(others)))
        for choices in others.values():
            random.shuffle(choices)
        for distance in range(1, len(others) + 1):
            for keys in combinations(others, distance):
                for values in product(*(others[key] for key in keys)):
                    yield centre | dict(zip(keys, values, strict=True))


def load_space(config: Config) -> Space:
    """`tune.space`, or else the back end's space and each optimization's, with the config's own values put first."""
    name = "cpu.yaml" if config.hardware.backend is Backend.cpu else "gpu.yaml"
    shipped = [SPACES / name, *sorted(OPTIMIZATIONS.glob(f"*/space/{name}"))]
    choices = {}
    for path in [literal_path(config.tune.space)] if config.tune.space else shipped:
        document = Document(path, "correct the file")
        for key, listed in document.parse(_CHOICES).items():
            with document.blaming(key):
                require_tunable(key)
                typed = [value_of(with_values(config, {key: choice}), key) for choice in listed]
            choices[key] = list(dict.fromkeys([value_of(config, key), *typed]))
    return Space(choices)
