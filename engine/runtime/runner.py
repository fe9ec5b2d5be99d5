"""The one owner of a model's sequences, KV pages and state slots. Executors do the computing."""

from collections import abc
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import NDArray

from luce.build.builder import Build
from luce.codegen.plan import ceil_div
from luce.engine.experts.offload import PolicyFactory
from luce.engine.experts.slots import ExpertSlots
from luce.engine.runtime.batch import AcceptedPath, Outputs, PendingTree, ScheduledSequence, Sequence
from luce.engine.runtime.executor import Executor, Weights, check_tensors
from luce.engine.runtime.library import CacheLocation
from luce.engine.runtime.page_pool import PagePool, SlotPool
from luce.engine.runtime.pool import Pool, PoolExhausted
from luce.engine.runtime.remote_drafter import CommittedTokens, RemoteDrafter
from luce.engine.runtime.sampling import Sampling
from luce.engine.runtime.split_executor import PartExperts, SplitExecutor
from luce.engine.speculation.trees import TreeInput, TreeResult
from luce.models.gguf.header import Header
from luce.models.network import Network
from luce.models.reference.weights import WeightReader

__all__ = ["Outputs", "PoolExhausted", "Runner", "Sampling", "ScheduledSequence", "Sequence", "Weights"]


class Runner:
    """Opens the target model's Executor, which explains `threads`, `device`, `expert_slots` and `placement`.

    With `weights=None` nothing is loaded yet. `load` and `load_tensor` fill or replace tensors at any time.
    `draft_executor` holds a drafter on another device, with the same page and slot numbers. The runner closes it.
    If the build pools its slots, a sequence may also use the pages of the slots that no other sequence has.
    The parts of a split build name their own devices and threads, and take `part_experts` for expert offload.
    """

    def __init__(
        self,
        build: Build,
        weights: Weights | None,
        *,
        pages: int,
        slots: int,
        threads: int = 1,
        device: int = 0,
        expert_slots: ExpertSlots | None = None,
        placement: PolicyFactory | None = None,
        draft_executor: Executor | None = None,
        part_experts: abc.Sequence[PartExperts] = (),
    ) -> None:
        self.manifest = build.manifest
        self._page_tokens = build.manifest.limits.page_tokens
        self._sequences: set[Sequence] = set()
        self.weights: Weights | None = None  # the target's, once they are loaded
        with ExitStack() as stack:
            if draft_executor:
                stack.enter_context(draft_executor)
            if weights is not None:
                check_tensors(build.manifest, weights.header)  # before any device memory is allocated
            # What runs the layers. `executor` has the LM head, so in a split model it is the last part's.
            self._layers: Executor | SplitExecutor
            if build.parts:
                self._layers = split = SplitExecutor(build, pages=pages, slots=slots, experts=part_experts)
                self.executors = split.parts
            else:
                self._layers = Executor(
                    build,
                    pages=pages,
                    slots=slots,
                    threads=threads,
                    device=device,
                    expert_slots=expert_slots,
                    placement=placement,
                )
                self.executors = [self._layers]
            stack.callback(self._layers.close)
            self.executor = self.executors[-1]
            self.pages, self.slots = _pools(self.executor, pages, slots)
            self.experts = next((each.experts for each in reversed(self.executors) if each.experts), None)
            # The executor that holds the drafter's weights.
            self.draft_executor = draft_executor or self.executor
            self.remote_drafter = RemoteDrafter(self.executor, draft_executor) if draft_executor else None
            if weights is not None:
                self.load(weights)
            self._executors = stack.pop_all()
        # Holds what uses the executors, and so must be closed before them.
        self.exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        with self._executors:
            self.exit_stack.close()

    @property
    def header(self) -> Header | None:
        return self.weights.header if self.weights else None

    @property
    def drafts_remotely(self) -> bool:
        return self.draft_executor is not self.executor

    def load(self, weights: Weights) -> None:
        self._layers.load(weights)
        self.weights = weights

    def load_tensor(self, name: str, data: NDArray[np.uint8]) -> None:
        self._layers.load_tensor(name, data)

    def use_ngram_tables(self, network: Network, reader: WeightReader) -> None:
        for executor in self.executors:
            executor.use_ngram_tables(network, reader)

    def load_drafter(self, weights: Weights) -> None:
        self.draft_executor.load_drafter(weights)

    def unload_drafter(self) -> None:
        self.draft_executor.unload_drafter()

    def new_sequence(self) -> Sequence:
        sequence = Sequence(self.slots.allocate(1)[0])
        self._sequences.add(sequence)
        return sequence

    def release(self, sequence: Sequence) -> None:
        self._layers.flush()
        self._sequences.remove(sequence)
        self.pages.release(sequence.pages)
        self.slots.release([sequence.slot])

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self._page_tokens)

    def reserve(self, sequence: Sequence, tokens: int) -> None:
        """Gives the sequence pages for a length of `tokens`, or raises PoolExhausted. A pass does this by itself."""
        tokens -= sequence.skipped
        if tokens > len(sequence.pages) * self._page_tokens:
            sequence.pages.extend(self.pages.allocate(self.pages_for(tokens) - len(sequence.pages)))

    def forward(self, batch: abc.Sequence[ScheduledSequence]) -> list[list[int]]:
        """Runs one pass, and returns each sequence's sampled tokens. A sequence's earlier pending tree is dropped."""
        try:
            self._allocate(batch)
            sampled = self._layers.forward(batch)
        except BaseException:
            _drop_trees(batch)
            raise
        self._append_chains(batch)
        return sampled

    def forward_layers(
        self, batch: abc.Sequence[ScheduledSequence], layers_per_step: abc.Callable[[], int]
    ) -> abc.Generator[None, None, list[list[int]]]:
        """Runs a pass of chains as `forward` does, but a few layers in each step of the generator.

        Other sequences may run between the steps, but no second pass of this kind.
        A pass that is abandoned spoils its sequences' state.
        """
        self._allocate(batch)
        sampled = yield from self._layers.forward_layers(batch, layers_per_step)
        self._append_chains(batch)
        return sampled

    def speculate(self, trees: abc.Sequence[TreeInput], *, verify: bool = True) -> list[TreeResult]:
        """Drafts the trees, verifies them and commits the accepted paths, in one call on the target's device.

        Without `verify` it only drafts, and does so on the draft executor.
        """
        batch = [tree.scheduled for tree in trees]
        try:
            self._allocate(batch)
            for tree in trees:
                if tree.block:
                    self.reserve(tree.scheduled.sequence, tree.scheduled.sequence.cached + len(tree.block))
            if self.drafts_remotely and not verify:
                return self.draft_executor.speculate([_with_seed_only(tree) for tree in trees], verify=False)
            results = self._layers.speculate(trees, verify=verify)
        finally:
            _drop_trees(batch)
        if verify:
            committed = []
            for index, (scheduled, result) in enumerate(zip(batch, results, strict=True)):
                # The last output token has been sampled, but has not been through the model.
                tokens = [scheduled.tokens[0], *result.output_tokens[:-1]]
                rows = self.executor.sampled_outputs(index) if self.remote_drafter else ()
                committed.append(CommittedTokens(scheduled.sequence, tokens, rows))
            self._append(committed)
        return results

    def commit(self, paths: abc.Sequence[tuple[Sequence, abc.Sequence[int]]]) -> None:
        """Ends each sequence's pending tree, and keeps the nodes of a path from its root. An empty path keeps none."""
        assert not self.remote_drafter, "a remote drafter needs the path's features, which only `speculate` still has"
        self._require_open([sequence for sequence, _ in paths])
        accepted: list[AcceptedPath] = []
        for sequence, path in paths:
            tree = sequence.pending
            if tree is None:
                raise ValueError("the sequence has no pending tree")
            edges = pairwise([-1, *path])
            if not all(0 <= node < len(tree.parents) and tree.parents[node] == parent for parent, node in edges):
                raise ValueError(f"{list(path)} is not a path from the tree's root")
            if len(path):
                accepted.append((sequence, tree, path))
        if accepted:
            self._layers.commit(accepted)
        for sequence, tree, path in accepted:
            sequence.tokens += [tree.tokens[node] for node in path]
        for sequence, _ in paths:
            sequence.pending = None

    def time_kernels(self, batch: abc.Sequence[ScheduledSequence]) -> list[float]:
        """Returns a pass's milliseconds in each kernel. The sequences keep their length, but their state is spoiled."""
        try:
            self._allocate(batch)
            return self._layers.time_kernels(batch)
        finally:
            _drop_trees(batch)

    def logits(self) -> NDArray[np.float32]:
        return self.executor.logits()

    def sampled_logits(self, index: int) -> list[NDArray[np.float32]]:
        """Returns the logits from which the last call sampled each token for its sequence `index`."""
        return [self.read("logits", 1, output)[0] for output in self.executor.sampled_outputs(index)]

    def read(self, export: str, rows: int, first: int = 0) -> NDArray[np.float32]:
        return self._layers.read(export, rows, first)

    def write(self, export: str, rows: NDArray[np.float32]) -> None:
        self.executor.write(export, rows)

    def copy_bytes(self, *, is_state: bool) -> int:
        """Returns the size on the host of a state slot, or else of a page. A remote drafter's part comes last."""
        if is_state:
            drafter = self.draft_executor.manifest.sizes.state_slot if self.drafts_remotely else 0
            return self.manifest.sizes.state_slot + drafter
        return self.manifest.sizes.kv_page + (self.remote_drafter.page_bytes if self.remote_drafter else 0)

    def copy(self, to: CacheLocation, source: CacheLocation, *, is_state: bool) -> None:
        """Copies a state slot, or else a page, on every executor."""
        size = self.copy_bytes(is_state=is_state)
        if any(not isinstance(location, int) and location.nbytes != size for location in (to, source)):
            raise ValueError(f"a copy on the host must have {size} bytes")
        self._layers.copy(to, source, is_state=is_state)
        offset = self.manifest.sizes.state_slot if is_state else self.manifest.sizes.kv_page
        to, source = (at if isinstance(at, int) else at[offset:] for at in (to, source))
        if is_state and offset < size:
            self.draft_executor.copy(to, source, is_state=True)
        elif self.remote_drafter and not is_state:
            self.remote_drafter.copy_page(to, source)

    def copy_out(self, number: int, *, is_state: bool) -> NDArray[np.uint8]:
        """Returns a host copy of a state slot, or else of a page."""
        # Unlike np.zeros, this takes the page faults now, and so keeps them out of the driver's copy.
        data = np.full(self.copy_bytes(is_state=is_state), 0, np.uint8)
        self.copy(data, number, is_state=is_state)
        return data

    def _allocate(self, batch: abc.Sequence[ScheduledSequence]) -> None:
        """Gives each sequence its pages, and each tree its range of the tree log."""
        self._require_open([scheduled.sequence for scheduled in batch])
        _drop_trees(batch)
        for scheduled in batch:
            sequence, tokens = scheduled.sequence, scheduled.tokens
            self.reserve(sequence, len(sequence.tokens) + len(tokens))
            if scheduled.parents is not None:
                sequence.pending = PendingTree(tuple(tokens), tuple(scheduled.parents), self._log_offset(len(tokens)))

    def _append_chains(self, batch: abc.Sequence[ScheduledSequence]) -> None:
        end, committed = 0, []
        for scheduled in batch:
            start, end = end, end + len(scheduled.tokens)
            if scheduled.parents is None:
                committed.append(CommittedTokens(scheduled.sequence, scheduled.tokens, range(start, end)))
        self._append(committed)

    def _append(self, committed: abc.Sequence[CommittedTokens]) -> None:
        if self.remote_drafter and committed:
            self._layers.flush()
            self.remote_drafter.follow(committed)
        for sequence, tokens, _ in committed:
            sequence.tokens += tokens

    def _require_open(self, sequences: list[Sequence]) -> None:
        if len(self._sequences.intersection(sequences)) != len(sequences):
            raise ValueError("a sequence is given twice, has been released, or belongs to another runner")

    def _log_offset(self, count: int) -> int:
        """Returns the first gap in the tree log that holds `count` tokens."""
        pending = [sequence.pending for sequence in self._sequences if sequence.pending]
        start, capacity = 0, self.manifest.limits.tree_tokens
        for offset, length in sorted((tree.log_offset, len(tree.tokens)) for tree in pending):
            if offset - start >= count:
                break
            start = offset + length
        if start + count > capacity:
            raise PoolExhausted(f"the pending trees need more than batch.tree_tokens={capacity} tokens")
        return start


def _pools(executor: Executor, pages: int, slots: int) -> tuple[Pool, Pool]:
    slot_pages = executor.manifest.sizes.slot_pages
    if not slot_pages:
        return Pool(pages, "pages"), Pool(slots, "state slots")
    slot_pool = SlotPool(slots)
    return PagePool(pages, slot_pool, slot_pages, executor.clear_slot), slot_pool


def _with_seed_only(tree: TreeInput) -> TreeInput:
    """Drafting needs the sampler's noise, but none of its bias and penalties."""
    return replace(tree, scheduled=replace(tree.scheduled, sampling=Sampling(tree.scheduled.sampling.seed)))


def _drop_trees(batch: abc.Iterable[ScheduledSequence]) -> None:
    for scheduled in batch:
        scheduled.sequence.pending = None
