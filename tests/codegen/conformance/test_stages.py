"""A program's own stages and weight groups."""

import numpy as np
import pytest

from luce.codegen.generate import generate_program
from luce.codegen.program import BODY, LOGITS, GatherOutputs, Program
from luce.engine.runtime.runner import Outputs, Runner, ScheduledSequence
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.graph import Input
from luce.models.reference import Reference
from support.targets import EACH_KIND, logits_of, row_errors
from support.tiny import tiny_model

TOKENS = list(range(40, 60))


def open_runner(target, program, weights):
    config = target.config()
    return Runner(target.compile(generate_program(program, config), config), weights, pages=8, slots=2, threads=2)


@pytest.mark.parametrize("target", EACH_KIND)
def test_a_range_of_layers_runs_as_a_stage_with_a_weight_group_of_its_own(target, tmp_path):
    weights = tiny_model(tmp_path, "qwen35")
    network = network_of(weights.header)
    first, second = network.layers
    program = Program(network, inputs={"received": Input(network.hidden_size)})
    program.stage("first layer").exports["sent"] = first(network.embedding())
    program.weight_groups = {tensor: "first" for sublayer in first.sublayers for tensor in sublayer.weights}
    hidden = GatherOutputs(second(program.inputs["received"]))
    program.stage(BODY).exports[LOGITS] = network.lm_head(network.final_norm(hidden))

    with open_runner(target, program, weights) as runner:
        sequence, found = runner.new_sequence(), []
        for chunk in (TOKENS[:13], TOKENS[13:]):
            runner.reserve(sequence, sequence.cached + len(chunk))
            runner.executor.run_stage("first layer", [ScheduledSequence(sequence, chunk, outputs=Outputs.NONE)])
            runner.write("received", runner.read("sent", len(chunk)))
            found.append(logits_of(runner, sequence, chunk, [len(chunk)]))
        assert row_errors(np.vstack(found), Reference(network, weights).logits(TOKENS)).max() < 5e-3

        runner.executor.set_resident("first", False)
        runner.forward([ScheduledSequence(sequence, [1])])
        with pytest.raises(LuceError, match="weights of this pass are not loaded"):
            runner.executor.run_stage("first layer", [ScheduledSequence(sequence, [1])])
