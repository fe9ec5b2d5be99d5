"""Decoding with the model's own MTP block."""

from luce.conf.draft_schema import DraftKind
from luce.conf.schema import Config
from luce.engine.runner import Runner
from luce.models.ops import Network
from luce.optimizations.ddtree.blocks import BlockSpeculator
from luce.optimizations.ddtree.speculator import Speculator
from luce.optimizations.mtp.steps import block_of, depth_of


def check(config: Config, network: Network) -> None:
    if config.draft.kind is DraftKind.mtp:
        block_of(network)


def open_decoder(runner: Runner, config: Config) -> Speculator | None:
    if config.draft.kind is not DraftKind.mtp:
        return None
    assert runner.weights, "the block is among the model's weights"
    depth = depth_of(config)
    return BlockSpeculator(runner, config, runner.weights, depth, [0] * (depth - 1))
