"""How an optimization joins a GPU build, without codegen knowing it by name.

A folder of `luce.optimizations` may have a module `generate` with `extend_gpu(plan, config) -> Extension | None`.
It reads its own settings, and gives None when they turn it off.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from luce.codegen.gpu.functions import Function
from luce.codegen.plan import Plan
from luce.conf.schema import Config

PACKAGE = "luce.optimizations"


@dataclass(frozen=True)
class Extension:
    files: Mapping[str, str]
    functions: Sequence[Function]
    # A C++ function in `files` that takes the Device and gives an Executor (gpu/runtime/executor.h).
    open_executor: str


def gpu_extensions(plan: Plan, config: Config) -> list[Extension]:
    names = [f"{PACKAGE}.{folder.name}.generate" for folder in pkgutil.iter_modules(import_module(PACKAGE).__path__)]
    extensions = [import_module(name).extend_gpu(plan, config) for name in sorted(names) if find_spec(name)]
    return [extension for extension in extensions if extension]
