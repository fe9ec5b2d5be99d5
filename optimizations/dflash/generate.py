"""Adds a drafter to a build."""

from pathlib import Path

from luce.codegen.program import Program, Round
from luce.codegen.project import verbatim
from luce.conf.draft_schema import DraftKind
from luce.conf.schema import Config
from luce.optimizations.ddtree.steps import grow
from luce.optimizations.dflash.sources import drafter_for
from luce.optimizations.dflash.steps import DrafterSteps

TEMPLATES = Path(__file__).parent / "templates"


def extend_program(program: Program, config: Config) -> None:
    if config.draft.kind is not DraftKind.dflash:
        return
    drafter = drafter_for(config, program.network)
    steps = DrafterSteps(drafter, program.network, config)
    program.body = [*steps.tapped(program.body), *steps.context()]
    program.draft.append(Round(steps.body(), steps.head()))
    program.grow.append(grow(config, shifted=drafter.shifted))
    program.exports |= {"features": steps.features, "drafted": steps.logits.out}
    program.files |= verbatim("portable/*.h", folder=TEMPLATES)
