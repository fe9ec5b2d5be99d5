"""Gives the engine a scorer, for PFlash or for KVFlash's relevance policy."""

from luce.build.builder import Build, build
from luce.build.checks import require_working
from luce.codegen.generate import program_manifest
from luce.codegen.plan import ceil_div
from luce.codegen.project import Project
from luce.conf.other_device import other_device
from luce.conf.schema import Config
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.network import Network
from luce.models.sources.resolve import fetch as fetch_model
from luce.models.sources.resolve import header_for
from luce.optimizations.pflash.program import QUESTION, scorer_config, scorer_program, scorer_project
from luce.optimizations.pflash.scorer import WindowScorer


def check(config: Config, target: Network) -> None:
    """Raises if the scorer cannot be generated for these settings, or if `pflash.device` does not work."""
    if config.needs_scorer:
        scorer = scorer_config(config)
        if config.pflash.device:
            device = other_device(config, config.pflash.device, "pflash.device")
            device.require_present()
            require_working(scorer, device.index)
        _project(scorer)


def fetch(config: Config, target: Network) -> None:
    if config.needs_scorer:
        _build_and_fetch(scorer_config(config))


def open_scorer(config: Config) -> WindowScorer | None:
    if not config.needs_scorer:
        return None
    scorer = scorer_config(config)
    return WindowScorer(*_build_and_fetch(scorer), scorer)


def scorer_bytes(config: Config) -> int:
    """Returns what the scorer takes of the model's device. It needs neither the weights nor a compiler."""
    if not config.needs_scorer or config.pflash.device:
        return 0
    scorer = scorer_config(config)
    manifest = program_manifest(scorer_program(network_of(header_for(scorer.model)), scorer), scorer)
    return manifest.sizes.total(ceil_div(scorer.pflash.window + QUESTION, manifest.limits.page_tokens), slots=1)


def _project(scorer: Config) -> Project:
    return scorer_project(network_of(header_for(scorer.model)), scorer)


def _build_and_fetch(scorer: Config) -> tuple[Build, ModelFile]:
    weights = fetch_model(scorer.model)
    return build(scorer_project(network_of(weights.header), scorer), scorer), weights
