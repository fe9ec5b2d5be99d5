"""Chains, ragged batches, trees and commits, through each kind of recurrent state. qwen35 has the 27B's head sizes."""

import numpy as np
import pytest

from luce.engine.runtime.runner import Outputs, ScheduledSequence
from luce.models.families import network_of
from luce.models.reference import Reference
from support.targets import CPU, EMULATED, GPUS, MEGAKERNELS, case, logits_of, row_errors
from support.tiny import SHAPES, random_model, tiny_header, with_early_layout

# One activation in a few thousand quantizes to another int8 than in the reference, and later layers amplify that.
ROUNDING = 0.04
#           0   1  2  3  4  5  6  7  8  9
PARENTS = [-1, 0, 1, 0, 2, 3, 1, 4, 5, 8, *range(9, 33), 7, 20]
# One emulated target is not marked slow, so that every run of the tests covers the GPU kernels.
NOT_SLOW = pytest.param(*EMULATED[0].values, id=EMULATED[0].id)


TYPES = ("Q4_K", "Q6_K", "Q4_K", "Q5_K", "Q4_K", "Q4_K", "F32")
VOCAB = 603


def header_of(name):
    if name == "qwen35":
        shapes = {"heads": 3, "kv_heads": 1, "head_dim": 256, "rope_dims": 64, "ssm_head_dim": 128}
        return tiny_header(name, types=TYPES, vocab=VOCAB, **shapes)
    # Every token uses both experts, so no rounding can change its route.
    experts = {"expert_count": 2} if "expert_count" in SHAPES[name].metadata else {}
    header = tiny_header(name, types=TYPES, vocab=VOCAB, metadata=SHAPES[name].metadata | experts)
    return with_early_layout(header) if name == "qwen3next" else header


CASES = [
    pytest.param((*target.values, "qwen35"), id=target.id, marks=target.marks)
    for target in (CPU, NOT_SLOW, *EMULATED[1:], *GPUS, *MEGAKERNELS)
]
CASES += [
    case(target, name, slow=name != "nemotron_h")
    for name in ("nemotron_h", "nemotron_h_moe", "qwen3next", "lfm2")
    for target in (CPU, EMULATED[0], EMULATED[4], MEGAKERNELS[0], GPUS[0], GPUS[2], MEGAKERNELS[2])
]


@pytest.fixture(scope="module", params=CASES)
def target_and_name(request):
    return request.param


@pytest.fixture(scope="module")
def target(target_and_name):
    return target_and_name[0]


@pytest.fixture(scope="module")
def weights(target_and_name, tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"), header_of(target_and_name[1]))


@pytest.fixture(scope="module")
def opened(target, weights):
    with target.runner(network_of(weights.header), weights) as runner:
        yield runner


@pytest.fixture
def fresh(opened):
    """Makes sequences and releases them afterwards, so later tests get dirty pages and slots, in another order."""
    made = []

    def sequence(prompt=()):
        made.append(opened.new_sequence())
        if prompt:
            opened.forward([ScheduledSequence(made[-1], prompt, outputs=Outputs.NONE)])
        return made[-1]

    yield sequence
    for each in made:
        opened.release(each)


def text(count, seed):
    return np.random.default_rng(seed).integers(VOCAB, size=count).tolist()


def path_to(node):
    return [] if node < 0 else [*path_to(PARENTS[node]), node]


def assert_same(target, found, expected):
    """The CPU must be bit-identical. A GPU's rounding depends on a large batch's size."""
    if target.is_cpu:
        np.testing.assert_array_equal(found, expected)
    assert row_errors(found, expected).max() < ROUNDING


def test_chunks_of_every_size_match_the_reference(opened, weights, fresh):
    chunks = [1, 2, 67, 1, 9, 20, 30, 40]
    tokens = text(sum(chunks), 0)
    expected = Reference(network_of(weights.header), weights, gpu_rounding=True).logits(tokens)
    assert row_errors(logits_of(opened, fresh(), tokens, chunks), expected).max() < ROUNDING


@pytest.mark.parametrize("length", [80, 81])
def test_a_prefill_matches_the_reference_with_and_without_split_k(opened, weights, fresh, length):
    tokens = text(length, 20)
    expected = Reference(network_of(weights.header), weights, gpu_rounding=True).logits(tokens)[-1:]
    opened.forward([ScheduledSequence(fresh(), tokens)])
    assert row_errors(opened.logits(), expected).max() < ROUNDING


def test_a_tokens_logits_do_not_depend_on_the_chunking(opened, fresh):
    prompt, tokens = text(58, 1), text(32, 2)
    together = logits_of(opened, fresh(prompt), tokens, [32])
    np.testing.assert_array_equal(logits_of(opened, fresh(prompt), tokens, [1, 1, 11, 1, 18]), together)


def test_a_sequence_is_the_same_alone_and_in_a_ragged_batch(opened, fresh):
    """The prompt is long enough for KV splits as well as a tail. Where there is a Megakernel, only `alone` uses it."""
    prompt, tokens = text(140, 3), text(5, 4)
    alone = logits_of(opened, fresh(prompt), tokens, [5])
    batch = [
        ScheduledSequence(fresh(), text(19, 5)),
        ScheduledSequence(fresh(prompt), tokens, outputs=Outputs.ALL),
        ScheduledSequence(fresh(text(3, 6)), text(10, 7), parents=PARENTS[:10], outputs=Outputs.NONE),
    ]
    sampled = opened.forward(batch)
    np.testing.assert_array_equal(opened.logits()[1:], alone)
    assert sampled[1] == alone.argmax(axis=1).tolist()


def test_chunked_prefills_in_one_batch_do_not_affect_each_other(target, opened, fresh):
    def after(*chains):
        sequences = [fresh(text(3, 15)) for _ in chains]
        opened.forward([ScheduledSequence(sequence, chain) for sequence, chain in zip(sequences, chains, strict=True)])
        return logits_of(opened, sequences[-1], text(2, 16), [2])

    assert_same(target, after(text(67, 17), text(2, 18), text(66, 19)), after(text(66, 19)))


@pytest.mark.parametrize("leaf", [0, 6, 34, 35])
def test_a_committed_path_is_as_if_it_had_been_a_chain(opened, fresh, leaf):
    prompt, nodes, after, path = text(61, 8), text(len(PARENTS), 9), text(4, 10), path_to(leaf)
    tokens = [nodes[node] for node in path] + after
    expected = logits_of(opened, fresh(prompt), tokens, [len(path), len(after)])

    other, sequence = fresh(), fresh(prompt)
    trees = [
        ScheduledSequence(other, text(4, 11), PARENTS[:4], Outputs.NONE),
        ScheduledSequence(sequence, nodes, PARENTS, Outputs.ALL),
    ]
    opened.forward(trees)
    on_path = opened.logits()[path]
    opened.commit([(sequence, path), (other, [0, 3])])
    np.testing.assert_array_equal(np.vstack([on_path, logits_of(opened, sequence, after, [len(after)])]), expected)


def test_a_tree_that_is_dropped_leaves_no_trace(opened, fresh):
    prompt, tokens = text(7, 12), text(3, 13)
    sequence = fresh(prompt)
    opened.forward([ScheduledSequence(sequence, text(10, 14), PARENTS[:10])])
    opened.commit([(sequence, [])])
    np.testing.assert_array_equal(
        logits_of(opened, sequence, tokens, [3]), logits_of(opened, fresh(prompt), tokens, [3])
    )


@pytest.mark.parametrize("through_host", [False, True])
def test_a_copy_of_a_sequence_continues_like_the_original(opened, fresh, through_host):
    original, copy, tokens = fresh(text(66, 21)), fresh(text(65, 22)), text(2, 23)
    pages = [(to, source, False) for to, source in zip(copy.pages, original.pages, strict=True)]
    for to, source, is_state in [*pages, (copy.slot, original.slot, True)]:
        opened.copy(to, opened.copy_out(source, is_state=is_state) if through_host else source, is_state=is_state)
    copy.tokens[:] = original.tokens
    np.testing.assert_array_equal(logits_of(opened, copy, tokens, [2]), logits_of(opened, original, tokens, [2]))
