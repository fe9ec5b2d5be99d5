"""One layer of latent attention at GLM-4.7-Flash's head sizes, with each cache type: chains, batches and trees."""

from dataclasses import replace

import numpy as np
import pytest

from luce.codegen.plan import ALIGNMENT, round_up
from luce.conf.schema.context import KvType
from luce.engine.runtime.runner import Outputs, ScheduledSequence
from luce.models.families import network_of
from luce.models.kv_types import head_bytes
from luce.models.network import Layer
from luce.models.reference import Reference
from support.targets import CPU, EMULATED, EMULATED_SM_86, GPUS, MEGAKERNELS, case, logits_of, row_errors
from support.tiny import SHAPES, tiny_model

# The cache's type, and that of the weights.
VARIANTS = {
    "f16-Q8_0": [CPU, EMULATED[0], EMULATED[3], GPUS[0], GPUS[2]],
    "q8_0-F16": [CPU, EMULATED_SM_86, EMULATED[4], GPUS[0], GPUS[2], MEGAKERNELS[2]],
    "tq3_0-F16": [CPU, EMULATED[1], GPUS[0], GPUS[1]],
    "q4_0-Q5_0": [MEGAKERNELS[0], GPUS[0]],
    "bf16-F16": [EMULATED[2], GPUS[0]],
}
CASES = [case(target, name, slow=name != "q8_0-F16") for name, targets in VARIANTS.items() for target in targets]
ATTENTION = {"q_lora_rank": 64, "kv_lora_rank": 512, "value_length": 512}
METADATA = SHAPES["deepseek2"].metadata | {"attention": ATTENTION, "attention.key_length_mla": 256}
# With two splits and runs of one page, the prompt is long enough for each split to take a second turn.
SETTINGS = ("kernels.gpu.attention.latent.splits=2", "kernels.gpu.attention.run_tiles=1")
TOKENS, PROMPT = np.random.default_rng(0).integers(288, size=230).tolist(), 220
PARENTS = [-1, 0, 0, 1, 2, 2, 5]


@pytest.fixture(scope="module", params=CASES)
def layer(request, tmp_path_factory):
    target, name = request.param
    kv_type, types = name.split("-")
    # An emulated GPU is slow, and gets heads that still leave the last 16 queries of a block incomplete.
    shapes = {"heads": 5 if target.emulated else 20, "head_dim": 576, "hidden_size": 64, "vocab": 288, "layers": 1}
    weights = tiny_model(tmp_path_factory.mktemp("model"), "deepseek2", types=types, metadata=METADATA, **shapes)
    whole = network_of(weights.header)
    network = replace(whole, layers=(Layer(whole.layers[0].sublayers[:1]),))
    rounds = not target.is_cpu or types != "F16"
    reference = Reference(network, weights, gpu_rounding=rounds, kv_types=(KvType(kv_type),) * 2)
    with target.runner(network, weights, f"kv.type={kv_type}", *SETTINGS) as runner:
        sequence = runner.new_sequence()
        yield runner, reference, sequence, logits_of(runner, sequence, TOKENS[:PROMPT], [2, 96, 90, 32])


def continued(runner, sequence, tokens, chunks):
    """Returns the logits of a chain after the sequence, which is left as it was."""
    logits = logits_of(runner, sequence, tokens, chunks)
    del sequence.tokens[PROMPT:]
    return logits


def test_a_token_has_one_cache_row(layer):
    runner, reference, _, _ = layer
    assert runner.manifest.sizes.kv_page == round_up(64 * head_bytes(reference.kv_types[0], 576), ALIGNMENT)


def test_chains_match_the_reference(layer):
    runner, reference, sequence, prompt = layer
    found = np.vstack([prompt, continued(runner, sequence, TOKENS[PROMPT:], [1, 9])])
    errors = row_errors(found, reference.logits(TOKENS))
    assert errors.max() < 0.02
    # With quantized weights, any difference makes some activations round to another int8.
    assert np.median(errors) < 0.002 or reference.network.lm_head_weight.type.name != "F16"


def test_a_token_is_the_same_alone_and_in_any_batch(layer):
    runner, _, sequence, _ = layer
    tokens, other = TOKENS[PROMPT : PROMPT + 5], runner.new_sequence()
    alone = continued(runner, sequence, tokens, [1, 1, 3])
    runner.forward(
        [
            ScheduledSequence(other, TOKENS[:3], outputs=Outputs.NONE),
            ScheduledSequence(sequence, tokens, None, Outputs.ALL),
        ]
    )
    del sequence.tokens[PROMPT:]
    np.testing.assert_array_equal(runner.logits(), alone)
    runner.release(other)


def test_a_tree_and_its_committed_path_have_the_logits_of_plain_decoding(layer):
    runner, _, sequence, _ = layer
    nodes, path = TOKENS[: len(PARENTS)], [0, 2, 5, 6]
    chain = continued(runner, sequence, [nodes[node] for node in path] + [9], [len(path), 1])
    runner.forward([ScheduledSequence(sequence, nodes, PARENTS, Outputs.ALL)])
    tree = runner.logits()
    runner.commit([(sequence, path)])
    np.testing.assert_array_equal(np.vstack([tree[path], continued(runner, sequence, [9], [1])]), chain)
