"""Moves one sequence's pages between the device and host memory.

Keys are stored after RoPE, so attention needs no mask: the page table lists only the resident pages, in order.
A full page never changes, so a background thread copies it to the host once, well before it is evicted.
"""

from array import array
from collections import abc
from concurrent.futures import Executor, Future, wait

import numpy as np

from luce.codegen.plan import PAGE_TOKENS
from luce.engine.images.tokens import PackedTokens
from luce.engine.runtime.runner import Runner, Sequence
from luce.optimizations.kvflash.host_cache import Bytes, OffloadedSequence

# How long a step waits for copies before it lets other requests go first.
_COPY_TIMEOUT_SECONDS = 0.001


class Residency:
    """A page's `index` is its position in the whole text. The first `pinned` pages are never evicted."""

    def __init__(self, runner: Runner, sequence: Sequence, copier: Executor, pinned: int) -> None:
        self._runner, self._sequence, self._copier, self.pinned = runner, sequence, copier, pinned
        self._downloads: list[Future[Bytes]] = []
        self._uploads: list[Future[None]] = []
        self._evicted: set[int] = set()
        # The pages that are resident for their relevance, the best first.
        self.recalled: list[int] = []

    @property
    def full_pages(self) -> int:
        return self._sequence.cached // PAGE_TOKENS

    @property
    def resident(self) -> list[int]:
        """The indices of the full pages on the device."""
        return [index for index in range(self.full_pages) if index not in self._evicted]

    def is_ready(self) -> bool:
        """Returns whether every page in the sequence's table has been uploaded."""
        if self._uploads and _are_done(self._uploads):
            self._uploads.clear()
        return not self._uploads

    def copy_out(self) -> None:
        """Starts to download the full pages that have no host copy. None of them is evicted, so they end the table."""
        evicted, pages = len(self._evicted), self._sequence.pages
        for index in range(len(self._downloads), self.full_pages):
            self._downloads.append(self._copier.submit(self._runner.copy_out, pages[index - evicted], is_state=False))

    def evict(self, count: int, recent_pages: int) -> bool:
        """Frees `count` pages: the oldest, then the least relevant, and only then the last `recent_pages`.

        Returns False, and frees nothing, while their downloads are unfinished.
        """
        self.copy_out()
        resident, recalled = self.resident, set(self.recalled)
        by_age = [index for index in resident[self.pinned : -recent_pages] if index not in recalled]
        victims = [*by_age, *reversed(self.recalled), *resident[self.pinned :][-recent_pages:]][:count]
        if not _are_done([self._downloads[index] for index in victims]):
            return False
        pages = self._sequence.pages
        self._runner.pages.release([pages.pop(resident.index(index)) for index in sorted(victims, reverse=True)])
        self._evicted.update(victims)
        self._sequence.skipped = len(self._evicted) * PAGE_TOKENS
        self.recalled = [index for index in self.recalled if index not in victims]
        return True

    def recall(self, best_first: abc.Sequence[int], recent_pages: int) -> None:
        """Replaces all but the pinned and the last `recent_pages` pages with the best. None may be shared."""
        self.copy_out()
        resident, pages = self.resident, self._sequence.pages
        device_pages = dict(zip(resident, pages, strict=False))
        replaceable = resident[self.pinned : -recent_pages]
        self.recalled = [i for i in best_first if self.pinned <= i < self.full_pages - recent_pages][: len(replaceable)]
        leaving = sorted(set(replaceable) - set(self.recalled))
        for old, new in zip(leaving, sorted(set(self.recalled) - set(resident)), strict=False):
            device_pages[new] = device_pages.pop(old)
            # The copier's one thread works in order, so both pages are downloaded before this upload starts.
            self._copy_in(device_pages[new], self._downloads[new])
        self._evicted = set(range(self.full_pages)) - set(device_pages)
        pages[: len(resident)] = array("i", [device_pages[index] for index in sorted(device_pages)])

    def offloaded(self) -> OffloadedSequence:
        self.copy_out()
        self.await_copies()
        runner, sequence, resident = self._runner, self._sequence, self.resident
        pages = [copy.result() for copy in self._downloads]
        if sequence.cached % PAGE_TOKENS:
            pages.append(runner.copy_out(sequence.pages[len(resident)], is_state=False))
        state = runner.copy_out(sequence.slot, is_state=True)
        ids, images = PackedTokens.of(sequence.tokens)
        return OffloadedSequence(np.array(ids, np.int32), pages, state, resident, self.recalled[:], images)

    def restore(self, text: OffloadedSequence) -> None:
        """Restores a snapshot. The sequence must be empty, and must already have its pages."""
        sequence = self._sequence
        sequence.tokens += PackedTokens(array("i", text.tokens.tobytes()), text.images).unpacked()
        copies = [_finished(page) for page in text.pages]
        self._downloads, self.recalled = copies[: self.full_pages], list(text.recalled)
        self._evicted = set(range(self.full_pages)) - set(text.resident)
        sequence.skipped = len(self._evicted) * PAGE_TOKENS
        self._runner.copy(sequence.slot, text.state, is_state=True)
        for position, index in enumerate([*text.resident, *range(self.full_pages, len(copies))]):
            self._copy_in(sequence.pages[position], copies[index])

    def await_copies(self) -> None:
        """Waits for all copies. Until then, the sequence's pages must not go to another sequence."""
        wait(self._downloads)
        wait(self._uploads)

    def _copy_in(self, number: int, copy: Future[Bytes]) -> None:
        self._uploads.append(self._copier.submit(lambda: self._runner.copy(number, copy.result(), is_state=False)))


def _are_done(futures: abc.Collection[Future[Bytes]] | abc.Collection[Future[None]]) -> bool:
    """Waits briefly for the copies, and returns whether all have ended. It raises the error of one that failed."""
    done, pending = wait(list[Future[object]](futures), _COPY_TIMEOUT_SECONDS)  # type: ignore[arg-type]
    for future in done:
        future.result()
    return not pending


def _finished(page: Bytes) -> Future[Bytes]:
    future: Future[Bytes] = Future()
    future.set_result(page)
    return future
