"""The fusions for passes of few tokens, and the Megakernel, give the unfused kernels' logits to the bit."""

import numpy as np
import pytest

from luce.engine.runtime.runner import Outputs, ScheduledSequence
from luce.models.families import network_of
from support.targets import EMULATED_SM_86, GPUS, MEGAKERNELS, Target, case, logits_of
from support.tiny import tiny_model

SMALL = ("batch.tokens=24", "batch.outputs=24", "batch.tree_tokens=24")
EVERY_FUSION = [
    f"kernels.gpu.fusion.{each}" for each in ("gate_epilogue=true", "swiglu_epilogue=true", "prologue_kib=128")
]
TYPES = ("Q4_K", "Q6_K", "F16", "Q8_0", "Q4_K")
PARENTS = [-1, 0, 1, 0, 2, 3, 1, 4, 5]
FAMILIES = (
    "qwen35",
    "qwen35moe",
    "gemma4",
    "gemma4-e",
    "granite",
    "gpt-oss",
    "deepseek2",
    "nemotron_h",
    "nemotron_h_moe",
    "qwen3next",
    "lfm2",
)


@pytest.fixture(
    params=[case(target, name) for target in (EMULATED_SM_86, GPUS[0], GPUS[2], MEGAKERNELS[2]) for name in FAMILIES]
)
def target_and_model(request, tmp_path):
    target, family = request.param
    return target, tiny_model(tmp_path, family, types=TYPES)


def logits_of_chains_batches_and_a_tree(runner):
    first, second = runner.new_sequence(), runner.new_sequence()
    tokens = list(range(3, 60))
    rows = [logits_of(runner, first, tokens[:26], [1, 1, 5, 18, 1])]
    runner.forward(
        [
            ScheduledSequence(first, tokens[26:29], outputs=Outputs.ALL),
            ScheduledSequence(second, tokens[29:36], outputs=Outputs.ALL),
        ]
    )
    rows.append(runner.logits())
    runner.forward([ScheduledSequence(first, tokens[36:45], parents=PARENTS, outputs=Outputs.ALL)])
    rows.append(runner.logits())
    runner.commit([(first, [0, 3, 5, 8])])
    return np.vstack([*rows, logits_of(runner, first, tokens[45:47], [1, 1])])


def test_fusing_changes_no_bit(target_and_model):
    target, model = target_and_model
    network = network_of(model.header)
    with target.runner(network, model, *SMALL, *EVERY_FUSION) as runner:
        fused = logits_of_chains_batches_and_a_tree(runner)
    graph = Target(target.hardware, target.emulated)
    with graph.runner(network, model, *SMALL, "kernels.gpu.fusion.max_tokens=0") as runner:
        unfused = logits_of_chains_batches_and_a_tree(runner)
    assert np.isfinite(unfused).all()
    np.testing.assert_array_equal(fused, unfused)


@pytest.mark.parametrize("family", ["gemma4", "gemma4-e"])
@pytest.mark.parametrize("target", [MEGAKERNELS[0]])
def test_a_sum_over_a_wide_token_has_one_order_in_both_executors(target, family, tmp_path):
    """These families have norms in portable ops. Here a token has more columns than a block has threads."""
    model, tokens = tiny_model(tmp_path, family, types="Q8_0", hidden_size=512), list(range(3, 15))
    with target.runner(network_of(model.header), model, *SMALL, "megakernel.max_tokens=8") as runner:
        in_megakernel = logits_of(runner, runner.new_sequence(), tokens, [8, 4])
        in_graph = logits_of(runner, runner.new_sequence(), tokens, [12])
    np.testing.assert_array_equal(in_megakernel, in_graph)
