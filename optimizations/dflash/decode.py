"""Speculative decoding with a DFlash drafter, on the target's device or on another."""

from luce.build.builder import build
from luce.build.checks import require_working
from luce.conf.devices import NamedDevice
from luce.conf.other_device import other_device, with_hardware_of
from luce.conf.schema import Config
from luce.conf.schema.draft import DraftKind
from luce.engine.runtime.executor import Executor
from luce.engine.runtime.runner import Runner, Weights
from luce.engine.speculation.blocks import BlockSpeculator
from luce.engine.speculation.speculator import Speculator
from luce.engine.startup.loading import open_auxiliary_executor
from luce.models.families import network_of
from luce.models.network import Network
from luce.optimizations.dflash.generate import drafter_project
from luce.optimizations.dflash.sources import drafter_for, fetch_drafter, require_room_beside_model


def check(config: Config, target: Network) -> None:
    """Raises if the drafter is another model's or the disk lacks room, or if `draft.device` does not work."""
    if config.draft.kind is DraftKind.dflash:
        require_room_beside_model(config)
        drafter_for(config, target)
    if device := _remote_device(config):
        device.require_present()
        require_working(with_hardware_of(config, device), device.index)


def fetch(config: Config, target: Network) -> None:
    if config.draft.kind is DraftKind.dflash:
        fetch_drafter(config, target)


def open_draft_executor(config: Config, weights: Weights, pages: int, slots: int) -> Executor | None:
    """Builds the drafter for `draft.device`, and loads the target's embedding and head there."""
    if not (device := _remote_device(config)):
        return None
    remote = with_hardware_of(config, device)
    drafter_build = build(drafter_project(network_of(weights.header), remote), remote)
    return open_auxiliary_executor(drafter_build, remote, weights, device.label, pages, slots)


def open_decoder(runner: Runner, config: Config) -> Speculator | None:
    if config.draft.kind is not DraftKind.dflash:
        return None
    assert runner.header, "a drafter is checked against the model's weights"
    weights = fetch_drafter(config, network_of(runner.header))
    drafter = weights.drafter
    return BlockSpeculator(runner, config, weights, drafter.depth, [drafter.mask_token] * (drafter.block - 1))


def _remote_device(config: Config) -> NamedDevice | None:
    """Returns None if the drafter shares the target's device."""
    name = config.draft.device if config.draft.kind is DraftKind.dflash else None
    return other_device(config, name, "draft.device") if name else None
