"""Sequences, the tokens that a pass computes for each, and the `luce_batch` that describes them to a build."""

from array import array
from collections import abc
from dataclasses import dataclass, field
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from luce.codegen.manifest import Manifest
from luce.codegen.plan import ceil_div
from luce.engine.runtime.library import ADJUSTMENT, BATCH, GIVEN_EMBEDDING, MAX_TREE_TOKENS, SEQUENCE, TOKEN
from luce.engine.runtime.sampling import GREEDY, LogitAdjustments, Sampling

# The log offset of a chain, which its own pass commits.
CHAIN = -1
NO_MASK = -1
_TREE_MASK_BYTES = MAX_TREE_TOKENS // 8
_TOKEN_WORDS = TOKEN.size // 4
_ROPE_OFFSET_WORDS = slice(5, 8)
_NO_IMAGE = range(0)
_CHAIN_PARENTS = tuple(range(-1, MAX_TREE_TOKENS - 1))


@dataclass(frozen=True)
class PendingTree:
    """A token tree that awaits its commit. The tree log holds what the commit needs, from `log_offset` on."""

    tokens: tuple[int, ...]
    parents: tuple[int, ...]
    log_offset: int


@dataclass(eq=False, slots=True)
class Sequence:
    """One text in the KV cache. The KV cache manager may give it a cached prefix; the Runner appends the rest."""

    slot: int
    tokens: list[int] = field(default_factory=list)  # the committed ones
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    pending: PendingTree | None = None
    adjustments: LogitAdjustments | None = None
    # How many of the tokens are not in its pages, and so are not attended to.
    skipped: int = 0
    # M-RoPE adds it to each token's position, since an image takes fewer positions than it has tokens.
    rope_offset: int = 0

    @property
    def cached(self) -> int:
        return len(self.tokens)


class Outputs(Enum):
    """Which of a sequence's scheduled tokens get logits and a sampled token."""

    NONE = "none"
    LAST = "last"
    ALL = "all"


# Looking up an enum's member costs as much as packing a token.
_LAST, _ALL = Outputs.LAST, Outputs.ALL


@dataclass(frozen=True)
class ChainImages:
    """What a pass needs to know of the images in or after a chain. Indices count the chain's tokens."""

    # The embeddings of each run of image tokens, by the index of its first.
    embeddings: abc.Mapping[int, NDArray[np.float32]]
    # [tokens, 3]: what M-RoPE adds for time, height and width, beside the sequence's `rope_offset`.
    rope_offsets: NDArray[np.int32] | None = None
    # The tokens of one whole image, which attend to each other in the layers that are bidirectional.
    bidirectional: range = _NO_IMAGE


@dataclass(slots=True)
class ScheduledSequence:
    """A sequence's tokens in one pass. The pass commits a chain. With `parents` they are a tree, which stays pending.

    A parent is the index of an earlier token, and -1 for the root.
    In a tree, each token's penalties count its own path. In a chain, all tokens get the last token's penalties.
    In a chain, any id up to GIVEN_EMBEDDING is an image token, whose embedding is in `images`.
    """

    sequence: Sequence
    tokens: abc.Sequence[int]
    parents: abc.Sequence[int] | None = None
    outputs: Outputs = Outputs.LAST
    sampling: Sampling = GREEDY
    # Bitmasks of the tokens that may be sampled: one for a chain, or one for each node of a tree.
    masks: NDArray[np.uint32] | None = None
    images: ChainImages | None = None


# A sequence, its pending tree, and the nodes to commit, from the root down.
AcceptedPath = tuple[Sequence, PendingTree, abc.Sequence[int]]


class BatchWriter:
    """Fills one `luce_batch` for pass after pass, in buffers that never move."""

    def __init__(self, manifest: Manifest, *, pages: int, slots: int) -> None:
        self._limits = limits = manifest.limits
        self._tokens, tokens = _buffer(limits.tokens * TOKEN.size)
        self._token_words = self._tokens.cast("i")
        self._chain_template = _linear_tokens(limits.tokens, is_tree=False)
        self._linear_tree_template = _linear_tokens(MAX_TREE_TOKENS, is_tree=True)
        self._indices = memoryview(array("i", range(limits.tokens)))
        self._sequences, sequences = _buffer(slots * SEQUENCE.size)
        outputs_view, outputs = _buffer(limits.tokens * 4)
        pages_view, page_table = _buffer(pages * slots * 4)
        self._outputs, self._pages = outputs_view.cast("i"), pages_view.cast("i")
        self._adjustments, adjustments = _buffer(manifest.vocab * slots * ADJUSTMENT.size)
        self._masks = np.empty((limits.outputs, ceil_div(manifest.vocab, 32)), np.uint32)
        self._addresses = (tokens, sequences, outputs, page_table, adjustments, self._masks.ctypes.data)
        self._batch, self.address = _buffer(BATCH.size)
        sampled, self.sampled_address = _buffer(limits.outputs * 4)
        self._sampled = sampled.cast("i")
        self.output_ranges: list[slice] = []

    @property
    def output_count(self) -> int:
        return self.output_ranges[-1].stop if self.output_ranges else 0

    def write_pass(self, batch: abc.Sequence[ScheduledSequence]) -> None:
        """Each sequence must have its pages by now, and each tree must be its sequence's `pending`."""
        buffer, outputs, pack_token = self._tokens, self._outputs, TOKEN.pack_into
        self.output_ranges = ranges = []
        # How much of each of the batch's arrays is filled.
        first = output = page = adjustment = mask = 0
        for index, scheduled in enumerate(batch):
            sequence, tokens, sampling = scheduled.sequence, scheduled.tokens, scheduled.sampling
            count, cached = len(tokens), len(sequence.tokens)
            tree = None if scheduled.parents is None else sequence.pending
            if first + count > self._limits.tokens:
                raise ValueError(f"a pass takes at most batch.tokens={self._limits.tokens} tokens")
            if tree and tree.parents != _CHAIN_PARENTS[:count]:
                self._write_tree(first, index, cached, tree)
            elif count == 1 and not tree:
                pack_token(buffer, first * TOKEN.size, max(tokens[0], GIVEN_EMBEDDING), cached, index, 0, -1, b"")
            else:
                self._write_chain(first, index, cached, tokens, is_tree=bool(tree))
            image = self._write_images(first, scheduled.images) if scheduled.images else _NO_IMAGE

            first_output = output
            if scheduled.outputs is _LAST:
                outputs[output] = first + count - 1
                output += 1
            elif scheduled.outputs is _ALL:
                output += count
                outputs[first_output:output] = self._indices[first : first + count]
            ranges.append(slice(first_output, output))

            samples = output > first_output
            adjustments = self._write_adjustments(adjustment, scheduled) if samples and sampling.adjusts else 0
            first_mask = NO_MASK
            if samples and scheduled.masks is not None:
                first_mask, mask = mask, mask + len(scheduled.masks)
                self._masks[first_mask:mask] = scheduled.masks
            log_offset, skipped = tree.log_offset if tree else CHAIN, sequence.skipped
            SEQUENCE.pack_into(
                self._sequences, index * SEQUENCE.size,
                first, count, cached - skipped, skipped, sequence.slot, page, log_offset, sequence.rope_offset,
                image.start, image.stop, sampling.packed, adjustment, adjustments, first_mask,
            )  # fmt: skip
            self._pages[page : page + len(sequence.pages)] = sequence.pages
            page += len(sequence.pages)
            first += count
            adjustment += adjustments
        BATCH.pack_into(self._batch, 0, *self._addresses, first, len(batch), output, page, adjustment, mask)

    def write_paths(self, paths: abc.Sequence[AcceptedPath]) -> None:
        """Writes the batch for `luce_commit`."""
        first = page = 0
        for index, (sequence, tree, path) in enumerate(paths):
            cached, skipped = sequence.cached, sequence.skipped
            SEQUENCE.pack_into(
                self._sequences, index * SEQUENCE.size,
                first, len(path), cached - skipped, skipped, sequence.slot, page, tree.log_offset, 0,
                0, 0, GREEDY.packed, 0, 0, NO_MASK,
            )  # fmt: skip
            self._pages[page : page + len(sequence.pages)] = sequence.pages
            page += len(sequence.pages)
            for depth, node in enumerate(path):
                token, parent = tree.tokens[node], tree.parents[node]
                TOKEN.pack_into(self._tokens, first * TOKEN.size, token, cached + depth, index, node, parent, b"")
                first += 1
        BATCH.pack_into(self._batch, 0, *self._addresses, first, len(paths), 0, page, 0, 0)

    def sampled(self) -> list[list[int]]:
        """Returns the tokens that the last pass sampled, for each of its sequences."""
        tokens = self._sampled[: self.output_count].tolist()
        return [tokens[outputs] for outputs in self.output_ranges]

    def _write_chain(self, first: int, index: int, cached: int, tokens: abc.Sequence[int], *, is_tree: bool) -> None:
        """Copies the nodes, parents and tree masks that all chains share, and then writes each other field's column."""
        count, template = len(tokens), self._linear_tree_template if is_tree else self._chain_template
        self._tokens[first * TOKEN.size : (first + count) * TOKEN.size] = template[: count * TOKEN.size]
        words = self._token_words[first * _TOKEN_WORDS : (first + count) * _TOKEN_WORDS]
        words[::_TOKEN_WORDS] = int32_ids(tokens)
        words[1::_TOKEN_WORDS] = array("i", range(cached, cached + count))
        if index:
            words[2::_TOKEN_WORDS] = array("i", [index]) * count

    def _write_images(self, first: int, images: ChainImages) -> range:
        """Returns the nodes that are bidirectional."""
        if images.rope_offsets is not None:
            words = np.frombuffer(self._tokens, np.int32).reshape(-1, _TOKEN_WORDS)
            words[first : first + len(images.rope_offsets), _ROPE_OFFSET_WORDS] = images.rope_offsets
        return images.bidirectional

    def _write_tree(self, first: int, index: int, cached: int, tree: PendingTree) -> None:
        """A node's tree mask has a bit for the node and for each ancestor, so it also gives the node's depth."""
        tree_masks: list[int] = []
        for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
            if not (0 <= parent < node or parent == node - 1):
                raise ValueError(f"node {node} has parent {parent}; a parent is an earlier node, or -1 for node 0")
            tree_mask = 1 << node | (tree_masks[parent] if node else 0)
            tree_masks.append(tree_mask)
            position = cached + tree_mask.bit_count() - 1
            bits = tree_mask.to_bytes(_TREE_MASK_BYTES, "little")
            TOKEN.pack_into(self._tokens, (first + node) * TOKEN.size, token, position, index, node, parent, bits)

    def _write_adjustments(self, first: int, scheduled: ScheduledSequence) -> int:
        """Returns how many entries it wrote."""
        sequence = scheduled.sequence
        if sequence.adjustments is None or sequence.adjustments.sampling is not scheduled.sampling:
            sequence.adjustments = LogitAdjustments(scheduled.sampling)
        # Below a tree's root, the sampler itself counts the tokens of each path.
        new_tokens = scheduled.tokens if scheduled.parents is None else scheduled.tokens[:1]
        table = sequence.adjustments.table(sequence.tokens, new_tokens)
        start = first * ADJUSTMENT.size
        self._adjustments[start : start + len(table)] = table
        return len(table) // ADJUSTMENT.size


def int32_ids(tokens: abc.Sequence[int]) -> "array[int]":
    """An image token's id holds its image's digest (images/tokens.py), and becomes GIVEN_EMBEDDING here."""
    try:
        return array("i", tokens)
    except OverflowError:
        return array("i", [max(token, GIVEN_EMBEDDING) for token in tokens])


def _linear_tokens(count: int, *, is_tree: bool) -> memoryview:
    """Returns `luce_token` structs that each follow the one before, with zeros for the id, position and sequence."""
    masks = (((2 << node) - 1 if is_tree else 0).to_bytes(_TREE_MASK_BYTES, "little") for node in range(count))
    return memoryview(b"".join(TOKEN.pack(0, 0, 0, node, node - 1, mask) for node, mask in enumerate(masks)))


def _buffer(nbytes: int) -> tuple[memoryview, int]:
    """Returns new memory and its address."""
    memory = np.empty(nbytes, np.uint8)
    return memory.data, memory.ctypes.data
