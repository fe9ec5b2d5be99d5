"""One MoE layer of each kind. It reads the embeddings directly, so that no rounding can flip the routing."""

from dataclasses import replace

import numpy as np
import pytest

from luce.engine.runtime.runner import Outputs, ScheduledSequence
from luce.models.families import network_of
from luce.models.network import Layer
from luce.models.reference import Reference
from support.targets import EVERY_TARGET, MEGAKERNELS, case, logits_of, row_errors
from support.tiny import SHAPES, tiny_model

# An expert width of 320 is no multiple of 256, so it needs types with blocks of 32.
CASES = {
    "gemma4": (("Q8_0", "Q5_0", "MXFP4"), {"expert_feed_forward_length": 320}),
    "laguna": (("F16", "Q4_K", "IQ3_S", "Q6_K", "Q8_0"), {"leading_dense_block_count": 0, "expert_count": 40}),
    "qwen35moe": (("Q4_K", "Q5_K"), {"expert_used_count": 3}),
    "qwen3moe": (("Q4_K", "Q6_K"), {}),
    "gpt-oss": (("MXFP4",), {"expert_feed_forward_length": 320}),
}
# The CPU, one emulated GPU and the real one run each kind. Each other target runs one kind.
PAIRS = [
    case(target, family)
    for index, target in enumerate([*EVERY_TARGET, *MEGAKERNELS])
    for kind, family in enumerate(CASES)
    if target.id in ("cpu", "emulated-sm_90", "gpu-auto") or index % len(CASES) == kind
]


@pytest.fixture(scope="module", params=PAIRS)
def layer(request, tmp_path_factory):
    (target, family), folder = request.param, tmp_path_factory.mktemp("experts")
    types, settings = CASES[family]
    weights = tiny_model(folder, family, types=types, layers=1, metadata=SHAPES[family].metadata | settings)
    whole = network_of(weights.header)
    network = replace(whole, layers=(Layer(whole.layers[0].sublayers[1:]),))
    with target.runner(network, weights) as runner:
        yield runner, Reference(network, weights, gpu_rounding=True)


def run(runner, tokens, chunks):
    logits = logits_of(runner, sequence := runner.new_sequence(), tokens, chunks)
    runner.release(sequence)
    return logits


def test_passes_of_every_size_match_the_reference(layer):
    runner, reference = layer
    # The last pass repeats one token so often that its experts need several M tiles, of either size.
    tokens = [*np.random.default_rng(0).integers(600, size=45).tolist(), *[7] * 70]
    assert row_errors(run(runner, tokens, [1, 3, 20, 91]), reference.logits(tokens)).max() < 0.02


def test_a_token_is_the_same_whichever_tokens_share_its_experts(layer):
    runner, tokens = layer[0], list(range(100, 124))
    alone, first, second = run(runner, tokens, [1, 1, 22]), runner.new_sequence(), runner.new_sequence()
    runner.forward(
        [
            ScheduledSequence(first, tokens[::-1][:5], outputs=Outputs.NONE),
            ScheduledSequence(second, tokens, outputs=Outputs.ALL),
        ]
    )
    np.testing.assert_array_equal(runner.logits(), alone)
    runner.release(first), runner.release(second)
