"""Resolves `split.devices` and `split.layers` into the parts of a model that is split by layers.

The main device is the first GPU of the list, which `hardware` describes. Its part runs last.
So the LM head, the sampler and the drafter are on the main device, and the other parts are only layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from luce.conf.devices import NamedDevice, find_devices, main_position
from luce.conf.other_device import with_hardware_of
from luce.conf.peer import peer_of
from luce.conf.schema import Config
from luce.conf.schema.experts import ExpertsConfig
from luce.conf.schema.hardware import Backend
from luce.errors import LuceError

SETTING = "split.devices"


@dataclass(frozen=True)
class Part:
    """A range of layers on one device. `config` is that of the part's own build."""

    device: NamedDevice
    config: Config
    layers: range
    is_main: bool


def split_devices(config: Config) -> list[NamedDevice]:
    """Returns the devices in the order of the setting."""
    devices = find_devices(config.split.devices, SETTING)
    if devices and (main := devices[main_position(devices)]).backend is not config.hardware.backend:
        cause = f"hardware={config.hardware.name} must describe {main.name}, the main device of {SETTING}"
        raise LuceError(f"{cause}; leave out hardware=, or list that device first")
    return devices


def pipeline_order(devices: Sequence[NamedDevice]) -> list[int]:
    """Returns the positions of the devices in the order in which a pass visits them."""
    main = main_position(devices)
    return [*(position for position in range(len(devices)) if position != main), main]


def main_index(config: Config, otherwise: int = 0) -> int:
    """Returns the index of the main device among its back end's, or `otherwise` for a model that is not split."""
    devices = split_devices(config)
    return devices[main_position(devices)].index if devices else otherwise


def cpu_assists(config: Config) -> bool:
    """Says whether the CPU computes layers or experts beside the main device, with `split.threads` threads."""
    if peer := peer_of(config):
        return peer.device.backend is Backend.cpu
    devices = split_devices(config)
    return any(devices[position].backend is Backend.cpu for position in pipeline_order(devices)[:-1])


def parts_of(config: Config, layers: Sequence[int]) -> list[Part]:
    """Returns the parts in pipeline order. `layers` is as `split.layers`, and a device with none has no part."""
    devices, first = split_devices(config), 0
    order = pipeline_order(devices)
    main, parts = devices[order[-1]], []
    if not layers[order[-1]]:
        raise LuceError(f"split.layers gives no layer to {main.name}, which has the LM head; give it at least one")
    for position in filter(layers.__getitem__, order):
        device, is_main, own = devices[position], position == order[-1], range(first, first + layers[position])
        parts.append(Part(device, config if is_main else config_on(config, device, main), own, is_main))
        first = own.stop
    return parts


def config_on(config: Config, device: NamedDevice, main: NamedDevice) -> Config:
    """Returns the config of a part that is not the main one."""
    if device.id == main.id:
        threads = device.backend is Backend.cpu and config.split.threads
        return replace(
            config, hardware=replace(config.hardware, compute_units=threads or config.hardware.compute_units)
        )
    own = with_hardware_of(config, device)
    if own.hardware.name == config.hardware.name:  # the settings of a profile suit a second card of the same kind
        own = replace(own, kernels=config.kernels, megakernel=config.megakernel)
    # Beside a GPU, the CPU has nowhere to offload its experts to.
    return replace(own, experts=ExpertsConfig(offload=False)) if device.backend is Backend.cpu else own
