"""The Megakernel's waits order every two calls that touch the same memory, and no others."""

from itertools import combinations

import pytest

from luce.codegen.generate import plan_of
from luce.codegen.program import BODY, COMMIT, HEAD, Program
from luce.models.families import network_of
from luce.optimizations.megakernel.dependencies import find_dependencies
from support.targets import Target
from support.tiny import tiny_header


def stages_of(family):
    network = network_of(tiny_header(family, types="Q4_K"))
    return plan_of(Program.forward_pass(network), Target("sm_86").config()).stages


def ancestors_of(calls):
    ancestors = []
    for dependencies in find_dependencies(calls):
        ancestors.append({each for waited in dependencies.waits for each in (waited, *ancestors[waited])})
    return ancestors


def share_memory(first, second):
    return any(
        a.region == b.region and max(a.offset, b.offset) < min(a.offset + a.nbytes, b.offset + b.nbytes)
        for a in first
        for b in second
    )


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("family", ["qwen35moe", "gemma4"])
def test_every_hazard_is_ordered_and_no_wait_is_implied_by_another(family, tokens):
    stages = stages_of(family)
    calls = [call for call in (*stages[BODY], *stages[HEAD]) if call.serves(tokens)]
    ancestors = ancestors_of(calls)
    for (i, earlier), (j, later) in combinations(enumerate(calls), 2):
        if share_memory(earlier.writes, later.reads | later.writes) or share_memory(earlier.reads, later.writes):
            assert i in ancestors[j], (earlier.kernel.name, later.kernel.name)
    for dependencies in find_dependencies(calls):
        assert not any(a in ancestors[b] for a in dependencies.waits for b in dependencies.waits)


def test_the_layers_commit_their_caches_without_waiting_for_each_other():
    assert ancestors_of(stages_of("qwen35")[COMMIT]) == [set(), set()]
