"""The GEMMs that only super-block types take: Hopper's warpgroup GEMM, and prefill's W8A8 GEMM."""

import numpy as np
import pytest

from luce.models.families import network_of
from luce.models.reference import Reference
from support.targets import EMULATED, EMULATED_SM_86, GPUS, logits_of, row_errors
from support.tiny import tiny_model

TOKENS = np.random.default_rng(0).integers(600, size=135).tolist()
SETTINGS = ("kernels.gpu.w8a8.min_tokens=100", "batch.outputs=144")
# Between them they have mins, signed scales, groups of 16, a table of levels and a codebook.
TYPES = {"k-quants": ("Q4_K", "Q6_K", "Q5_K", "Q4_K"), "others": ("Q2_K", "IQ4_XS", "Q3_K", "IQ3_S", "Q8_0")}
TYPES["ternary"] = ("IQ1_S", "IQ1_M")
TARGETS = {"k-quants": [EMULATED[0], EMULATED_SM_86, GPUS[0], GPUS[2]], "others": [EMULATED[0], GPUS[0], GPUS[2]]}
TARGETS["ternary"] = TARGETS["others"]
CASES = [
    pytest.param((name, *target.values), id=f"{name}-{target.id}", marks=target.marks)
    for name, targets in TARGETS.items()
    for target in targets
]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    name, target = request.param
    shapes = {"layers": 1, "heads": 4, "kv_heads": 1, "head_dim": 64, "ffn": 768, "hidden_size": 512}
    weights = tiny_model(tmp_path_factory.mktemp("model"), "qwen3", types=TYPES[name], **shapes)
    with target.runner(network_of(weights.header), weights, *SETTINGS) as runner:
        yield runner, weights


def test_a_long_prefill_matches_the_reference_with_requantized_weights(case):
    runner, weights = case
    network = network_of(weights.header)
    found = logits_of(runner, runner.new_sequence(), TOKENS, [len(TOKENS)])
    errors = row_errors(found, Reference(network, weights, gpu_rounding=True, w8a8=True).logits(TOKENS))
    without = row_errors(found, Reference(network, weights, gpu_rounding=True).logits(TOKENS))
    assert errors.max() < 0.04
    assert errors.mean() < without.mean()


def test_two_blocks_of_tokens_match_the_reference(case):
    runner, weights = case
    expected = Reference(network_of(weights.header), weights, gpu_rounding=True).logits(TOKENS[:70])
    assert row_errors(logits_of(runner, runner.new_sequence(), TOKENS[:70], [70]), expected).max() < 0.04


@pytest.mark.parametrize("length", [29, 48, 64])
def test_a_few_dozen_tokens_get_the_logits_of_small_passes(case, length):
    runner, _ = case
    chunks = [*[16] * (length // 16), *filter(None, [length % 16])]
    sequences = [runner.new_sequence(), runner.new_sequence()]
    together = logits_of(runner, sequences[0], TOKENS[:length], [length])
    np.testing.assert_array_equal(together, logits_of(runner, sequences[1], TOKENS[:length], chunks))
    for sequence in sequences:
        runner.release(sequence)
