"""Implements `hardware=auto` and `hardware=cpu`: picks a detected device's config, and applies its properties."""

import re

from luce.conf import detect, files, groups
from luce.conf.detect import pci
from luce.conf.detect.device import GIB, Device, sm_number
from luce.conf.layers import Layer, checked
from luce.conf.schema.hardware import Backend, HardwareConfig
from luce.errors import LuceError
from luce.progress import notice_once


def auto_hardware() -> groups.Choice:
    """Chooses the first NVIDIA GPU, else the first AMD GPU, else the CPU. A build runs on its vendor's first GPU."""
    for backend in (Backend.cuda, Backend.hip):
        for gpu in detect.devices(backend)[:1]:
            if name := config_for(gpu):
                return choice_for_device(gpu, name)
            notice_once(f"Skipping {gpu.name}: there is no hardware config for {gpu.arch}.")
    for backend in (Backend.cuda, Backend.hip):
        if not detect.devices(backend) and (problem := pci.missing_driver(backend)):
            notice_once(f"Using the CPU: {problem}.")
    return named_hardware("cpu")


def named_hardware(name: str) -> groups.Choice:
    choice = groups.choose("hardware", name)
    if choice.packaged == "cpu":
        choice.layers.insert(0, _properties_of(detect.devices(Backend.cpu)[0]))
    return choice


def hardware_of(device: Device, name: str) -> HardwareConfig:
    """Returns the hardware config `name`, with the device's detected properties."""
    return checked(groups.compose(hardware=choice_for_device(device, name))).hardware


def config_for(device: Device) -> str | None:
    """Names the config of the device's card, else of its architecture, else of the nearest older NVIDIA one."""
    if device.backend is Backend.cpu:
        return "cpu"
    names = files.names("hardware")
    for name in sorted(names, key=lambda name: not groups.is_users("hardware", name)):
        try:
            if _matches_card(device, name):
                return name
        except LuceError as error:
            notice_once(f"Skipping {error}")
    if device.arch in names:
        return device.arch
    if device.backend is Backend.cuda:
        older = [name for name in names if re.fullmatch(r"sm_\d+", name) and sm_number(name) < sm_number(device.arch)]
        return max(older, key=sm_number, default=None)
    return None


def _matches_card(device: Device, name: str) -> bool:
    if not any(re.search(rf"\b{re.escape(words)}\b", device.name) for words in groups.declared_device_names(name)):
        return False
    card = checked(groups.compose(hardware=groups.choose("hardware", name))).hardware
    # The SM count tells an RTX 3090 from a 3090 Ti, and a desktop card from the laptop GPU of the same name.
    return (card.arch, card.compute_units) == (device.arch, device.compute_units)


def choice_for_device(device: Device, name: str) -> groups.Choice:
    """Chooses the hardware config `name`, and puts the device's detected properties on top of it."""
    choice = groups.choose("hardware", name)
    choice.layers.append(_properties_of(device))
    return choice


def _properties_of(device: Device) -> Layer:
    return Layer({"hardware": detected_settings(device)})


def detected_settings(device: Device) -> dict[str, object]:
    """Returns the `hardware` settings that the driver reports."""
    properties: dict[str, object] = {
        "arch": device.arch,
        "compute_units": device.compute_units,
        "memory_gib": device.total_bytes / GIB,
        "unified_memory": device.unified_memory,
        "shared_kib": device.shared_kib,
    }
    # An integrated GPU's driver does not report its memory's true clock.
    if device.bandwidth_gbs and not device.unified_memory:
        properties["bandwidth_gbs"] = device.bandwidth_gbs
    return properties
