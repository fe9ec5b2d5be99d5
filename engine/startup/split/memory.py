"""The memory plan of a split model. Each part is planned for its own device, and all get the same context and slots."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from luce.codegen.manifest import Manifest
from luce.conf.detect.device import GIB
from luce.conf.devices import NamedDevice
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend, HardwareConfig
from luce.conf.split import Part, parts_of
from luce.engine.startup.memory import MemoryPlan, PartPlan

# Plans one part for so many free bytes, or with None for its `hardware.memory_gib`. The flag marks the main part.
PlanPart = Callable[[Manifest, Config, int | None, bool], MemoryPlan]


def plan_split_memory(manifest: Manifest, config: Config, free_bytes: int | None, plan_part: PlanPart) -> MemoryPlan:
    """Returns the main part's plan, with every part's in `split`.

    `free_bytes` is the main device's, and the other devices are measured now. With None, all have their rated memory.
    """
    parts = parts_of(config, manifest.split_layers)
    rooms = _rooms(parts, manifest.parts, free_bytes)

    def plan_all(change: Callable[[Config], Config]) -> list[MemoryPlan]:
        return [
            plan_part(own, change(_within(part.config, room)), room if free_bytes is not None else None, part.is_main)
            for part, own, room in zip(parts, manifest.parts, rooms, strict=True)
        ]

    slots = min(plan.slots for plan in plan_all(lambda own: own))
    plans = plan_all(lambda own: _sized(own, slots, config.kv.context))
    if not any(plan.problem for plan in plans):
        context = min(plan.context for plan in plans)
        plans = plan_all(lambda own: _sized(own, slots, context))
    largest = [plan.largest_context for plan in plans if plan.largest_context is not None]
    split = tuple(
        PartPlan(part.device.label, part.config.hardware.name, part.layers.start, part.layers.stop, plan)
        for part, plan in zip(parts, plans, strict=True)
    )
    return replace(
        plans[-1],
        context=min(plan.context for plan in plans),
        largest_context=min(largest, default=None),
        cold=sum(plan.cold for plan in plans),
        split=split,
    )


def capacity_of(device: NamedDevice, hardware: HardwareConfig, main: NamedDevice, free_bytes: int | None) -> int | None:
    """Returns a device's bytes, or None if they set no limit. `free_bytes` is as for `plan_split_memory`."""
    if free_bytes is not None:
        return free_bytes if device.id == main.id else device.require_present().free_bytes
    # A plan for a named card may be made on any machine, so this host's memory says nothing about it.
    if device.backend is Backend.cpu and main.backend is not Backend.cpu:
        return None
    return int(hardware.memory_gib * GIB) or None


def _rooms(parts: Sequence[Part], manifests: Sequence[Manifest], free_bytes: int | None) -> list[int | None]:
    """Parts on one device share its memory, in proportion to what each needs before any cache."""
    needs = [manifest.sizes.total(pages=1, slots=1) for manifest in manifests]
    rooms = []
    for part, need in zip(parts, needs, strict=True):
        capacity = capacity_of(part.device, part.config.hardware, parts[-1].device, free_bytes)
        total = sum(each for other, each in zip(parts, needs, strict=True) if other.device.id == part.device.id)
        rooms.append(capacity and capacity * need // total)
    return rooms


def _within(config: Config, room: int | None) -> Config:
    return replace(config, hardware=replace(config.hardware, memory_gib=(room or 0) / GIB))


def _sized(config: Config, slots: int, context: int | None) -> Config:
    return replace(config, kv=replace(config.kv, context=context), serve=replace(config.serve, max_running=slots))
