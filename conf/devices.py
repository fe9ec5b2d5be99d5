"""Resolves the name of a device: `cpu`, `cuda:1`, `hip:0`, or a hardware config's name such as `rtx3060`.

A hardware config describes a card that this machine need not have, so that `luce build` can plan and build for it.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from luce.conf import detect, files, groups
from luce.conf.auto import choice_for_device, config_for, named_hardware
from luce.conf.detect.device import Device
from luce.conf.layers import checked
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.errors import LuceError

_ORDINAL_NAME = re.compile(r"(cpu)|(cuda|hip)(?::([0-9]{1,3}))?")

# A back end, and an index among its devices.
DeviceId = tuple[Backend, int]


@dataclass(frozen=True)
class NamedDevice:
    """What `setting=name` stands for. `found` is None if this machine lacks the device."""

    setting: str
    name: str
    backend: Backend
    # An absent card that is named by its hardware config gets an index beyond those of the present devices.
    index: int
    found: Device | None

    @property
    def id(self) -> DeviceId:
        return self.backend, self.index

    @property
    def label(self) -> str:
        """Its name by back end and index, such as cuda:1, however the setting named it."""
        return device_label(self.backend, self.index)

    @property
    def is_ordinal(self) -> bool:
        return bool(_ORDINAL_NAME.fullmatch(self.name))

    def require_present(self) -> Device:
        if self.found is None:
            raise _not_a_device(self.setting, self.name)
        return self.found

    @property
    def hardware_name(self) -> str:
        """Names the device's hardware config. For a name such as `cuda:1`, the device must be present."""
        if not self.is_ordinal:
            return self.name
        found = self.require_present()
        if (name := config_for(found)) is None:
            raise LuceError(f"there is no hardware config for {found.name} ({found.arch}); set {self.setting}=cpu")
        return name

    def hardware_choice(self) -> groups.Choice:
        if self.is_ordinal:
            return choice_for_device(self.require_present(), self.hardware_name)
        return named_hardware(self.name)

    def own_config(self) -> Config:
        """Returns a config with nothing set but this device's hardware, and the kernel settings that come with it."""
        return checked(groups.compose(hardware=self.hardware_choice()))


def find_device(name: str, setting: str, *, taken: Collection[DeviceId] = ()) -> NamedDevice:
    """A hardware config's name stands for the first such card that is not `taken`. Errors name the key `setting`."""
    if ordinal := _ORDINAL_NAME.fullmatch(name):
        backend, index = Backend(ordinal[1] or ordinal[2]), int(ordinal[3] or 0)
        present = detect.devices(backend)
        return NamedDevice(setting, name, backend, index, present[index] if index < len(present) else None)
    if name not in files.names("hardware"):
        raise _not_a_device(setting, name)
    hardware = checked(groups.compose(hardware=named_hardware(name))).hardware
    backend, present = hardware.backend, detect.devices(hardware.backend)
    if backend is Backend.cpu:
        return NamedDevice(setting, name, backend, 0, present[0])
    free = [index for index, gpu in enumerate(present) if gpu.arch == hardware.arch and (backend, index) not in taken]
    if free:
        index = min(free, key=lambda index: config_for(present[index]) != name)
        return NamedDevice(setting, name, backend, index, present[index])
    beyond = max([len(present), *(index + 1 for kind, index in taken if kind is backend)])
    return NamedDevice(setting, name, backend, beyond, None)


def find_devices(names: Sequence[str], setting: str) -> list[NamedDevice]:
    """Resolves a list in which a hardware config's name stands for a further card each time that it occurs."""
    by_ordinal = [find_device(name, setting).id for name in names if _ORDINAL_NAME.fullmatch(name)]
    devices: list[NamedDevice] = []
    for name in names:
        devices.append(find_device(name, setting, taken=[*by_ordinal, *(device.id for device in devices)]))
    return devices


def main_position(devices: Sequence[NamedDevice]) -> int:
    """Returns the position of the device that `hardware` describes: the first GPU, or else the first device."""
    return next((position for position, device in enumerate(devices) if device.backend is not Backend.cpu), 0)


def device_label(backend: Backend, index: int) -> str:
    return "cpu" if backend is Backend.cpu else f"{backend}:{index}"


def _not_a_device(setting: str, name: str) -> LuceError:
    gpus = (device_label(kind, i) for kind in (Backend.cuda, Backend.hip) for i in range(len(detect.devices(kind))))
    return LuceError(f"{setting}={name} is not a device of this machine; choose from {', '.join(['cpu', *gpus])}")
