"""How an optimization joins a build, without codegen knowing it by name.

A folder of `luce.optimizations` may have a module `generate` with either of these functions. Each reads its own
settings, and does nothing when they turn it off.

    extend_program(program, config) -> None             adds steps, for every back end
    extend_gpu(plan, config) -> Extension | None        adds a way to run the lowered calls on a GPU
"""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from luce.codegen.gpu.functions import Function

PACKAGE = "luce.optimizations"


@dataclass(frozen=True)
class Extension:
    files: Mapping[str, str]
    functions: Sequence[Function]
    # A C++ function in `files` that takes the Device and gives an Executor (gpu/runtime/executor.h).
    open_executor: str


def hooks(module: str, function: str) -> list[Callable[..., Any]]:
    """The function of this name in each optimization whose module of this name has one."""
    names = [f"{PACKAGE}.{folder.name}.{module}" for folder in pkgutil.iter_modules(import_module(PACKAGE).__path__)]
    modules = [import_module(name) for name in sorted(names) if find_spec(name)]
    return [getattr(each, function) for each in modules if hasattr(each, function)]
