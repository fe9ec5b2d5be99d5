"""Decoding with the model's own MTP block."""

from luce.conf.draft_schema import DraftKind
from luce.conf.schema import Config
from luce.engine.runner import Runner
from luce.optimizations.ddtree.blocks import BlockSpeculator
from luce.optimizations.ddtree.speculator import Speculator
from luce.optimizations.mtp.steps import depth_of


def open_decoder(runner: Runner, config: Config) -> Speculator | None:
    if config.draft.kind is not DraftKind.mtp:
        return None
    assert runner.weights, "the block is among the model's weights"
    depth = depth_of(config)
    return BlockSpeculator(runner, config, runner.weights, depth, [0] * (depth - 1))
