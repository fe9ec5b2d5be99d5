"""Derives the config of a drafter, a scorer or a further model that runs on a device of its own."""

import re
from dataclasses import replace

from luce.conf import detect, groups
from luce.conf.auto import choice_for_device, config_for, detected_settings
from luce.conf.detect.device import Device
from luce.conf.layers import checked
from luce.conf.schema import Config, MegakernelConfig
from luce.conf.schema.hardware import Backend
from luce.errors import LuceError


def index_of(device: str | None) -> int:
    """Returns the ordinal in a device name, such as 1 for cuda:1. The CPU and None give 0."""
    return int((device or "").partition(":")[2] or 0)


def on_device(config: Config, device: str, setting: str) -> Config:
    """Returns a copy of the config with that device's hardware and kernel settings. Errors name the key `setting`."""
    own = checked(groups.compose(hardware=choice_for_device(*_find(device, setting))))
    return replace(config, hardware=own.hardware, kernels=own.kernels, megakernel=MegakernelConfig(), choices={})


def hardware_overrides(device: str, setting: str) -> dict[str, str]:
    """Returns the overrides that do for this device what `hardware=auto` does for the first."""
    found, name = _find(device, setting)
    return {"hardware": name} | {f"hardware.{key}": str(value) for key, value in detected_settings(found).items()}


def _find(device: str, setting: str) -> tuple[Device, str]:
    """Returns the device, and the name of its hardware config."""
    is_well_formed = re.fullmatch(r"cpu|(cuda|hip)(:[0-9]{1,3})?", device)
    present = detect.devices(Backend(device.partition(":")[0])) if is_well_formed else []
    if not present or index_of(device) >= len(present):
        names = ["cpu", *(f"{kind}:{i}" for kind in ("cuda", "hip") for i in range(len(detect.devices(Backend(kind)))))]
        raise LuceError(f"{setting}={device} is not a device of this machine; choose from {', '.join(names)}")
    found = present[index_of(device)]
    if (name := config_for(found)) is None:
        raise LuceError(f"there is no hardware config for {found.name} ({found.arch}); set {setting}=cpu")
    return found, name
