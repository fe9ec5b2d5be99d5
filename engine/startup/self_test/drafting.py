"""Checks a drafter's logits, the trees that the device builds from them, and whole steps of speculative decoding."""

from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from luce.codegen.program import DRAFTED
from luce.engine.runtime.runner import Outputs, Runner, ScheduledSequence, Sequence
from luce.engine.speculation.trees import TreeInput, TreeLimits, TreeResult
from luce.engine.startup.self_test.acceptance import masks_for_path
from luce.engine.startup.self_test.results import Result, exact, relative_error
from luce.engine.startup.self_test.weights import ExtraWeights
from luce.models.kv_types import as_cached
from luce.models.ops.compressed_attention import RowCache
from luce.models.reference import Reference
from luce.models.reference.functions import Floats

# The first context is so short that every key counts. The second crosses a page, and needs a prefill's kernels.
_CONTEXT_TOKENS = (4, 70)
_TREE_NODES, _TREE_DEPTH = 10, 3
# How far a node's log-probability may be off. Only the heads of DFlash2 and DSpark have an error worth the name.
_LOG_TOLERANCE = 0.25
# Below this, a probability may underflow in fp32.
_MIN_LOG_PROBABILITY = -60.0


class ExpectedDraft(NamedTuple):
    # The reference's logits for the block.
    logits: Floats
    # Maps a path of draft tokens to the log-probabilities of its candidate children.
    # Its second argument is the child that the device ranked first, if any, which settles a near tie.
    children: abc.Callable[[abc.Sequence[int], int | None], abc.Mapping[int, float]]


@dataclass(frozen=True)
class DrafterCase:
    """One configuration of a drafter's weights, with its reference. An optimization's `self_test` hook yields these."""

    weights: ExtraWeights
    # The tokens that follow the anchor in a block.
    masks: abc.Sequence[int]
    depth: int
    # Takes the context, the anchor and the device's logits. Choices such as top-k must be made from the device's.
    expect: abc.Callable[[Reference, abc.Sequence[int], int, Floats], ExpectedDraft]
    # The drafter's cache, if it has a format of its own in place of the usual KV types.
    row_cache: RowCache | None = None


def top_log_probabilities(logits: Floats, count: int) -> dict[int, float]:
    """Returns the log-softmax of the `count` highest logits by their index, best first."""
    threshold = np.partition(logits, -count)[-count]
    above = np.flatnonzero(logits >= threshold)
    best = above[np.argsort(-logits[above], kind="stable")[:count]]
    shifted = logits - logits.max()
    return dict(zip(best.tolist(), (shifted[best] - np.log(np.exp(shifted).sum())).tolist(), strict=True))


def check_drafter(runner: Runner, slots: int, reference: Reference, case: DrafterCase) -> abc.Iterator[Result]:
    """Runs two steps, so that the second drafts from what the first has committed."""
    limits, vocab, block = runner.manifest.limits, runner.manifest.vocab, 1 + len(case.masks)
    max_outputs = min(limits.tokens, limits.outputs)
    count = min(slots, max_outputs // block)
    nodes = min(_TREE_NODES, min(max_outputs, limits.tree_tokens) // max(count, 1) - 1)
    if not count or nodes < 1:
        return  # These limits leave no room for speculation.
    tree_limits = TreeLimits(min(case.depth, _TREE_DEPTH), max_children=nodes, chain_depth=0, node_budget=nodes)
    rng, kv_error = np.random.default_rng(0), _kv_error(reference, case)
    sequences = [runner.new_sequence() for _ in range(count)]
    for sequence, length in zip(sequences, _CONTEXT_TOKENS, strict=False):
        context = rng.integers(vocab, size=min(length, limits.tokens)).tolist()
        runner.forward([ScheduledSequence(sequence, context, outputs=Outputs.NONE)])

    for _ in range(2):
        anchors = rng.integers(vocab, size=count).tolist()
        inputs = [_tree_input(*each, case, tree_limits) for each in zip(sequences, anchors, strict=True)]
        trees = runner.speculate(inputs, verify=False)
        drafted = np.split(runner.read(DRAFTED, count * block), count)
        for sequence, anchor, tree, logits in zip(sequences, anchors, trees, drafted, strict=True):
            yield exact("the drafter", bool(np.isfinite(logits).all()))
            expected = case.expect(reference, sequence.tokens, anchor, logits)
            yield Result("the drafter", max(0.0, relative_error(logits, expected.logits) - kv_error))
            tolerance = _LOG_TOLERANCE + _TREE_DEPTH * kv_error
            yield exact("tree building", _is_right_tree(tree, anchor, tree_limits, expected, tolerance))
        yield from _check_step(runner, reference, inputs, trees)
    for sequence in sequences:
        runner.release(sequence)


def _kv_error(reference: Reference, case: DrafterCase) -> float:
    """Returns the relative error of the KV cache's types.

    A drafter's keys are several GEMMs deep, so the device and the reference may round them to different codes.
    """
    values = np.random.default_rng(0).standard_normal((1, 8, 128), np.float32)
    if case.row_cache:
        stored = case.row_cache.format_for(reference.kv_types)
        return relative_error(stored.round_trip(values), values) if stored else 0.0
    return max((relative_error(as_cached(values, kind), values) for kind in reference.kv_types or ()), default=0.0)


def _tree_input(sequence: Sequence, anchor: int, case: DrafterCase, limits: TreeLimits) -> TreeInput:
    nodes = limits.node_budget
    placeholder = ScheduledSequence(sequence, [anchor] * (1 + nodes), range(-1, nodes), Outputs.ALL)
    return TreeInput(placeholder, [anchor, *case.masks], limits)


def _is_right_tree(tree: TreeResult, anchor: int, limits: TreeLimits, draft: ExpectedDraft, tolerance: float) -> bool:
    """The nodes must have the reported probabilities, and no candidate that was left out may be clearly better."""
    tokens, parents = tree.tokens, tree.parents
    if len(tokens) < 2 or tokens[0] != anchor or not all(0 <= parents[node] < node for node in range(1, len(tokens))):
        return False
    paths: dict[int, tuple[int, ...]] = {0: ()}
    log_probabilities, best_left_out = {0: 0.0}, -np.inf
    for node in range(len(tokens)):
        children = [child for child, parent in enumerate(parents) if parent == node]
        if len(paths[node]) == limits.max_depth:
            if children:
                return False
            continue
        # A chained drafter has candidates only below its best chain, which comes first in depth-first order.
        if not children and len(paths[node]) != node:
            continue
        candidates = dict(draft.children(paths[node], tokens[children[0]] if children else None))
        for child in children:
            if tokens[child] not in candidates:
                return False
            paths[child] = (*paths[node], tokens[child])
            log_probabilities[child] = log_probabilities[node] + candidates.pop(tokens[child])
        best_left_out = max(best_left_out, log_probabilities[node] + max(candidates.values(), default=-np.inf))

    expected = np.maximum(sorted(log_probabilities.values(), reverse=True)[1:], _MIN_LOG_PROBABILITY)
    reported = np.log(np.maximum(tree.probabilities, np.exp(_MIN_LOG_PROBABILITY)))
    cutoff = expected[-1] if len(expected) == limits.node_budget else _MIN_LOG_PROBABILITY
    if len(reported) != len(expected) or best_left_out > cutoff + 2 * tolerance:
        return False
    return bool(np.abs(reported - expected).max() < tolerance)


def _check_step(
    runner: Runner, reference: Reference, inputs: list[TreeInput], trees: list[TreeResult]
) -> abc.Iterator[Result]:
    """Drafts the same trees again in a whole step, in which each accepts the path to its last deepest node."""
    expected, paths = [], []
    for tree_input, tree in zip(inputs, trees, strict=True):
        to_node = [[0]]
        for node, parent in enumerate(tree.parents[1:], 1):
            to_node.append([*to_node[parent], node])
        paths.append(max(reversed(to_node), key=len))
        masks, output_tokens = masks_for_path(tree.tokens, tree.parents, paths[-1], runner.manifest.vocab)
        tree_input.scheduled.masks = masks
        expected.append(tree._replace(output_tokens=output_tokens))
    yield exact("acceptance", runner.speculate(inputs) == expected)
    for index, (tree_input, path) in enumerate(zip(inputs, paths, strict=True)):
        text = tree_input.scheduled.sequence.tokens
        logits = reference.logits(text, range(len(text) - len(path), len(text)))
        yield Result("the verification of a tree", relative_error(np.array(runner.sampled_logits(index)), logits))
