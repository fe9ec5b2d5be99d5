"""Pipeline parallelism: the executors of a model that is split by layers, driven as one.

Every part has the same page and slot numbers, and the caches of its own layers. The last part is the main one.
Each part's link output is copied to the next part's link input between their passes, so no kernel waits for a device.
"""

import threading
from collections import abc
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from luce.build.builder import Build
from luce.engine.experts.offload import PolicyFactory
from luce.engine.experts.slots import ExpertSlots
from luce.engine.runtime.batch import AcceptedPath, Outputs, ScheduledSequence
from luce.engine.runtime.executor import Executor, Weights
from luce.engine.runtime.library import CacheLocation
from luce.engine.speculation.trees import TreeInput, TreeResult, draft_then_verify

Batch = abc.Sequence[ScheduledSequence]


class PartExperts(NamedTuple):
    """An Executor's arguments for expert offload, which differ from part to part."""

    expert_slots: ExpertSlots | None = None
    placement: PolicyFactory | None = None


class SplitExecutor:
    """Opens an Executor for each part of the build, and offers those of an Executor's calls that involve the layers.

    A pass that samples nothing, such as a chunk of a long prompt, returns once the first part has run it.
    The later parts run it during the next calls, at the same time as the first part runs the next chunks.
    Every part sees the passes in order, and any call that needs their results first flushes the pipeline.
    """

    def __init__(self, build: Build, *, pages: int, slots: int, experts: abc.Sequence[PartExperts] = ()) -> None:
        parts: list[Executor] = []
        with ExitStack() as stack:
            for (part, own), offload in zip(build.parts, experts or repeat(PartExperts()), strict=False):
                threads, device = part.config.hardware.compute_units, part.device.index
                executor = Executor(own, pages=pages, slots=slots, threads=threads, device=device, **offload._asdict())
                parts.append(stack.enter_context(executor))
            self.parts, self._upstream, self.main = parts, parts[:-1], parts[-1]
            self._threads = stack.enter_context(ThreadPoolExecutor(len(parts), "luce-part"))
            self._exit_stack = stack.pop_all()
        # The unfinished passes, by the index of the part that runs each next. That part's link input is filled.
        self._in_flight: dict[int, Batch] = {}
        # A thread that copies pages may flush the pipeline.
        self._lock = threading.Lock()
        # Why a pass failed after its call had returned. Its sequences' caches are then wrong, so every call fails.
        self._failure: BaseException | None = None

    def close(self) -> None:
        self._in_flight = {}
        self._exit_stack.close()

    def load(self, weights: Weights) -> None:
        self.flush()
        for part in self.parts:
            part.load(weights)

    def load_tensor(self, name: str, data: NDArray[np.uint8]) -> None:
        """A tensor such as the embedding may be in two parts."""
        self.flush()
        for part in [part for part in self.parts if part.has_tensor(name)] or [self.main]:
            part.load_tensor(name, data)

    def forward(self, batch: Batch) -> list[list[int]]:
        has_results = any(each.outputs is not Outputs.NONE or each.parents is not None for each in batch)
        if has_results and not self._in_flight and not self._failure:
            with self._upstream_running(batch):
                return self.main.forward(batch)
        with self._lock:
            self._advance(batch if has_results else [_snapshot(each) for each in batch])
            return self._finish_passes() if has_results else [[] for _ in batch]

    def forward_layers(
        self, batch: Batch, layers_per_step: abc.Callable[[], int]
    ) -> abc.Generator[None, None, list[list[int]]]:
        """A part's last step also runs the next part's first, since other passes would overwrite the link."""
        self.flush()
        for index, part in enumerate(self._upstream):
            yield from self._flushing(part.forward_layers(_without_outputs(batch), layers_per_step))
            self._send(index, batch)
        return (yield from self._flushing(self.main.forward_layers(batch, layers_per_step)))

    def speculate(self, trees: abc.Sequence[TreeInput], *, verify: bool = True) -> list[TreeResult]:
        """The main part drafts and accepts. So the trees, and then the accepted paths, pass through the host."""
        self.flush()
        draft = partial(self.main.speculate, verify=False)
        return draft_then_verify(trees, draft, self._verify) if verify else draft(trees)

    def commit(self, paths: abc.Sequence[AcceptedPath]) -> None:
        self.flush()
        for part in self.parts:
            part.commit(paths)

    def time_kernels(self, batch: Batch) -> list[float]:
        self.flush()
        milliseconds = []
        for index, part in enumerate(self._upstream):
            milliseconds += part.time_kernels(_without_outputs(batch))
            self._send(index, batch)
        return milliseconds + self.main.time_kernels(batch)

    def read(self, export: str, rows: int, first: int = 0) -> NDArray[np.float32]:
        self.flush()
        return self.main.read(export, rows, first)

    def copy(self, to: CacheLocation, source: CacheLocation, *, is_state: bool) -> None:
        """On the host, the parts' shares of a page or a slot lie one after another."""
        self.flush()
        end = 0
        for part in self.parts:
            start, end = end, end + (part.manifest.sizes.state_slot if is_state else part.manifest.sizes.kv_page)
            if end > start:
                part.copy(*(at if isinstance(at, int) else at[start:end] for at in (to, source)), is_state=is_state)

    def flush(self) -> None:
        if self._in_flight or self._failure:
            with self._lock:
                self._finish_passes()

    def _verify(self, trees: abc.Sequence[TreeInput]) -> list[TreeResult]:
        batch = [tree.scheduled for tree in trees]
        with self._upstream_running(batch):
            results = self.main.speculate(trees)
        paths = [
            (each.sequence, each.sequence.pending, result.path(each))
            for each, result in zip(batch, results, strict=True)
            if each.sequence.pending
        ]
        for part in self._upstream:
            part.commit(paths)
        return results

    @contextmanager
    def _upstream_running(self, batch: Batch) -> abc.Iterator[None]:
        """Starts the pass on all parts but the main one. The host prepares each part's while the one before runs."""
        layers_only = _without_outputs(batch)
        try:
            for index, part in enumerate(self._upstream):
                part.start_forward(layers_only)
                self.parts[index + 1].receive(part, _token_count(batch))
            yield
        finally:
            for part in self._upstream:
                part.wait()

    def _send(self, index: int, batch: Batch) -> None:
        """Hands a finished pass on from part `index` to the next, after which the sender may run another."""
        receiver = self.parts[index + 1]
        receiver.receive(self.parts[index], _token_count(batch))
        receiver.wait()

    def _finish_passes(self) -> list[list[int]]:
        """Returns what the last of the passes sampled."""
        sampled: list[list[int]] = []
        while self._in_flight or self._failure:
            sampled = self._advance(None)
        return sampled

    def _advance(self, entering: Batch | None) -> list[list[int]]:
        """Runs each pass through its next part, all at once. Returns what the main part sampled.

        If the first part refuses the entering batch, the other passes go on.
        """
        if self._failure:
            raise self._failure
        last = len(self._upstream)
        running = self._in_flight | ({} if entering is None else {0: entering})
        futures = {
            index: self._threads.submit(self.parts[index].forward, batch if index == last else _without_outputs(batch))
            for index, batch in running.items()
        }
        try:
            wait(futures.values())
        finally:
            wait(futures.values())  # after Ctrl-C, no part may still be running when its memory is freed
            passed = [index for index in running if index < last and not futures[index].exception()]
            for index in passed:
                self._send(index, running[index])
            self._failure = next(filter(None, (futures[index].exception() for index in self._in_flight)), None)
            self._in_flight = {index + 1: running[index] for index in passed}
        return {index: future.result() for index, future in futures.items()}.get(last, [])

    def _flushing(
        self, steps: abc.Generator[None, None, list[list[int]]]
    ) -> abc.Generator[None, None, list[list[int]]]:
        """Finishes the passes that began between two of the steps, before it takes the next."""
        while True:
            try:
                next(steps)
            except StopIteration as stop:
                sampled: list[list[int]] = stop.value
                return sampled
            yield
            self.flush()


def _token_count(batch: Batch) -> int:
    return sum(len(each.tokens) for each in batch)


def _without_outputs(batch: Batch) -> list[ScheduledSequence]:
    return [replace(each, outputs=Outputs.NONE) for each in batch]


def _snapshot(scheduled: ScheduledSequence) -> ScheduledSequence:
    """The sequence grows before the later parts run the pass."""
    sequence = scheduled.sequence
    frozen = replace(sequence, tokens=copy(sequence.tokens), pages=copy(sequence.pages))
    return replace(scheduled, sequence=frozen, tokens=list(scheduled.tokens))
