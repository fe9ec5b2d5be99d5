"""Checks one sublayer in passes of every size, in a batch, and along the accepted paths of trees."""

from collections import abc

import numpy as np

from luce.conf.schema.context import KvConfig
from luce.engine.runtime.runner import Outputs, Runner, ScheduledSequence, Sequence
from luce.engine.speculation.trees import TreeInput
from luce.engine.startup.self_test.acceptance import masks_for_path
from luce.engine.startup.self_test.results import Result, exact, relative_error
from luce.models.graph import Block
from luce.models.ops.engram import NgramEmbed
from luce.models.ops.moe import Route
from luce.models.reference import Reference
from luce.models.reference.functions import Floats
from luce.models.reference.moe import routing_scores

# The first pass is so short that every key counts. The others reach each tiling of a GEMM. Trees follow them all.
PASS_TOKENS = (3, 260, 70, 50, 34, 26, 18, 10, 1)
TREE, PATH = (-1, 0, 0, 2), (0, 2, 3)
# The second sequence of a batch accepts another path, which ends at a node that has a child.
_OTHER_PATH = (0, 2)
# Of this many random tokens, a sublayer with a router is given the quarter whose experts are the clearest.
_CANDIDATE_TOKENS = 96


def check_sublayer(runner: Runner, slots: int, reference: Reference, sublayer: Block) -> abc.Iterator[Result]:
    """`reference` has a network in which that sublayer is isolated."""
    limits = runner.manifest.limits
    max_outputs = min(limits.tokens, limits.outputs)
    max_tree_tokens = min(max_outputs, limits.tree_tokens)
    run = _Run(runner, _input_tokens(reference, sublayer))
    sequences = [runner.new_sequence() for _ in range(min(slots, max_outputs))]
    for count in PASS_TOKENS:
        run.feed(sequences[:1], min(count, limits.tokens))
    run.feed(sequences, min(2, limits.tokens // len(sequences)))
    if with_trees := sequences[: max_tree_tokens // len(TREE)]:
        run.commit_trees(with_trees)
        run.feed(sequences, 1)
        if runner.manifest.speculates:
            yield exact("acceptance", run.accept_trees(with_trees))
            run.feed(sequences, 1)
    yield exact("greedy sampling", run.is_greedy)

    layer = min(tensor.name for tensor in sublayer.weights)
    part = f"{'the experts and their routing' if any(sublayer.find(Route)) else 'the sublayer'} of {layer}"
    for sequence in sequences:
        runner.release(sequence)
        positions, found = zip(*run.logits[sequence], strict=True)
        if any(op.caches(KvConfig().types) or isinstance(op, NgramEmbed) for op in sublayer.ops):
            expected = reference.logits(sequence.tokens, positions)
        else:
            expected = reference.logits([sequence.tokens[position] for position in positions])
        yield Result(part, relative_error(np.array(found), expected))


def _input_tokens(reference: Reference, sublayer: Block) -> list[int]:
    """Returns distinct tokens to feed. For none of them can rounding change which experts a router chooses."""
    network = reference.network
    count = min(_CANDIDATE_TOKENS, network.vocab)
    tokens: list[int] = np.random.default_rng(0).choice(network.vocab, count, replace=False).tolist()
    routes = [route for route in sublayer.find(Route) if route.top_k < route.experts]
    if not routes:
        return tokens
    residual = reference.run(network.embedding, tokens)
    if network.residual_start:  # Mixing equal streams only scales them, and the sublayer's norm undoes that.
        residual = reference.run(network.residual_start, tokens, residual)
    forward = reference.forward(sublayer, tokens, residual)
    margins = np.full(count, np.inf)
    for route in routes:
        descending = -np.sort(-routing_scores(route, forward)[1], axis=1)
        last_chosen, first_refused = descending[:, route.top_k - 1], descending[:, route.top_k]
        margins = np.minimum(margins, (last_chosen - first_refused) / np.abs(last_chosen))
    return [tokens[index] for index in np.argsort(-margins)[: max(count // 4, len(TREE))]]


class _Run:
    """Feeds random tokens, and keeps the logits after each sequence's last token of every call."""

    def __init__(self, runner: Runner, tokens: list[int]) -> None:
        self._runner, self._tokens, self._rng = runner, tokens, np.random.default_rng(0)
        self.logits: dict[Sequence, list[tuple[int, Floats]]] = {}
        self.is_greedy = True

    def feed(self, sequences: list[Sequence], count: int) -> None:
        outputs = Outputs.ALL if count * len(sequences) <= self._runner.manifest.limits.outputs else Outputs.LAST
        batch = [
            ScheduledSequence(each, self._rng.choice(self._tokens, count).tolist(), None, outputs) for each in sequences
        ]
        sampled = self._runner.forward(batch)
        for index, sequence in enumerate(sequences):
            logits = self._keep(sequence, self._runner.executor.sampled_outputs(index)[-1])
            self.is_greedy &= bool(logits[sampled[index][-1] % len(logits)] == logits.max())

    def commit_trees(self, sequences: list[Sequence]) -> None:
        self._runner.forward([self._tree(sequence) for sequence in sequences])
        self._runner.commit([(sequence, PATH) for sequence in sequences])
        for index, sequence in enumerate(sequences):
            self._keep(sequence, index * len(TREE) + PATH[-1])

    def accept_trees(self, sequences: list[Sequence]) -> bool:
        """Runs a step of speculative decoding on given trees. Returns whether it accepted the right paths."""
        trees, expected = [], []
        for sequence, path in zip(sequences, (PATH, _OTHER_PATH), strict=False):
            scheduled = self._tree(sequence)
            scheduled.masks, output_tokens = masks_for_path(scheduled.tokens, TREE, path, self._runner.manifest.vocab)
            trees.append(TreeInput(scheduled))
            expected.append(output_tokens)
        return [result.output_tokens for result in self._runner.speculate(trees)] == expected

    def _tree(self, sequence: Sequence) -> ScheduledSequence:
        tokens = self._rng.choice(self._tokens, len(TREE), replace=False).tolist()
        return ScheduledSequence(sequence, tokens, TREE, Outputs.ALL)

    def _keep(self, sequence: Sequence, output: int) -> Floats:
        logits: Floats = self._runner.read("logits", 1, output)[0]
        self.logits.setdefault(sequence, []).append((sequence.cached - 1, logits))
        return logits
