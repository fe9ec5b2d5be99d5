"""Puts a placer in charge of a runner's tiers."""

from luce.conf.schema import Config
from luce.engine.runner import Runner, Weights
from luce.optimizations.experts.placer import Placer
from luce.optimizations.experts.usage import UsageFile


def attach(runner: Runner, config: Config, weights: Weights) -> None:
    if tiers := runner.experts:
        file = UsageFile(config, weights.header)
        placer = Placer(tiers, config.experts, file.read(len(tiers.tier)), file.write)
        tiers.watch = placer.before_pass
        runner.companions.callback(placer.save)
