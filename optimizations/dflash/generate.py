"""Adds a drafter to a build. A remote drafter has a build of its own, and the target only exports features."""

from pathlib import Path

from luce.codegen.generate import generate_program
from luce.codegen.program import BODY, Program
from luce.codegen.project import Project, verbatim
from luce.conf.schema import Config
from luce.conf.schema.draft import DraftKind
from luce.engine.runtime.remote_drafter import FEATURES
from luce.models.graph import Input, Value
from luce.models.network import Network
from luce.models.ops.columns import concat
from luce.optimizations.ddtree import generate as ddtree
from luce.optimizations.dflash.drafter import Drafter
from luce.optimizations.dflash.graph import DrafterGraph
from luce.optimizations.dflash.sources import drafter_for

TEMPLATES = Path(__file__).parent / "templates"


def extend_program(program: Program, config: Config) -> None:
    if config.draft.kind is not DraftKind.dflash:
        return
    drafter = drafter_for(config, program.network)
    features = concat(
        [program.network.hidden_state_of(program.layer_outputs[layer]) for layer in drafter.feature_layers]
    )
    program.stage(BODY).exports[FEATURES] = features
    if not config.draft.device:
        _add_drafter(program, drafter, features, config)


def drafter_project(target: Network, config: Config) -> Project:
    """The host writes the features before each pass. Of the target, the build holds only the embedding and LM head."""
    drafter = drafter_for(config, target)
    features = Input(len(drafter.feature_layers) * target.hidden_size)
    program = Program(target, inputs={FEATURES: features})
    _add_drafter(program, drafter, features, config)
    ddtree.extend_program(program, config)
    return generate_program(program, config)


def _add_drafter(program: Program, drafter: Drafter, features: Value, config: Config) -> None:
    graph = DrafterGraph(drafter, program.network, config)
    program.stage(BODY).effects += graph.context(features)
    program.draft_block = drafter.block
    ddtree.add_draft_stage(program, *graph.draft(), config)
    program.files |= verbatim("portable/*.h", folder=TEMPLATES)
