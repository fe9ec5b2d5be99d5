"""The attention sublayers of DeepSeek V4 and V4.1, with their hyper-connections: chains, batches, trees and snapshots.

No other engine rounds its caches to FP8 and FP4, so those are compared with the NumPy reference alone.
"""

from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from luce.codegen.generate import generate_program
from luce.codegen.lowering import indexer
from luce.codegen.program import BODY, Program
from luce.conf.schema.context import KvType
from luce.engine.runtime.runner import Outputs, Runner, ScheduledSequence
from luce.models.families import network_of
from luce.models.network import Layer
from luce.models.ops.compressed_attention import CompressedAttention, SelectEntries
from luce.models.reference import Reference
from support.targets import CPU, EMULATED, EMULATED_SM_86, GPUS, MEGAKERNELS, Target, case, logits_of, row_errors
from support.tiny_deepseek import deepseek_model

_NARROW = {"attention.q_lora_rank": 64, "attention.output_lora_rank": 64}
_RELEASED = {"attention.sliding_window": 128, "attention.indexer.key_length": 128, "attention.indexer.top_k": 40}
MODELS = {
    "v4": {"family": "deepseek4", "hidden_size": 160, "metadata": _NARROW},
    "v41": {"family": "deepseek41", "hidden_size": 64, "metadata": _NARROW},
    # The released head sizes, with enough heads for a second thread block that is incomplete.
    "v4wide": {
        "family": "deepseek4",
        "heads": 36,
        "head_dim": 512,
        "metadata": _NARROW | _RELEASED | {"attention.indexer.head_count": 64},
    },
}
# The model, and the caches' type.
VARIANTS = {
    "v4-f16": [CPU, EMULATED[0], EMULATED[2], MEGAKERNELS[0], GPUS[0], MEGAKERNELS[2]],
    "v4-fp8_fp4": [CPU, EMULATED[1], EMULATED[4]],
    "v41-f16": [CPU, EMULATED[3], GPUS[0]],
    "v41-fp8_fp4": [CPU, EMULATED_SM_86, GPUS[2]],
    "v4wide-f16": [GPUS[0], GPUS[1]],
    "v4wide-fp8_fp4": [CPU, GPUS[0]],
}
CASES = [case(target, name, slow=True) for name, targets in VARIANTS.items() for target in targets]
SETTINGS = ("batch.outputs=144", "kernels.gpu.attention.compressed.splits=2")
# The prompt ends three tokens before a page, and a group of every ratio, is full.
TOKENS, PROMPT = np.random.default_rng(0).integers(288, size=300).tolist(), 253
# The third pass is too long for the ring buffers.
CHUNKS = [2, 1, 141, 70, 39]
# Siblings and cousins at depths 1 to 4 close the same groups.
PARENTS = [-1, 0, 0, 1, 2, 2, 4, 5, 5, 8]


@dataclass
class Model:
    target: Target
    runner: Runner
    reference: Reference
    prompt_results: list[np.ndarray]
    state: np.ndarray
    pages: list[np.ndarray]

    @contextmanager
    def resumed(self, extra=0):
        """Restores the prompt from host copies, as the prefix cache does, and continues it by `extra` tokens."""
        sequence = self.runner.new_sequence()
        self.runner.reserve(sequence, PROMPT)
        self.runner.copy(sequence.slot, self.state, is_state=True)
        for number, page in zip(sequence.pages, self.pages, strict=True):
            self.runner.copy(number, page, is_state=False)
        sequence.tokens += TOKENS[:PROMPT]
        if extra:
            logits_of(self.runner, sequence, TOKENS[PROMPT : PROMPT + extra], [extra])
        yield sequence
        self.runner.release(sequence)

    def decoded(self, tokens, extra=0):
        """Returns the logits of plain decoding."""
        with self.resumed(extra) as sequence:
            return logits_of(self.runner, sequence, tokens, [1] * len(tokens))


def attention_only(weights):
    whole = network_of(weights.header)
    sublayers = (block for block in whole.sublayers if block.find(CompressedAttention))
    return replace(whole, layers=tuple(Layer((block,)) for block in sublayers))


@pytest.fixture(scope="module", params=CASES)
def model(request, tmp_path_factory):
    target, name = request.param
    shapes, kv_type = name.split("-")
    weights = deepseek_model(tmp_path_factory.mktemp("model"), vocab=288, **MODELS[shapes])
    network = attention_only(weights)
    reference = Reference(network, weights, gpu_rounding=not target.is_cpu, kv_types=(KvType(kv_type),) * 2)
    program, config = Program.forward_pass(network), target.config(f"kv.type={kv_type}", *SETTINGS)
    program.stage(BODY).exports |= {f"layer {index}": x for index, x in enumerate(program.layer_outputs)}
    with pytest.MonkeyPatch.context() as patch:
        if shapes == "v41":  # Each top-k then takes several rounds, as it does at a long context.
            patch.setattr(indexer, "MAX_SCAN_ROUND", 32)
            patch.setattr(indexer, "MAX_SELECT_ROUND", 16)
        project = generate_program(program, config)
    with Runner(target.compile(project, config), weights, pages=24, slots=4, threads=2) as runner:
        sequence = runner.new_sequence()
        results = results_of(runner, sequence, TOKENS[:PROMPT], CHUNKS)
        pages = [runner.copy_out(page, is_state=False) for page in sequence.pages]
        state = runner.copy_out(sequence.slot, is_state=True)
        runner.release(sequence)
        yield Model(target, runner, reference, results, state, pages)


def results_of(runner, sequence, tokens, chunks):
    """Returns the streams after each layer, and then the logits."""
    names, passes = [name for name in runner.manifest.exports if name.startswith("layer")], []
    for chunk in np.split(tokens, np.cumsum(chunks)[:-1]):
        logits = logits_of(runner, sequence, chunk, [len(chunk)])
        passes.append([*(runner.read(name, len(chunk)) for name in names), logits])
    return [np.vstack(rows) for rows in zip(*passes, strict=True)]


def layer_errors(reference, tokens, results):
    """Each layer of the reference gets the kernels' input, since one flipped FP4 code would spread through the rest."""
    network, shared_caches, errors = reference.network, {}, []
    x = reference.run(network.residual_start, tokens, reference.run(network.embedding, tokens))
    for sublayer, found in zip(network.sublayers, results, strict=False):
        errors.append(row_errors(found, reference.forward(sublayer, tokens, x, shared_caches)[sublayer.output]))
        x = found
    logits = reference.run(network.lm_head, tokens, reference.run(network.final_norm, tokens, x))
    return np.array([*errors, row_errors(results[-1], logits)])


def test_chains_match_the_reference(model):
    with model.resumed() as sequence:
        continued = results_of(model.runner, sequence, TOKENS[PROMPT:], [1, 1, 1, 1, 43])
    results = [np.vstack(parts) for parts in zip(model.prompt_results, continued, strict=True)]
    errors = layer_errors(model.reference, TOKENS, results)
    # A value halfway between two codes, or two entries with nearly equal scores, may fall either way.
    assert np.quantile(errors, 0.9, axis=1).max() < 0.002
    assert errors.max() < 0.2
    if KvType.fp8_fp4 in model.reference.kv_types:
        unrounded = layer_errors(Reference(model.reference.network, model.reference.weights), TOKENS, results)
        assert (np.median(unrounded, axis=1) > 5 * np.median(errors, axis=1))[:-1].all()


def test_the_lower_index_wins_a_tie(model):
    """With head weights of zero, every entry has the same score."""
    runner, weights, tokens = model.runner, model.reference.weights, TOKENS[:200]
    zeroed = {op.head_weights.weight.name for op in model.reference.network.find(SelectEntries)}
    tied = SimpleNamespace(header=weights.header, data=lambda name: weights.data(name) * (name not in zeroed))
    reference, sequence = copy(model.reference), runner.new_sequence()
    reference.weights = tied
    runner.load(tied)
    try:
        results = results_of(runner, sequence, tokens, [136, 62, 2])
    finally:
        runner.load(weights)
        runner.release(sequence)
    assert layer_errors(reference, tokens, results).max() < 0.02


def test_a_token_is_the_same_alone_and_in_any_batch(model):
    """The batch is too large for a GPU's fused calls, which plain decoding runs."""
    runner, tokens, other = model.runner, TOKENS[PROMPT : PROMPT + 9], model.runner.new_sequence()
    alone = model.decoded(tokens)
    with model.resumed() as sequence, model.resumed(2) as ahead, model.resumed() as branching:
        runner.forward(
            [
                ScheduledSequence(other, TOKENS[:20], None, Outputs.NONE),
                ScheduledSequence(branching, TOKENS[: len(PARENTS)], PARENTS, Outputs.NONE),
                ScheduledSequence(sequence, tokens, None, Outputs.ALL),
                ScheduledSequence(ahead, tokens[2:], None, Outputs.ALL),
            ]
        )
    runner.release(other)
    np.testing.assert_array_equal(runner.logits(), np.vstack([alone, alone[2:]]))


@pytest.mark.parametrize("extra", range(4))
def test_a_tree_and_its_committed_path_have_the_logits_of_plain_decoding(model, extra):
    """The root takes each place in a group of four."""
    runner, nodes, following = model.runner, TOKENS[: len(PARENTS)], TOKENS[20:24]
    rejected, accepted = [0, 2, 4, 6], [0, 2, 5, 8, 9][: 5 - extra]
    with model.resumed(extra) as sequence:
        runner.forward([ScheduledSequence(sequence, nodes, PARENTS, Outputs.ALL)])
        tree = runner.logits()
        runner.commit([(sequence, accepted)])
        found = np.vstack([tree[accepted], logits_of(runner, sequence, following, [4])])
    np.testing.assert_array_equal(found, model.decoded([nodes[node] for node in accepted] + following, extra))
    np.testing.assert_array_equal(tree[rejected], model.decoded([nodes[node] for node in rejected], extra))
