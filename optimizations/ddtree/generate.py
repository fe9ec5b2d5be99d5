"""Adds the stages of speculative decoding to a build."""

from collections.abc import Sequence
from pathlib import Path

from luce.codegen.program import ACCEPT, BUILD_TREE, DRAFT, DRAFTED, DRAFTER, LOGITS, Program, Stage
from luce.codegen.project import verbatim
from luce.conf.schema import Config
from luce.conf.schema.draft import DraftKind
from luce.models.graph import Value
from luce.optimizations.ddtree.ops import DraftLogits, accept_path, build_tree

TEMPLATES = Path(__file__).parent / "templates"


def extend_program(program: Program, config: Config) -> None:
    if config.draft.kind is not DraftKind.none:
        program.stage(ACCEPT).effects.append(accept_path())
        program.files |= verbatim("portable/*.h", folder=TEMPLATES)


def add_draft_stage(program: Program, effects: Sequence[Value], draft: DraftLogits, config: Config) -> None:
    """Adds a drafter's forward pass, whose effects fill the candidates, and the stage that builds trees from them."""
    program.stages[DRAFT] = Stage(list(effects), {DRAFTED: draft.logits}, all_outputs=True)
    # Nothing needs the drafter's logits and the target's together, and each takes tens of megabytes.
    program.export_aliases[DRAFTED] = LOGITS
    tree = build_tree(config, shifted=draft.shifted, chained=draft.chained, conditioned=draft.conditioned)
    program.stage(BUILD_TREE).effects.append(tree)
    program.add_weight_group(DRAFTER, (root for stage in program.stages.values() for root in stage.roots))
