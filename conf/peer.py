"""Resolves `experts.device` into the peer: the device that computes the experts which the main device lacks."""

from dataclasses import dataclass, replace

from luce.conf.devices import NamedDevice
from luce.conf.other_device import other_device, with_hardware_of
from luce.conf.schema import Config, MegakernelConfig
from luce.conf.schema.hardware import Backend


@dataclass(frozen=True)
class Peer:
    """`config` is that of the peer's own build."""

    device: NamedDevice
    config: Config


def peer_of(config: Config) -> Peer | None:
    if not config.experts.device:
        return None
    device, hardware = other_device(config, config.experts.device, "experts.device"), config.hardware
    if device.id != (hardware.backend, 0):
        return Peer(device, with_hardware_of(config, device))
    # A device may be its own peer, which gains nothing, but tries the link on a machine that has only one.
    if device.backend is Backend.cpu and config.split.threads:
        hardware = replace(hardware, compute_units=config.split.threads)
    return Peer(device, replace(config, hardware=hardware, megakernel=MegakernelConfig()))
