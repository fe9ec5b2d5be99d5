"""The scorer's kernels against NumPy: which blocks attention sees, and how the cells are ranked."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from luce.codegen.generate import generate_program
from luce.codegen.program import BODY
from luce.engine.runtime.runner import Outputs, Runner, ScheduledSequence
from luce.engine.scheduling.relevance import Rankings
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.ops.attention import Attention
from luce.models.reference import Reference
from luce.models.reference.functions import rotate
from luce.optimizations.pflash.decode import open_scorer, scorer_bytes
from luce.optimizations.pflash.program import CELL, LEAD, MARGIN, scorer_config, scorer_program, scorer_project
from luce.optimizations.pflash.scorer import WindowScorer
from support.targets import CPU, EMULATED, GPUS, Target, row_errors
from support.tiny import tiny_model

BLOCK, NEAR, SAMPLES, QUERIES, ALPHA = 64, 4, 16, 4, 0.95
SETTINGS = ("pflash.window=640", f"pflash.alpha={ALPHA}", f"pflash.queries={QUERIES}", "pflash.layers=0.75")
TEXT = "".join(np.random.default_rng(0).choice([*"abcdefghijklmnop  \n"], 850))


def softmax(logits):
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


class ScorerReference(Reference):
    """Three layers, of which the last only scores. The tokens from `window` on are the question, which is dense."""

    def __init__(self, weights, tokens, window, alpha=ALPHA):
        super().__init__(network_of(weights.header), weights)
        self.window, self.alpha, self.attention_weights = window, alpha, 0
        self.network = replace(self.network, layers=self.network.layers[:3])
        self.layer_outputs(tokens)

    def evaluate(self, op, forward):
        if not isinstance(op, Attention):
            return super().evaluate(op, forward)
        # The scores use q and k from before RoPE.
        q, k, v = (
            forward[x].reshape(len(forward.tokens), -1, op.head_dim).swapaxes(0, 1) for x in (op.q.x, op.k.x, op.v)
        )
        self.last_keys = forward[op.k.x.x][-1]
        return self.attention(op, op.q.config, q * op.head_dim**-0.5, k, v)

    def attention(self, op, rope, q, k, v):
        tokens = q.shape[1]
        causal, shared = np.tri(tokens, dtype=bool), np.arange(op.heads) // (op.heads // op.kv_heads)
        self.attention_weights = np.maximum(
            self.attention_weights, softmax(np.where(causal, q @ k[shared].mT, -np.inf))[:, -QUERIES:]
        )
        rotated = rotate(q, rope)
        visible = np.stack([self.visible(op, rope, rotated[shared == head], k[head]) for head in range(op.kv_heads)])
        weights = softmax(np.where(causal & visible[shared], rotated @ rotate(k, rope)[shared].mT, -np.inf))
        return (weights @ v[shared]).swapaxes(0, 1).reshape(tokens, -1)

    def visible(self, op, rope, q, k):
        """A block's mean key stands at each of the block's positions in turn."""
        whole = len(k) // BLOCK * BLOCK
        means = k[:whole].reshape(-1, BLOCK, op.head_dim).mean(axis=1).repeat(BLOCK, axis=0)
        at_edges = rotate(np.pad(means, [(0, 1), (0, 0)])[None], rope)[0, :whole]
        later = rotate(np.pad(means, [(1, 0), (0, 0)])[None], rope)[0, 1:]
        means = (at_edges + later).reshape(-1, BLOCK, op.head_dim).mean(axis=1) / 2
        visible = np.ones((len(k), len(k)), bool)
        for first in range((NEAR + 1) * BLOCK, self.window, BLOCK):
            rows, samples = min(BLOCK, self.window - first), np.arange(SAMPLES)
            queries = q[samples % len(q), first + (2 * samples + 1) * rows // (2 * SAMPLES)]
            block_scores = softmax(queries @ means[1 : first // BLOCK - NEAR + 1].T).sum(axis=0)
            for block in 1 + np.flatnonzero(block_scores < self.alpha * block_scores.max()):
                visible[first : first + rows, block * BLOCK : (block + 1) * BLOCK] = False
        return visible

    def cell_scores(self):
        best = self.attention_weights.max(axis=0)[:, : self.window]
        return [best[:, start - MARGIN : start + CELL + MARGIN].mean() for start in range(LEAD, self.window, CELL)]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("scorer"), "qwen3", layers=4, hidden_size=64, ffn=64, head_dim=32)


@pytest.fixture(scope="module", params=[CPU, EMULATED[0], EMULATED[3], *GPUS])
def built(request, weights):
    target = request.param
    config = scorer_config(target.config(f"pflash.scorer={weights.path}", *SETTINGS))
    program = scorer_program(network_of(weights.header), config)
    # The last layer's keys show what attention has seen in the layers before it.
    *_, store_keys = (op for op in program.stage(BODY).effects if op.template == "store_keys")
    program.stage(BODY).exports["keys"] = store_keys.inputs["k"]
    return target.compile(generate_program(program, config), config), config


def test_attention_sees_the_best_scoring_blocks_and_no_others(built, weights):
    tokens = np.random.default_rng(0).integers(600, size=630).tolist()
    with Runner(built[0], weights, pages=12, slots=1, threads=2) as runner:
        sequence = runner.new_sequence()
        for start in range(0, len(tokens), 192):
            runner.forward([ScheduledSequence(sequence, tokens[start : start + 192], outputs=Outputs.LAST)])
        found = runner.read("keys", len(tokens) % 192)[-1]
    sparse, dense = (ScorerReference(weights, tokens, len(tokens), alpha).last_keys for alpha in (ALPHA, 0))
    assert row_errors(found, sparse) < 0.003 < 0.015 < row_errors(dense, sparse)


def test_cells_of_all_windows_are_ranked_by_the_attention_of_the_question(built, weights, monkeypatch):
    scorer, windows, read = WindowScorer(built[0], weights, built[1]), [], WindowScorer._prefill

    def recorded(self, skipped, window, question, is_last):
        windows.append((window, question))
        return read(self, skipped, window, question, is_last=is_last)

    monkeypatch.setattr(WindowScorer, "_prefill", recorded)
    ranking = Rankings(scorer).rank(TEXT, "What is it?")
    scorer.close()

    references = [ScorerReference(weights, window + question, len(window)) for window, question in windows]
    scores = np.concatenate([reference.cell_scores() for reference in references])
    assert len(windows) == 2
    assert sorted(ranking.order) == list(range(len(scores)))
    assert (ranking.edges[0], ranking.edges[-1], len(ranking.edges)) == (0, len(TEXT), len(scores) + 1)
    # Cells that all but tie may change places.
    assert np.diff(scores[ranking.order]).max() < 0.01 * np.ptp(scores)


def test_a_scorer_on_the_cpu_ranks_for_a_model_on_a_gpu_and_takes_none_of_its_memory(weights):
    settings = [f"pflash.scorer={weights.path}", "pflash.mode=always", *SETTINGS]
    card, orders = Target("rtx3090"), []
    for config in (card.config(*settings, "pflash.device=cpu"), Target("cpu").config(*settings)):
        with closing(open_scorer(config)) as scorer:
            orders.append(list(Rankings(scorer).rank(TEXT, "What is it?").order))
    assert orders[0] == orders[1] != sorted(orders[0])
    assert scorer_bytes(card.config(*settings, "pflash.device=cpu")) == 0 < scorer_bytes(card.config(*settings))


def test_a_window_beyond_the_scorers_training_is_refused(weights):
    config = scorer_config(CPU.values[0].config(f"pflash.scorer={weights.path}"))
    with pytest.raises(LuceError, match=r"trained on 4096 tokens; set pflash.window=3968 or less"):
        scorer_project(network_of(weights.header), config)


def test_a_scorer_with_latent_attention_is_refused(tmp_path):
    weights = tiny_model(tmp_path, "deepseek2")
    config = scorer_config(CPU.values[0].config(f"pflash.scorer={weights.path}", *SETTINGS))
    with pytest.raises(LuceError, match="a scorer cannot have latent attention"):
        scorer_project(network_of(weights.header), config)
