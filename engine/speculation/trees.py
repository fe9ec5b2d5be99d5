"""The input and the result of one sequence's draft tree in a step of speculative decoding."""

from collections import abc
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from luce.engine.runtime.batch import ScheduledSequence


class TreeLimits(NamedTuple):
    """The limits of a tree that is built on the device. `luce_tree` in luce.h documents each field."""

    max_depth: int
    max_children: int
    chain_depth: int
    node_budget: int
    min_probability: float = 0.0
    noise_weight: float = 0.0


class Continuation(NamedTuple):
    """The chain of tokens that prompt lookup predicts after a tree's root."""

    tokens: abc.Sequence[int]
    # The probability of each token, given that those before it were accepted.
    probabilities: abc.Sequence[float]

    def path_probabilities(self) -> list[float]:
        return list(accumulate(self.probabilities, mul))


NO_CONTINUATION = Continuation((), ())


@dataclass(slots=True)
class TreeInput:
    """A tree to verify.

    With a `block` of input tokens for the drafter, the device builds the tree.
    Of the scheduled tokens, only the root and their number then matter.
    """

    scheduled: ScheduledSequence
    block: abc.Sequence[int] | None = None
    limits: TreeLimits = TreeLimits(0, 0, 0, 0)  # noqa: RUF009 (immutable)
    # For benchmarks: the accepted path has at least this many nodes, whatever is sampled.
    forced_length: int = 0
    # The accepted path ends before any of these stop tokens. The device knows only the first MAX_STOPS.
    stops: abc.Sequence[int] = ()
    # If any tree of the step has a block, the device merges this chain into the tree that it builds.
    continuation: Continuation = NO_CONTINUATION


class TreeResult(NamedTuple):
    # The token that was sampled after each node of the accepted path.
    output_tokens: list[int]
    # The other fields describe a tree that the device built, and are empty for a given tree.
    tokens: list[int]
    parents: list[int]
    # The draft probability of each node below the root, in the order found. It includes nodes that were not kept.
    probabilities: list[float]

    def path(self, scheduled: ScheduledSequence) -> list[int]:
        """Returns the accepted nodes of the tree that the device built, or else of the scheduled tree."""
        parents, tokens = self.parents or scheduled.parents or (), self.tokens or scheduled.tokens
        nodes = list(zip(parents, tokens, strict=True))
        path = [0]
        for token in self.output_tokens[:-1]:
            path.append(nodes.index((path[-1], token)))
        return path


Speculate = abc.Callable[[abc.Sequence[TreeInput]], list[TreeResult]]


def draft_then_verify(trees: abc.Sequence[TreeInput], draft: Speculate, verify: Speculate) -> list[TreeResult]:
    """Runs a step in two calls, so that `verify` is given the tokens of every tree."""
    if not any(tree.block for tree in trees):
        return verify(trees)
    drafted = draft(trees)
    verified = verify([_as_given(tree, built) for tree, built in zip(trees, drafted, strict=True)])
    return [built._replace(output_tokens=run.output_tokens) for built, run in zip(drafted, verified, strict=True)]


def _as_given(tree: TreeInput, built: TreeResult) -> TreeInput:
    """Puts the tree that the device built in place of the scheduled one, which only reserved room for it."""
    sequence = tree.scheduled.sequence
    assert sequence.pending
    sequence.pending = replace(sequence.pending, tokens=tuple(built.tokens), parents=tuple(built.parents))
    return replace(tree, scheduled=replace(tree.scheduled, tokens=built.tokens, parents=built.parents), block=None)
