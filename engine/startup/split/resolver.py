"""Decides a split before the other settings that depend on memory: its layers, and with `hardware=auto` its devices."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from luce.build.toolchain import find_toolchain
from luce.codegen.program import Program
from luce.codegen.split import LayerGraph
from luce.conf import detect
from luce.conf.auto import config_for, hardware_of
from luce.conf.detect.device import Device
from luce.conf.devices import device_label
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.engine.startup.memory import MIN_AUTO_CONTEXT, MemoryPlan
from luce.engine.startup.memory_resolver import MemoryResolver
from luce.engine.startup.split.planner import plan_layers, shifted_layers
from luce.errors import LuceError
from luce.progress import notice_once

# The best that `_rank` can say of a config.
_COMFORTABLE = (True, True, True)


@dataclass(frozen=True)
class SplitResolver:
    """`memory` plans for the same `free_bytes`, and is quiet. With `quiet`, this gives no notice either."""

    memory: MemoryResolver
    program_of: Callable[[Config], Program]
    free_bytes: int | None
    quiet: bool = False

    def resolve(self, config: Config) -> Config:
        """Returns a copy with `split.layers` set, or else the config itself if one device runs the model."""
        if config.split.devices:
            return self._announced(self.with_layers(config))
        if not (gpus := usable_gpus(config)) or (alone := self._rank(config)) == _COMFORTABLE:
            return config
        spread = self.with_layers(replace(config, split=replace(config.split, devices=gpus)))
        if self._rank(spread) <= alone or sum(map(bool, spread.split.layers)) < 2:
            return config
        if not self.quiet:
            notice_once(f"Using split.devices={','.join(gpus)}, because {gpus[0]} is too small for the model.")
        return self._announced(spread)

    def with_layers(self, config: Config) -> Config:
        """Plans `split.layers` if they are unset, and applies `split.shift` to them."""
        if not config.split.devices or (config.split.layers and not config.split.shift):
            return config
        graph = LayerGraph(self.program_of(config))
        if not config.split.layers:
            config = self.memory.with_savings(config)  # every byte of a full GPU counts
            layers = plan_layers(graph, config, self.free_bytes, self._plan)
            config = replace(config, split=replace(config.split, layers=layers))
        return replace(config, split=replace(config.split, layers=shifted_layers(graph, config), shift=0))

    def _announced(self, config: Config) -> Config:
        if not self.quiet:
            shares = zip(config.split.layers, config.split.devices, strict=True)
            notice_once(f"The model's layers: {', '.join(f'{layers} on {device}' for layers, device in shares)}.")
        return config

    def _plan(self, config: Config) -> MemoryPlan:
        return self.memory.plan_memory(self.memory.plan_manifest(config), config)

    def _rank(self, config: Config) -> tuple[bool, bool, bool]:
        """Says whether the model fits, whether it does with no unasked offload, and whether its context is useful."""
        resolved = self.memory.resolve(config)
        plan, trained = self._plan(resolved), self.memory.network.trained_context
        fits, offloads = not plan.problem, resolved.experts.offload and config.experts.offload is None
        wanted = config.kv.context or min(config.kv.auto_context, trained, MIN_AUTO_CONTEXT)
        return fits, fits and not offloads, fits and plan.context >= wanted


def usable_gpus(config: Config) -> list[str]:
    """Names the GPUs over which `hardware=auto` may split the model, its own first. There are none or several.

    A config that gives another device any work has chosen how to use the machine already.
    """
    has_chosen = config.split.devices or config.draft.device or config.pflash.device or config.memory.pool_slots
    has_chosen = has_chosen or config.experts.device
    if has_chosen or config.choices.get("hardware") != "auto" or config.hardware.backend is Backend.cpu:
        return []
    if len(detect.gpus()) < 2:
        return []
    backends = sorted((Backend.cuda, Backend.hip), key=lambda backend: backend is not config.hardware.backend)
    gpus = [
        device_label(backend, index)
        for backend in backends
        for index, gpu in enumerate(detect.devices(backend))
        if (name := config_for(gpu)) and _has_compiler(gpu, name, config)
    ]
    return gpus if len(gpus) > 1 and gpus[0] == device_label(config.hardware.backend, 0) else []


def _has_compiler(gpu: Device, name: str, config: Config) -> bool:
    """A processor's integrated GPU is often present without its vendor's toolkit."""
    try:
        find_toolchain(hardware_of(gpu, name), config.toolchain)
    except LuceError:
        return False
    return True
