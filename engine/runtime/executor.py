"""A build that is loaded on one device: its weights, and the calls that compute there.

An executor keeps no sequences. Its caller, the Runner, says which pages and slots each call may use.
"""

import mmap
from collections import abc
from contextlib import ExitStack, closing, suppress
from functools import partial
from math import prod
from types import TracebackType
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from luce.build.builder import Build
from luce.codegen.manifest import Manifest
from luce.codegen.program import DRAFTER, EMBEDDINGS, LINK_INPUT, LINK_OUTPUT
from luce.conf.detect.amd import hide_unusable_gpus
from luce.conf.schema.hardware import Backend
from luce.engine.experts.offload import ExpertOffload, PolicyFactory
from luce.engine.experts.peer import PeerModel
from luce.engine.experts.slots import ExpertSlots, expert_slots_within
from luce.engine.runtime.batch import AcceptedPath, BatchWriter, Outputs, ScheduledSequence
from luce.engine.runtime.library import CacheLocation, NativeError, NativeModel
from luce.engine.runtime.ngram_inputs import NgramInputs, PrefetchingReader
from luce.engine.runtime.readahead import read_ahead
from luce.engine.runtime.step import StepWriter
from luce.engine.speculation.trees import TreeInput, TreeResult, draft_then_verify
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.header import Header
from luce.models.network import Network
from luce.models.reference.weights import WeightReader
from luce.progress import bar


class Weights(Protocol):
    """A tensor table, with each tensor's bytes as a GGUF holds them. A ModelFile is one."""

    @property
    def header(self) -> Header: ...

    def data(self, name: str) -> NDArray[np.uint8]: ...


class Executor:
    """Allocates `pages` KV pages and `slots` state slots on a device. `device` is an index among the back end's.

    If the build pools its slots, their pages are numbered after those `pages`.
    `expert_slots` and `placement` apply to a build with expert offload.
    By default such a build gets only an expert cache, into which each pass fetches its experts from the file.
    """

    def __init__(
        self,
        build: Build,
        *,
        pages: int,
        slots: int,
        threads: int = 1,
        device: int = 0,
        expert_slots: ExpertSlots | None = None,
        placement: PolicyFactory | None = None,
    ) -> None:
        self.manifest = manifest = build.manifest
        self._tensor_indices = {tensor.name: index for index, tensor in enumerate(manifest.tensors)}
        self._export_indices = {name: index for index, name in enumerate(manifest.exports)}
        pages += slots * manifest.sizes.slot_pages
        self._batch = BatchWriter(manifest, pages=pages, slots=slots)
        self._draft_blocks = BatchWriter(manifest, pages=pages, slots=slots)
        self._step = StepWriter(slots)
        # These two describe the last call. It was a forward pass if there are no trees.
        self._output_count = 0
        self._trees: list[tuple[ScheduledSequence, TreeResult]] = []
        self.experts: ExpertOffload | None = None
        self._ngrams: NgramInputs | None = None
        self._link_buffer: NDArray[np.float32] | None = None
        if manifest.backend is Backend.hip:
            hide_unusable_gpus()
        with ExitStack() as stack:
            # The main build calls its peer, and may have pinned its memory, so the peer is closed last.
            self._peer = stack.enter_context(closing(PeerModel(manifest, *build.peer))) if build.peer else None
            self._model = NativeModel(build.library, pages=pages, slots=slots, threads=threads, device=device)
            stack.callback(self._model.close)
            if manifest.expert_layers:
                expert_slots = expert_slots or expert_slots_within(manifest, 0, 0)
                self.experts = ExpertOffload(self._model, manifest, expert_slots, placement, self._peer)
                stack.callback(self.experts.close)
            self._exit_stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        self._exit_stack.close()

    def load(self, weights: Weights) -> None:
        """Loads every tensor of the target model that the build uses."""
        self._load(weights, drafter=False)
        if self.manifest.ngram_inputs:
            self.use_ngram_tables(network_of(weights.header), PrefetchingReader(weights))
        if self.experts:
            with bar("Placing experts", len(self.experts.location), unit="experts") as advance:
                self.experts.fill(advance)

    def use_ngram_tables(self, network: Network, reader: WeightReader) -> None:
        """From now on, each pass reads the rows of the network's Engram tables through `reader`."""
        self._ngrams = NgramInputs(network, self.manifest.ngram_inputs, reader)

    def load_drafter(self, weights: Weights) -> None:
        self.set_resident(DRAFTER, True)
        self._load(weights, drafter=True)

    def unload_drafter(self) -> None:
        """Frees the drafter's weights. No pass can run until they are loaded again."""
        self.set_resident(DRAFTER, False)

    def set_resident(self, group: str, resident: bool) -> None:
        """Allocates or frees a weight group's memory. A build may have no weights in the group."""
        if group in self.manifest.weight_groups:
            self._model.set_weights_resident(self.manifest.weight_groups.index(group), resident)

    def has_tensor(self, name: str) -> bool:
        return name in self._tensor_indices

    def load_tensor(self, name: str, data: NDArray[np.uint8]) -> None:
        index = self._tensor_indices[name]
        if self.experts and self._is_offloaded(name):
            if data.nbytes != self.manifest.tensors[index].file_bytes:
                raise ValueError("a tensor's size is not the one that this build was made for")
            self.experts.set_source(index, data)
        else:
            self._model.load_tensor(index, data)
            if self._peer:
                self._peer.load_tensor(name, data)

    def forward(self, batch: abc.Sequence[ScheduledSequence]) -> list[list[int]]:
        """Runs one forward pass, and returns the tokens that it sampled for each sequence."""
        self._write_batch(batch)
        self._write_inputs(batch)
        self._model.forward(self._batch.address, self._batch.sampled_address)
        return self._sampled()

    def start_forward(self, batch: abc.Sequence[ScheduledSequence]) -> None:
        """Starts a pass that has no outputs, for the next part of a split model to `receive`. `wait` must follow."""
        self._write_batch(batch)
        self._write_inputs(batch)
        self._model.start_forward(self._batch.address)

    def wait(self) -> None:
        """Returns once the device has done the work of `start_forward` and `receive`."""
        self._model.wait()

    def forward_layers(
        self, batch: abc.Sequence[ScheduledSequence], layers_per_step: abc.Callable[[], int]
    ) -> abc.Generator[None, None, list[list[int]]]:
        """Runs the same pass as `forward`, a few layers in each step. Other sequences may run between the steps."""
        end = 0
        while True:
            layers = range(end, end := min(end + layers_per_step(), self.manifest.layers))
            self._write_batch(batch)
            if not layers.start:
                self._write_inputs(batch)
            self._model.forward_layers(self._batch.address, layers, self._batch.sampled_address)
            if end == self.manifest.layers:
                return self._sampled()
            yield

    def run_stage(self, stage: str, batch: abc.Sequence[ScheduledSequence] | None) -> None:
        """Runs a stage that the program has added, whose results are its exports. None repeats the last batch."""
        if batch is not None:
            self._write_batch(batch)
        self._model.run_stage(self.manifest.stages.index(stage), self._batch.address)

    def speculate(self, trees: abc.Sequence[TreeInput], *, verify: bool = True) -> list[TreeResult]:
        """Drafts the trees that have a block. With `verify`, also runs every tree and commits its accepted path."""
        if verify and self.manifest.ngram_inputs and any(tree.block for tree in trees):
            # The host must know a tree's tokens to look up their n-grams.
            return draft_then_verify(trees, partial(self.speculate, verify=False), self.speculate)
        batch = [tree.scheduled for tree in trees]
        blocks = [
            ScheduledSequence(tree.scheduled.sequence, tree.block, outputs=Outputs.ALL) for tree in trees if tree.block
        ]
        if blocks:
            self._draft_blocks.write_pass(blocks)
        self._write_batch(batch)
        if verify:
            self._write_ngrams(batch)
        self._step.write(trees, self._draft_blocks.address if blocks else 0, self._batch.address, verify=verify)
        self._model.speculate(self._step.address)
        results = [self._step.result(index) for index in range(len(trees))]
        self._trees = list(zip(batch, results, strict=True))
        self._output_count = _token_count(self._trees)
        return results

    def commit(self, paths: abc.Sequence[AcceptedPath]) -> None:
        self._batch.write_paths(paths)
        self._model.commit(self._batch.address)

    def time_kernels(self, batch: abc.Sequence[ScheduledSequence]) -> list[float]:
        """Runs one forward pass, and returns its milliseconds in each kernel of the manifest."""
        self._write_batch(batch)
        return self._model.time_kernels(self._batch.address, len(self.manifest.kernels))

    def logits(self) -> NDArray[np.float32]:
        """Returns the last call's logits as [outputs, vocab], before bias and penalties."""
        return self.read("logits", self._output_count)

    def sampled_outputs(self, index: int) -> abc.Sequence[int]:
        """Returns the outputs from which the last call sampled tokens for its sequence `index`."""
        if not self._trees:
            return range(self._output_count)[self._batch.output_ranges[index]]
        scheduled, result = self._trees[index]
        first = _token_count(self._trees[:index])
        return [first + node for node in result.path(scheduled)]

    def read(self, export: str, rows: int, first: int = 0) -> NDArray[np.float32]:
        """Returns rows of one of the manifest's exports, as the last call left it."""
        return self._model.read(self._export_indices[export], first, rows, self.manifest.exports[export])

    def read_into(self, export: str, rows: NDArray[np.float32]) -> None:
        """Fills a contiguous array with an export's first rows, which saves a copy where those are large."""
        assert rows.flags.c_contiguous and rows.shape[1] == self.manifest.exports[export]
        self._model.read_into(self._export_indices[export], rows)

    def write(self, export: str, rows: NDArray[np.float32], first: int = 0) -> None:
        """Fills rows of an export that the next pass takes as an input."""
        shaped = np.ascontiguousarray(rows, np.float32).reshape(-1, self.manifest.exports[export])
        self._model.write(self._export_indices[export], shaped, first)

    def flush(self) -> None:
        """Does nothing, since a pass has ended when its call returns. That is not so for a SplitExecutor."""

    def receive(self, sender: "Executor", tokens: int) -> None:
        """Makes the link output of the sender's latest pass, which may still be running, the next pass's input.

        Within one back end, the devices order the copy themselves, and the host does not wait.
        """
        if sender.manifest.backend is self.manifest.backend:
            link = sender._model.describe_link(sender._export_indices[LINK_OUTPUT])
            self._model.receive(self._export_indices[LINK_INPUT], tokens, link)
        else:
            self._receive_through_host(sender, tokens)

    def copy(self, to: CacheLocation, source: CacheLocation, *, is_state: bool) -> None:
        """Copies a state slot, or else a KV page. Another thread may call this during a pass."""
        self._model.copy(to, source, is_state=is_state)

    def clear_slot(self, slot: int) -> None:
        """Zeroes a pooled slot, which is about to hold pages, or to hold a state again."""
        self._model.clear_slot(slot)

    def _receive_through_host(self, sender: "Executor", tokens: int) -> None:
        if self._link_buffer is None:
            shape = (self.manifest.limits.tokens, self.manifest.exports[LINK_INPUT])
            pages = mmap.mmap(-1, prod(shape) * np.dtype(np.float32).itemsize)
            self._link_buffer = np.frombuffer(pages, np.float32).reshape(shape)
            for model in (sender._model, self._model):
                # A system may limit pinned memory, as WSL2 does. The copies are then only slower.
                with suppress(NativeError):
                    model.pin_memory(self._link_buffer)
        rows = self._link_buffer[:tokens]
        sender.read_into(LINK_OUTPUT, rows)
        self.write(LINK_INPUT, rows)

    def _load(self, weights: Weights, *, drafter: bool) -> None:
        names = check_tensors(self.manifest, weights.header, drafter=drafter)
        # Of offloaded experts, only those that get a slot are read, and only when they are placed.
        for name in filter(self._is_offloaded, names):
            self.load_tensor(name, weights.data(name))
        sizes = {name: weights.header.tensors[name].nbytes for name in names if not self._is_offloaded(name)}
        tensors = read_ahead((name, weights.data(name)) for name in sizes)
        with bar("Loading weights", sum(sizes.values()), unit="B") as advance, closing(tensors):
            for name, data in tensors:
                self.load_tensor(name, data)
                advance(sizes[name])

    def _is_offloaded(self, name: str) -> bool:
        return self.manifest.tensors[self._tensor_indices[name]].expert_bytes > 0

    def _write_batch(self, batch: abc.Sequence[ScheduledSequence]) -> None:
        self._batch.write_pass(batch)
        if self.experts:
            self.experts.before_pass()

    def _write_inputs(self, batch: abc.Sequence[ScheduledSequence]) -> None:
        """Only a build that starts with the model's embedding takes the images' embeddings."""
        self._write_ngrams(batch)
        first = 0
        for scheduled in batch:
            if scheduled.images and EMBEDDINGS in self._export_indices:
                for index, embeddings in scheduled.images.embeddings.items():
                    self.write(EMBEDDINGS, embeddings, first + index)
            first += len(scheduled.tokens)

    def _write_ngrams(self, batch: abc.Sequence[ScheduledSequence]) -> None:
        if self._ngrams:
            for name, rows in self._ngrams.of(batch):
                self.write(name, rows)

    def _sampled(self) -> list[list[int]]:
        self._output_count, self._trees = self._batch.output_count, []
        return self._batch.sampled()


def check_tensors(manifest: Manifest, header: Header, *, drafter: bool = False) -> list[str]:
    """Returns the model's tensor names, or the drafter's. Raises unless each has the build's shape and type."""
    entries = [entry for entry in manifest.tensors if entry.drafter == drafter]
    for wanted in entries:
        tensor = header.tensors.get(wanted.name)
        if tensor is None or (tensor.shape, tensor.type.name) != (wanted.shape, wanted.type):
            found = f"{tensor.type.name} {tensor.shape}" if tensor else "missing"
            raise LuceError(
                f"tensor {wanted.name!r} is {found} in the weights but {wanted.type} {wanted.shape} in the build; "
                "run `luce build` with model= set to this file"
            )
    return [entry.name for entry in entries]


def _token_count(trees: abc.Iterable[tuple[ScheduledSequence, TreeResult]]) -> int:
    return sum(len(result.tokens or scheduled.tokens) for scheduled, result in trees)
