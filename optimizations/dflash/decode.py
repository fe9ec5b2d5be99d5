"""Decoding with a DFlash drafter."""

from luce.conf.draft_schema import DraftKind
from luce.conf.schema import Config
from luce.engine.runner import Runner
from luce.models.families import network_of
from luce.models.ops import Network
from luce.optimizations.ddtree.blocks import BlockSpeculator
from luce.optimizations.ddtree.speculator import Speculator
from luce.optimizations.dflash.sources import fetch_drafter


def fetch(config: Config, target: Network) -> None:
    if config.draft.kind is DraftKind.dflash:
        fetch_drafter(config, target)


def open_decoder(runner: Runner, config: Config) -> Speculator | None:
    if config.draft.kind is not DraftKind.dflash:
        return None
    assert runner.header, "a drafter is checked against the model's weights"
    weights = fetch_drafter(config, network_of(runner.header))
    drafter = weights.drafter
    return BlockSpeculator(runner, config, weights, drafter.depth, [drafter.mask_token] * (drafter.block - 1))
