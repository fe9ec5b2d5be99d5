"""Speculative decoding with draft trees, for any source of proposals."""

from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.engine.runtime.runner import Outputs, PoolExhausted, Runner, ScheduledSequence, Sequence
from luce.engine.scheduling.constraints import Constraint
from luce.engine.scheduling.decoding import Decoder, DecodeState
from luce.engine.speculation.budget import (
    AcceptanceEstimate,
    StepCosts,
    joint_probabilities,
    split_by_throughput,
    split_evenly,
)
from luce.engine.speculation.clock import step_clock
from luce.engine.speculation.pause import DrafterPause
from luce.engine.speculation.trees import NO_CONTINUATION, Continuation, TreeInput, TreeLimits, TreeResult

# A CPU drafts no deeper than its tree can reach, unless the tree's last node is this probable and it may soon grow.
FULL_DEPTH_PROBABILITY = 0.4


@dataclass(frozen=True)
class DraftProposal:
    """The nodes that a request could have verified, the most probable first.

    In `parents`, 0 is the tree's root and 1 is the first node.
    With a `block` the device has yet to draft the nodes, and `probabilities` is an estimate.
    """

    probabilities: abc.Sequence[float] = ()
    tokens: abc.Sequence[int] = ()
    parents: abc.Sequence[int] = ()
    block: abc.Sequence[int] | None = None


@dataclass(slots=True)
class _Draft:
    """One request's part in a step."""

    state: DecodeState
    sequence: Sequence
    estimate: AcceptanceEstimate
    proposal: DraftProposal = DraftProposal()
    continuation: Continuation = NO_CONTINUATION
    # The probability of the path to each token of the continuation.
    looked_up: abc.Sequence[float] = ()
    # Its share of the step's token budget.
    nodes: int = 0
    # A drafted node that is less probable than this costs more time than it saves.
    min_probability: float = 0.0
    # How many positions at the end of its block are not drafted.
    unused_depth: int = 0

    def expected_probabilities(self) -> list[float]:
        """Returns the acceptance probability of each node that its tree could have, in descending order."""
        calibration = self.estimate.calibration
        proposed = [calibration * each if calibration * each < 1 else 1.0 for each in self.proposal.probabilities]
        return joint_probabilities(proposed, self.looked_up) if self.looked_up else proposed


class Speculator(Decoder, ABC):
    """A subclass only proposes nodes. `depth` is the longest path that it proposes."""

    def __init__(self, runner: Runner, config: Config, depth: int) -> None:
        super().__init__(runner)
        settings, limits = config.ddtree, runner.manifest.limits
        self.settings, self.depth = settings, depth
        self.max_block_tokens = min(limits.tokens, limits.outputs)
        self._max_step_tokens = min(self.max_block_tokens, limits.tree_tokens)
        self.nodes = min(settings.budget or depth, self._max_step_tokens - 1)
        self.width = settings.width if settings.budget else 1
        # For benchmarks: every accepted path has at least this many nodes.
        self.forced_length = 0
        # With a remote drafter, every step drafts in one call and verifies in another.
        self.remote_draft = partial(runner.speculate, verify=False) if runner.drafts_remotely else None
        # A GPU's step costs the tokens that it was launched for. A CPU's costs those that the trees turn out to have.
        # In a model that is split with the CPU, the CPU's layers take most of a step.
        self._pays_per_token = any(each.manifest.backend is Backend.cpu for each in runner.executors)
        self._clock = step_clock(runner)
        self._costs = StepCosts(per_token=self._pays_per_token)
        self._pause = DrafterPause()
        self._was_plain = False
        self._estimates: WeakKeyDictionary[DecodeState, AcceptanceEstimate] = WeakKeyDictionary()

    @abstractmethod
    def propose(self, state: DecodeState, depth: int, estimate: AcceptanceEstimate) -> DraftProposal:
        """Returns at most `self.nodes` nodes, with at most `self.width` children each, and none deeper than `depth`."""

    def look_up(self, state: DecodeState, depth: int) -> Continuation:
        """A subclass that proposes blocks may add a chain of at most `depth` tokens to the drafter's tree."""
        return NO_CONTINUATION

    def step(self, requests: list[tuple[DecodeState, Sequence]]) -> list[list[int]]:
        estimates = [self._estimate_for(state) for state, _ in requests]
        if self._pays_per_token and self._was_plain and self._pause.may_skip_planning:
            self._pause.count_step()
            return super().step(requests)
        drafts = [_Draft(*request, estimate) for request, estimate in zip(requests, estimates, strict=True)]
        self._collect_continuations(drafts)
        if not self._pause.steps:
            self._collect_proposals(drafts)
        self._split_budget(drafts)
        self._was_plain = not any(draft.nodes for draft in drafts)
        began = self._clock()
        if self._was_plain:
            results = [TreeResult(tokens, [], [], []) for tokens in super().step(requests)]
        else:
            trees = [self._tree_for(draft) for draft in drafts]
            results = self._verify(trees, [state.constraint for state, _ in requests])
        self._observe(drafts, results, self._clock() - began)
        return [result.output_tokens for result in results]

    def _estimate_for(self, state: DecodeState) -> AcceptanceEstimate:
        if (estimate := self._estimates.get(state)) is None:
            estimate = self._estimates[state] = AcceptanceEstimate([0.8 / (1 + node / 2) for node in range(self.nodes)])
            self._pause.shorten_for_new_request()
        return estimate

    def _max_depth(self, state: DecodeState) -> int:
        return min(self.depth, _remaining_depth(state))

    def _reserve(self, draft: _Draft, tokens: int) -> bool:
        try:
            self.runner.reserve(draft.sequence, draft.sequence.cached + tokens)
        except PoolExhausted:
            return False
        return True

    def _collect_continuations(self, drafts: list[_Draft]) -> None:
        for draft in drafts:
            depth = min(_remaining_depth(draft.state), self._max_step_tokens - len(drafts))
            continuation = self.look_up(draft.state, depth)
            if continuation.tokens and self._reserve(draft, 1 + len(continuation.tokens)):
                draft.continuation, draft.looked_up = continuation, continuation.path_probabilities()

    def _collect_proposals(self, drafts: list[_Draft]) -> None:
        """A request whose pages or block do not fit gets no proposal. The best estimates get the drafter first."""
        free_block_tokens = self.max_block_tokens
        for draft in sorted(drafts, key=lambda each: -sum(each.estimate.probabilities)):
            depth = self._max_depth(draft.state)
            proposal = self.propose(draft.state, depth, draft.estimate) if depth else draft.proposal
            block_tokens, tree_tokens = len(proposal.block or ()), 1 + len(proposal.probabilities)
            if block_tokens <= free_block_tokens and self._reserve(draft, max(block_tokens, tree_tokens)):
                draft.proposal = proposal
                free_block_tokens -= block_tokens

    def _split_budget(self, drafts: list[_Draft]) -> None:
        max_nodes = max(0, self._max_step_tokens - len(drafts))
        if not self.settings.adaptive:
            counts = split_evenly([draft.expected_probabilities() for draft in drafts], max_nodes)
        elif self._pause.steps:
            self._pause.count_step()
            counts, _ = self._split_among_continuations(drafts, max_nodes)
        elif any(draft.proposal.block for draft in drafts):
            counts = self._split_with_drafter(drafts, max_nodes)
        else:
            expected = [draft.expected_probabilities() for draft in drafts]
            counts, _ = split_by_throughput(expected, max_nodes, self._costs, blocks=False)
        for draft, count in zip(drafts, counts, strict=True):
            draft.nodes = count

    def _split_among_continuations(self, drafts: list[_Draft], max_nodes: int) -> tuple[list[int], float]:
        """Plans a step without the drafter's pass, which is plain decoding if no request has a continuation."""
        if not any(draft.continuation.tokens for draft in drafts):
            return [0] * len(drafts), len(drafts) / self._costs.seconds(len(drafts), 0)
        return split_by_throughput([draft.looked_up for draft in drafts], max_nodes, self._costs, blocks=False)

    def _split_with_drafter(self, drafts: list[_Draft], max_nodes: int) -> list[int]:
        """Skips the drafter's pass if the step is faster without it, as in a long copy or in unpredictable text."""
        expected = [draft.expected_probabilities() for draft in drafts]
        counts, throughput = split_by_throughput(expected, max_nodes, self._costs, blocks=True, allow_plain=False)
        lookup_counts, lookup_throughput = self._split_among_continuations(drafts, max_nodes)
        is_trial = self._pause.steps == 0 and not any(lookup_counts)
        if throughput <= lookup_throughput and not is_trial:
            for draft in drafts:
                draft.proposal = DraftProposal()
            # Losing to a continuation starts no pause, since the drafter is needed as soon as the copy ends.
            if not any(lookup_counts) and self._costs.is_measured(len(drafts), 0):
                self._pause.start(lookup_throughput / throughput - 1)
            return lookup_counts
        self._pause.steps = None
        if self._pays_per_token:
            # The drafter may prune a tree, since it knows this step better than the estimate does.
            # It must not enlarge one: a bucket that only looks cheap would then never run, and never be measured.
            token_seconds = self._costs.seconds_per_token(len(drafts) + sum(counts), sum(map(bool, counts)))
            for draft, count in zip(drafts, counts, strict=True):
                draft.min_probability = max(throughput, lookup_throughput) * token_seconds / draft.estimate.calibration
                if 0 < count < min(self.depth, self.nodes):
                    is_shallow = draft.estimate.probabilities[count - 1] < FULL_DEPTH_PROBABILITY
                    draft.unused_depth = self.depth - count if is_shallow else 0
        return counts

    def _tree_for(self, draft: _Draft) -> TreeInput:
        state, proposal, nodes = draft.state, draft.proposal, draft.nodes
        root = state.tokens[-1]
        given = ScheduledSequence(draft.sequence, [root] * (1 + nodes), range(-1, nodes), Outputs.ALL, state.sampling)
        tree = TreeInput(given, forced_length=self.forced_length, stops=state.stops, continuation=draft.continuation)
        if nodes and proposal.block:
            tree.block = proposal.block[: len(proposal.block) - draft.unused_depth]
            tree.limits = TreeLimits(
                max_depth=min(self._max_depth(state), self.depth - draft.unused_depth),
                max_children=self.width,
                chain_depth=max(self.settings.chain, self.forced_length - 1),
                node_budget=max(self.nodes, nodes),
                min_probability=draft.min_probability,
                noise_weight=self.settings.noise * state.sampling.temperature,
            )
        elif draft.continuation.tokens:
            given.tokens = [root, *draft.continuation.tokens[:nodes]]
            # If another request's block makes the device build the step's trees, it builds this same chain.
            tree.limits = TreeLimits(max_depth=0, max_children=1, chain_depth=0, node_budget=nodes)
        else:
            given.tokens, given.parents = [root, *proposal.tokens[:nodes]], [-1, *proposal.parents[:nodes]]
        return tree

    def _verify(self, trees: list[TreeInput], constraints: list[Constraint | None]) -> list[TreeResult]:
        """A grammar needs a mask for each node, so its trees come to the host between drafting and verification."""
        if not (any(constraints) or self.remote_draft):
            return self.runner.speculate(trees)
        draft = self.remote_draft or partial(self.runner.speculate, verify=False)
        drafted = draft(trees) if any(tree.block for tree in trees) else []
        for tree, built in zip(trees, drafted, strict=False):
            tree.scheduled.tokens, tree.scheduled.parents = built.tokens, built.parents
            tree.block = None
        for tree, constraint in zip(trees, constraints, strict=True):
            if constraint:
                tree.scheduled.masks = constraint.masks(tree.scheduled.tokens, tree.scheduled.parents or ())
        verified = self.runner.speculate(trees)
        if not drafted:
            return verified
        return [built._replace(output_tokens=run.output_tokens) for built, run in zip(drafted, verified, strict=True)]

    def _observe(self, drafts: list[_Draft], results: list[TreeResult], seconds: float) -> None:
        """Updates each request's counts and acceptance estimate, and the cost of a step of this size."""
        blocks = sum(bool(draft.nodes and draft.proposal.block) for draft in drafts)
        tokens = len(drafts)
        for draft, result in zip(drafts, results, strict=True):
            verified = len(result.tokens) - 1 if blocks else draft.nodes
            accepted = len(result.output_tokens) - 1
            tokens += verified if self._pays_per_token else draft.nodes
            draft.state.drafted += verified
            draft.state.accepted += accepted
            if draft.proposal.probabilities:
                _update_estimate(draft, result, verified, accepted)
            elif self._pause.steps is None and not draft.continuation.tokens:
                draft.estimate.idle()
        if self._pays_per_token:
            is_measured = self._costs.is_measured(tokens, blocks) and self._costs.is_measured(len(drafts), 0)
            if blocks and is_measured and self.settings.adaptive:
                steps = sum(len(result.output_tokens) for result in results) / len(drafts)
                self._pause.observe_draft(steps, seconds / self._costs.seconds(len(drafts), 0))
            seconds += self._costs.padding_seconds(tokens, blocks)
        self._costs.observe(tokens, blocks, seconds)


def _remaining_depth(state: DecodeState) -> int:
    """Returns the longest path that the request could still accept. A step samples one token beyond its path."""
    return min(state.max_length - 1, state.max_pass_length or state.max_length) - len(state.tokens)


def _update_estimate(draft: _Draft, result: TreeResult, verified: int, accepted: int) -> None:
    """A tree that is mostly a copy says little about the drafter, and would make it look better than it is."""
    if not draft.nodes:
        draft.estimate.idle()
    elif sum(draft.looked_up) <= sum(draft.proposal.probabilities):
        draft.estimate.observe(result.probabilities or draft.proposal.probabilities, verified, accepted)
