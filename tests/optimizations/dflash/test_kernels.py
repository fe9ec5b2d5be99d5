"""The generated drafter against the NumPy one, for each kind: its logits, its chain and its tree."""

import heapq
from dataclasses import dataclass

import numpy as np
import pytest

from luce.engine.runtime.runner import Outputs, ScheduledSequence
from luce.engine.speculation.trees import TreeInput, TreeLimits
from luce.models.families import network_of
from support.drafters import draft_reference, open_drafter, random_drafter
from support.oracles import llama_draft
from support.targets import CPU, EMULATED, GPUS, Target, case, row_errors
from support.tiny import SHAPES, tiny_model

VOCAB = 2400  # three stretches, the last one short
OPTIONS = {
    "dflash": {"window": 40, "sliding": [0], "feature_layers": [1, 0], "own_embedding": True, "output_vocab": 1100},
    "dflash2": {"window": 70, "sliding": [0, 1], "causal": False, "selector_rank": 160},
    "dspark": {"block": 5},
}
CASES = [case(target, kind) for target in (CPU, GPUS[0]) for kind in OPTIONS]
CASES += [case(EMULATED[0], "dflash2"), case(EMULATED[3], "dspark"), case(GPUS[1], "dflash2")]
# Plain DFlash, for a model of that family.
FAMILIES = {
    "gemma4": {"window": 40, "sliding": [0]},
    "laguna": {"window": 40, "feature_layers": [1, 0], "laguna": True},
    "gpt-oss": {"attention_bias": True, "metadata": {"rope": SHAPES["gpt-oss"].metadata["rope"]}},
}
CASES += [case(target, family, slow=True) for target in (CPU, GPUS[0]) for family in FAMILIES]
CASES += [case(EMULATED[0], "laguna")]


@dataclass
class Drafting:
    runner: object
    drafter: object
    reference: object

    def sequence(self, count, seed):
        """Its text is read in two chunks and then as a path through a tree, which compacts the drafter's cache."""
        tokens = np.random.default_rng(seed).integers(VOCAB, size=count + 1).tolist()
        sequence = self.runner.new_sequence()
        for chunk in (tokens[:7], tokens[7:-4]):
            self.runner.forward([ScheduledSequence(sequence, chunk, outputs=Outputs.NONE)])
        self.runner.forward([ScheduledSequence(sequence, [tokens[-4], 5, tokens[-3], 6, tokens[-2]], [-1, 0, 0, 2, 2])])
        self.runner.commit([(sequence, [0, 2, 4])])
        return sequence, tokens[-1], self.reference.draft(tokens[:-1], tokens[-1])

    def proposal(self, sequence, anchor, nodes, **growth):
        growth = TreeLimits(
            **{"max_depth": self.drafter.depth, "max_children": 16, "chain_depth": 0, "node_budget": nodes, **growth}
        )
        block = [anchor] + [self.drafter.mask_token] * (self.drafter.block - 1)
        return TreeInput(
            ScheduledSequence(sequence, [anchor] * (nodes + 1), range(-1, nodes), Outputs.ALL), block, growth
        )

    def grow(self, *proposals):
        return self.runner.speculate(proposals, verify=False)


@pytest.fixture(scope="module", params=CASES)
def drafting(request, tmp_path_factory):
    (target, kind), folder = request.param, tmp_path_factory.mktemp("drafter")
    model = tiny_model(folder, kind if kind in FAMILIES else "qwen35", vocab=VOCAB)
    options = (OPTIONS | FAMILIES)[kind]
    path = random_drafter(folder / "drafter.gguf", model, "dflash" if kind in FAMILIES else kind, **options)
    weights = open_drafter(path, model)
    with target.runner(network_of(model.header), model, f"draft={path}") as runner:
        runner.load_drafter(weights)
        yield Drafting(runner, weights.drafter, draft_reference(model, weights, gpu_rounding=not target.is_cpu))


@pytest.fixture(scope="module")
def text(drafting):
    """Longer than the windows, with its block across the edge of a page."""
    return drafting.sequence(125, seed=1)


def paths_of(outcome):
    paths = [()]
    for token, parent in zip(outcome.tokens[1:], outcome.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return paths[1:]


def log_softmax(scores):
    return scores - np.logaddexp.reduce(scores)


def children_of(draft, depth, path):
    """(log-probability, token) of what may follow the path."""
    level = len(path)
    if draft.edges is not None:
        before = draft.candidates[level - 1].tolist().index(path[-1]) if path else 0
        return list(zip(log_softmax(draft.edges[level][before]), draft.candidates[level].tolist(), strict=True))
    if draft.biased is not None and list(path) != draft.chain[:level]:
        return []
    scores = log_softmax(draft.logits[level - depth] if draft.biased is None else draft.biased[level])
    best = np.argsort(-scores)[:16]
    scores = scores[best]
    if draft.confidences is not None:
        confidence = draft.confidences[level]
        others = np.minimum(np.exp(scores[1:]) * (1 - confidence) / (1 - np.exp(scores[0])), 0.99 * confidence)
        scores = np.log([confidence, *others])
    return list(zip(scores, draft.tokens[best].tolist(), strict=True))


def likeliest_paths(draft, depth, count):
    frontier, found = [(0.0, ())], {}
    while len(found) <= count:
        cost, path = heapq.heappop(frontier)
        found[path] = np.exp(-cost)
        for score, token in children_of(draft, depth, path) if len(path) < depth else ():
            heapq.heappush(frontier, (cost - score, (*path, token)))
    del found[()]
    return found


def test_a_pass_exports_the_outputs_of_the_feature_layers(drafting):
    tokens, sequence = list(range(50, 70)), drafting.runner.new_sequence()
    drafting.runner.forward([ScheduledSequence(sequence, tokens)])
    assert row_errors(drafting.runner.read("features", 20), drafting.reference.features(tokens)).max() < 0.005
    drafting.runner.release(sequence)


def is_the_chain_but_for_a_tie(tokens, draft):
    """A selector's two best scores may lie closer than the logits under them are exact."""
    if draft.edges is None:
        return tokens == draft.chain
    places = [candidates.tolist().index(token) for candidates, token in zip(draft.candidates, tokens, strict=True)]
    scores = [edges[before] for edges, before in zip(draft.edges, [0, *places], strict=False)]
    return all(row[place] > row.max() - 0.005 for row, place in zip(scores, places, strict=True))


def test_the_chain_and_its_logits_match_the_reference(drafting, text):
    sequence, anchor, draft = text
    (outcome,) = drafting.grow(drafting.proposal(sequence, anchor, drafting.drafter.depth, max_children=1))
    assert row_errors(drafting.runner.read("drafted", drafting.drafter.block), draft.logits).max() < 0.005
    assert outcome.tokens[0] == anchor and is_the_chain_but_for_a_tie(outcome.tokens[1:], draft)
    assert sequence.cached == 125


def test_a_tree_has_the_likeliest_paths_depth_first(drafting, text):
    sequence, anchor, draft = text
    (outcome,) = drafting.grow(drafting.proposal(sequence, anchor, 30))
    expected, paths = likeliest_paths(draft, drafting.drafter.depth, 34), paths_of(outcome)
    assert outcome.probabilities == pytest.approx(list(expected.values())[:30], rel=0.02)
    # Paths that all but tie may change places at the edge of the budget.
    assert len(set(paths)) == 30 and set(list(expected)[:26]) <= set(paths) <= set(expected)
    for row, path in enumerate(paths):
        below = [other for other in paths if other[: len(path)] == path]
        assert paths[row : row + len(below)] == below


def test_trees_keep_to_their_limits_and_ignore_their_neighbours(drafting, text):
    (sequence, anchor, draft), (other, its_anchor, _) = text, drafting.sequence(20, seed=2)
    (whole,) = drafting.grow(drafting.proposal(sequence, anchor, 12))
    floor = (whole.probabilities[4] + whole.probabilities[5]) / 2
    narrow = drafting.proposal(other, its_anchor, 20, max_children=2, max_depth=3)
    (alone,) = drafting.grow(narrow)
    cut, beside = drafting.grow(drafting.proposal(sequence, anchor, 12, min_probability=floor), narrow)
    assert len(cut.tokens) == 6 and cut.probabilities == whole.probabilities
    assert beside == alone and max(map(len, paths_of(alone))) == 3
    assert max(alone.parents.count(row) for row in range(len(alone.tokens))) == 2
    (seeded,) = drafting.grow(drafting.proposal(sequence, anchor, 12, chain_depth=4))
    assert tuple(draft.chain[:4]) in paths_of(seeded)
    drafting.runner.release(other)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIONS)
def test_the_chain_and_its_logits_match_llama_cpp(tmp_path, kind):
    model = tiny_model(tmp_path, "qwen35", layers=4, hidden_size=288)
    path, tokens = random_drafter(tmp_path / "drafter.gguf", model, kind), list(range(100, 123))
    weights, theirs = open_drafter(path, model), llama_draft(model.path, path, tokens, 77)
    with Target("cpu").runner(network_of(model.header), model, f"draft={path}") as runner:
        runner.load_drafter(weights)
        drafting, sequence = Drafting(runner, weights.drafter, None), runner.new_sequence()
        runner.forward([ScheduledSequence(sequence, tokens)])
        (outcome,) = drafting.grow(drafting.proposal(sequence, 77, weights.drafter.depth, max_children=1))
        logits = runner.read("drafted", weights.drafter.block)
    assert outcome.tokens[1:] == theirs.chain
    # llama.cpp gives DSpark's logits only with the bias added, which the chain has just shown.
    assert kind == "dspark" or row_errors(logits, theirs.logits).max() < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dflash2", "dspark"])
def test_heads_with_quantized_tables_give_the_references_chain(tmp_path, kind):
    model = tiny_model(tmp_path, "qwen35", vocab=VOCAB)
    ranks = {"selector_rank" if kind == "dflash2" else "markov_rank": 256}
    path = random_drafter(tmp_path / "drafter.gguf", model, kind, quant=("Q8_0", "Q4_K", "Q6_K", "Q5_1"), **ranks)
    weights = open_drafter(path, model)
    with Target("cpu").runner(network_of(model.header), model, f"draft={path}") as runner:
        runner.load_drafter(weights)
        drafting = Drafting(runner, weights.drafter, draft_reference(model, weights, gpu_rounding=True))
        # With this text, each token of the chain leads the runner-up by 0.1, which is more than rounding moves it.
        sequence, anchor, draft = drafting.sequence(30, seed=1)
        (outcome,) = drafting.grow(drafting.proposal(sequence, anchor, weights.drafter.depth, max_children=1))
    assert outcome.tokens == [anchor, *draft.chain]
