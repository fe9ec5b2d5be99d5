"""Decoding with a DFlash drafter."""

from luce.conf.draft_schema import DraftKind, Residency
from luce.conf.schema import Config
from luce.engine.decoding import Stream
from luce.engine.runner import Runner
from luce.models.families import network_of
from luce.models.ops import Network
from luce.optimizations.ddtree.budget import Forecast
from luce.optimizations.ddtree.speculator import Offer, Speculator
from luce.optimizations.dflash.sources import fetch_drafter


class DflashSpeculator(Speculator):
    def __init__(self, runner: Runner, config: Config) -> None:
        assert runner.header, "a drafter is checked against the model's weights"
        self._weights = fetch_drafter(config, network_of(runner.header))
        drafter = self._weights.drafter
        super().__init__(runner, config, drafter.depth)
        self._masks = [drafter.mask_token] * (drafter.block - 1)
        self._stays = config.draft.residency is Residency.persistent
        if self._stays:
            runner.load_drafter(self._weights)
        self.rest()

    def offer(self, stream: Stream, depth: int, forecast: Forecast) -> Offer:
        nodes = self.nodes if self.width > 1 else min(self.nodes, depth)
        return Offer(forecast.chances[:nodes], block=[stream.tokens[-1], *self._masks])

    def wake(self) -> None:
        if not self._stays:
            self.runner.load_drafter(self._weights)

    def rest(self) -> None:
        if not self._stays:
            self.runner.unload_drafter()


def fetch(config: Config, target: Network) -> None:
    if config.draft.kind is DraftKind.dflash:
        fetch_drafter(config, target)


def open_decoder(runner: Runner, config: Config) -> Speculator | None:
    return DflashSpeculator(runner, config) if config.draft.kind is DraftKind.dflash else None
