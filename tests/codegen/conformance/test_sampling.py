"""Samples from logits that the test chooses, and compares with the definition in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from luce.engine.runtime.runner import Outputs, Sampling, ScheduledSequence
from luce.engine.runtime.sampling_reference import probabilities, sample
from support.networks import MemoryWeights, linears, network_of_blocks, rms_norm
from support.targets import CPU, EMULATED, GPUS

VOCAB, WIDTH = 3001, 32
# These tokens have the same weights, so they tie for the highest logit after input token 0.
TWINS = [300, 301, 2900]


@pytest.fixture(scope="module", params=[CPU, EMULATED[0], EMULATED[3], *GPUS])
def runner(request):
    weights = MemoryWeights()
    table, head = weights.rng.standard_normal((2, VOCAB, WIDTH))
    head[TWINS] = 2 * table[0]
    norm = rms_norm(weights.floats(np.full(WIDTH, 0.5)))
    network = network_of_blocks(weights.floats(table), norm, linears(weights.floats(head)))
    with request.param.runner(network, weights, "batch.tokens=16", "batch.outputs=16") as opened:
        yield opened


@pytest.fixture
def sequence(runner):
    sequence = runner.new_sequence()
    yield sequence
    runner.release(sequence)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(seed=1, temperature=1),
        Sampling(seed=2, temperature=5, top_k=1),
        Sampling(seed=3, temperature=9, top_k=5),
        Sampling(seed=4, temperature=9, top_k=100),
        Sampling(seed=5, temperature=2, top_k=10 * VOCAB),
        Sampling(seed=6, temperature=1.5, top_p=0.3),
        Sampling(seed=7, temperature=3, min_p=0.5),
        Sampling(seed=2**63 + 8, temperature=4, top_k=20, top_p=0.6, min_p=0.1),
        Sampling(seed=9, temperature=0.01, top_k=20, top_p=0.95),
        Sampling(seed=12, temperature=9, top_k=64, top_p=0.9),
        Sampling(seed=13, temperature=9, top_k=600, top_p=0.1),
        Sampling(seed=14, temperature=9, top_p=0),
        Sampling(seed=10, temperature=1, logit_bias={300: -100, 3000: 9, 5: 8}),
    ],
)
def test_each_filter_samples_the_defined_token(runner, sequence, sampling):
    (sampled,) = runner.forward([ScheduledSequence(sequence, range(16), outputs=Outputs.ALL, sampling=sampling)])
    assert sampled == [sample(row, sampling, position) for position, row in enumerate(runner.logits())]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(3, temperature=2, top_k=20, top_p=0.9, logit_bias={7: 3})])
def test_a_mask_for_each_node_leaves_only_its_tokens(runner, sequence, sampling):
    densities = np.array([0.5, 0.01, 0.001, 0.0, 0.5, 0.002])[:, None]
    allowed = np.random.default_rng(0).random((6, 3008)) < densities
    allowed[:, VOCAB - 1] = True
    masks, other = np.packbits(allowed, axis=1, bitorder="little").view(np.uint32), runner.new_sequence()
    batch = [ScheduledSequence(other, [3, 4], None, Outputs.LAST, sampling, masks[:1])]
    batch.append(ScheduledSequence(sequence, range(5), [-1, 0, 0, 1, 2], Outputs.ALL, sampling, masks[1:]))
    sampled = runner.forward(batch)
    runner.release(other)
    rows = zip(np.where(allowed[:, :VOCAB], runner.logits(), -1e30), [1, 0, 1, 1, 2, 2], strict=True)
    assert [*sampled[0], *sampled[1]] == [sample(row, sampling, position) for row, position in rows]


def test_the_lowest_of_equal_tokens_is_the_greedy_one(runner, sequence):
    assert runner.forward([ScheduledSequence(sequence, [0])]) == [[TWINS[0]]]


@pytest.mark.parametrize("penalty", [{"presence_penalty": 30}, {"frequency_penalty": 14}, {"repetition_penalty": 4}])
def test_penalties_follow_the_path_of_a_tree(runner, sequence, penalty):
    sampling = replace(Sampling(generated_from=1), **penalty)
    prompt, tokens, parents = [2900, 300, 300], [9, 0, 301, 0, 301, 2900, 0], [-1, 0, 0, 2, 2, 4, 5]
    runner.forward([ScheduledSequence(sequence, prompt, sampling=sampling)])
    (sampled,) = runner.forward([ScheduledSequence(sequence, tokens, parents, Outputs.ALL, sampling)])

    def seen(node):
        return prompt[1:] if node < 0 else [*seen(parents[node]), tokens[node]]

    assert sampled == [sample(row, sampling, 0, seen(node), prompt[:1]) for node, row in enumerate(runner.logits())]
    # The prompt has 2900, so only the repetition penalty lowers it.
    assert sampled[1] == 301 and (sampled[3] == 2900) == ("repetition_penalty" not in penalty)


def test_samples_follow_the_distribution(runner, sequence):
    sampling = Sampling(seed=11, temperature=2, top_k=4)
    samples = [
        runner.forward([ScheduledSequence(sequence, [1] * 16, outputs=Outputs.ALL, sampling=sampling)])[0]
        for _ in range(16)
    ]
    expected = 256 * probabilities(runner.logits()[0], sampling)
    counts, kept = np.bincount(np.ravel(samples), minlength=VOCAB), expected > 0
    assert counts[kept].sum() == 256
    assert (np.square(counts - expected)[kept] / expected[kept]).sum() < 16.3  # chi-squared, 3 degrees, p = 0.001
