"""The Megakernel cannot hang a GPU. Its results are checked with the graph's, in tests/codegen/conformance/."""

from dataclasses import replace

import pytest

from luce.build.builder import build
from luce.engine.runtime.runner import Runner, ScheduledSequence
from luce.errors import LuceError
from luce.models.families import network_of
from luce.pipeline import generate
from support.emulator import emulate
from support.targets import MEGAKERNELS
from support.tiny import tiny_model

INTERPRETER = "megakernel/interpreter.h"
EMULATED, _, GPU, _ = MEGAKERNELS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "llama", types="Q8_0", layers=1)


def runner_with(target, model, path, right, wrong):
    timeout = f"megakernel.timeout_ms={0 if target.emulated else 50}"  # the emulator itself gives up sooner than that
    config = target.config("megakernel.max_tokens=1", timeout, "batch.tokens=16", "batch.outputs=16")
    project = generate(network_of(model.header), config)
    assert right in project.files[path]
    project = replace(project, files={**project.files, path: project.files[path].replace(right, wrong)})
    return Runner(emulate(project) if target.emulated else build(project, config), model, pages=2, slots=1)


@pytest.mark.parametrize("target", [EMULATED, GPU])
def test_a_block_that_never_arrives_is_an_error_and_the_graph_still_runs(target, model):
    arrival = "if (threadIdx.x == blockDim.x - 1) add_release"
    with runner_with(target, model, INTERPRETER, arrival, f"if (blockIdx.x != 1) {arrival}") as runner:
        sequence = runner.new_sequence()
        with pytest.raises(LuceError, match="waited too long for each other"):
            runner.forward([ScheduledSequence(sequence, [5])])
        assert len(runner.forward([ScheduledSequence(sequence, [5] * 12)])[0]) == 1


@pytest.mark.parametrize("target", [EMULATED, GPU])
def test_a_block_that_could_not_be_resident_is_refused_at_the_start(target, model):
    asked = "&resident, variant.entry, variant.threads, variant.shared_bytes"
    with pytest.raises(LuceError, match="does not fit this GPU"):
        runner_with(target, model, "megakernel/executor.h", asked, asked + " + (1 << 20)")


@pytest.mark.slow
def test_a_schedule_that_would_deadlock_is_refused_before_its_launch(model):
    """Here each block takes its instructions in reverse."""
    right, wrong = "for (int i = 0; i < end; i++)", "for (int i = end - 1; i >= 0; i--)"
    with (
        runner_with(*EMULATED.values, model, "megakernel/schedule.h", right, wrong) as runner,
        pytest.raises(LuceError, match="would deadlock"),
    ):
        runner.forward([ScheduledSequence(runner.new_sequence(), [5])])
