"""Derives the config of what runs beside the model on a device of its own: a drafter, a scorer or a further model."""

from dataclasses import replace

from luce.conf.auto import detected_settings
from luce.conf.devices import NamedDevice, find_device, find_devices
from luce.conf.schema import Config, MegakernelConfig
from luce.conf.schema.hardware import Backend


def index_of(device: str | None) -> int:
    """Returns the ordinal in a device name, such as 1 for cuda:1. The CPU and None give 0."""
    return int((device or "").partition(":")[2] or 0)


def other_device(config: Config, name: str, setting: str) -> NamedDevice:
    """Resolves `setting=name`. A hardware config's name stands for a card that the model itself does not use."""
    taken = [device.id for device in find_devices(config.split.devices, "split.devices")]
    return find_device(name, setting, taken=taken or [(config.hardware.backend, 0)])


def on_device(config: Config, device: str, setting: str) -> Config:
    """Returns a copy of the config with that device's hardware and kernel settings. Errors name the key `setting`."""
    return with_hardware_of(config, other_device(config, device, setting))


def with_hardware_of(config: Config, device: NamedDevice) -> Config:
    """The result describes a build for that device alone, so it is not split. `kernels.cpu` carries over."""
    own = device.own_config()
    if device.backend is Backend.cpu and config.split.threads:
        own.hardware.compute_units = config.split.threads
    return replace(
        config,
        hardware=own.hardware,
        kernels=replace(own.kernels, cpu=config.kernels.cpu),
        megakernel=MegakernelConfig(),
        split=replace(config.split, devices=[], layers=[]),
        choices={},
    )


def hardware_overrides(device: str, setting: str) -> dict[str, str]:
    """Returns the overrides that do for this device what `hardware=auto` does for the first."""
    named = find_device(device, setting)
    detected = detected_settings(named.require_present())
    return {"hardware": named.hardware_name} | {f"hardware.{key}": str(value) for key, value in detected.items()}
