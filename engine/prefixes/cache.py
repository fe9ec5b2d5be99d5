"""The prefix cache's interface to the scheduler: resume a prompt, snapshot a sequence, and save to disk when idle."""

from collections import Counter, abc
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

from luce.codegen.plan import PAGE_TOKENS
from luce.conf.schema.serve import PrefixCacheConfig
from luce.engine.prefixes import saving
from luce.engine.prefixes.files import CorruptEntry, DiskStore, EvictedEntry
from luce.engine.prefixes.tiers import GB, TieredStorage
from luce.engine.prefixes.tree import Entry, Match, Node, find
from luce.engine.prefixes.write_back import WriteBack
from luce.engine.runtime.library import CacheLocation
from luce.engine.runtime.runner import Runner, Sequence
from luce.progress import notice


class Miss(StrEnum):
    new = "no earlier text has the same prefix"
    diverged = "it diverges from an earlier text there"
    no_snapshot = "the recurrent state has no snapshot at the point where it diverges from an earlier text"
    evicted = "the rest was evicted; raise prefix_cache.ram_gb or prefix_cache.disk_gb"
    damaged = "the file of the next part is damaged"


@dataclass(frozen=True)
class CacheReport:
    bytes: dict[str, int]
    evictions: int
    misses: dict[str, int]


class PrefixCache:
    """`identity` is a hash of all that the entries depend on beside their tokens."""

    def __init__(
        self, runner: Runner, settings: PrefixCacheConfig, identity: str = "", files: DiskStore | None = None
    ) -> None:
        self._runner, self._settings, self._files = runner, settings, files
        self._root, self._storage = Node(identity), TieredStorage(runner, settings, files)
        self.write_back = WriteBack(runner, self._storage)
        self._misses: Counter[str] = Counter()
        if files:
            found = files.scan(self._root)
            self._storage.touch(found)
            self._storage.on_disk.update(found)

    def has_room_for(self, tokens: abc.Sequence[int], spare_pages: int) -> bool:
        """A cached page that a running request already shares needs no allocation."""
        pages, needed = self._runner.pages, self._runner.pages_for(len(tokens)) + spare_pages
        if needed <= pages.free:
            return True
        match = self._find(tokens)
        numbers = [node.page.number for node in match.path[: match.length // PAGE_TOKENS]]
        return pages.has(needed - sum(number is not None and pages.is_shared(number) for number in numbers))

    def resume(self, tokens: list[int], snapshots: abc.Collection[int]) -> tuple[Sequence, list[int]]:
        """Returns a sequence with the longest cached prefix of `tokens`, and the ascending lengths to `snapshot` at."""
        is_damaged = False
        while True:
            match = self._find(tokens)
            try:
                sequence = self._restore(match, tokens, snapshots)
                break
            except CorruptEntry as error:
                self._storage.drop(error.args[0])
                is_damaged |= not isinstance(error, EvictedEntry)
        self._record_miss(match, len(tokens), is_damaged=is_damaged)
        if not self._storage.is_recurrent:
            return sequence, [len(tokens)]
        # Each snapshot splits the prefill into one more pass, so it must save more than that pass costs.
        lengths = [match.length]
        for length in sorted({*snapshots, match.common}):
            if lengths[-1] + self._settings.min_tokens <= length < len(tokens):
                lengths.append(length)
        return sequence, lengths[1:]

    def snapshot(self, sequence: Sequence) -> None:
        """Caches a running sequence. Its state and its partial last page will still change, so they are copied."""
        self._insert(sequence, lambda number, is_state: self._storage.copy_of(number, is_state=is_state))
        self._storage.trim()

    def release(self, sequence: Sequence) -> None:
        """Releases the sequence, and caches its pages and its state without copying them."""
        self._insert(sequence, lambda number, is_state: self._storage.pool(is_state=is_state).share(number))
        self._runner.release(sequence)
        self._storage.trim()

    def save(self) -> abc.Iterator[None]:
        """Writes one file for each step of the iterator. The iterator is valid only until the cache is next used."""
        try:
            if self._files:
                yield from saving.save(self._root, self._storage, self._files, self._settings.disk_gb * GB)
        except OSError as error:
            notice(f"Prefix cache: cannot save ({error}); make room there, or set prefix_cache.disk_gb=0.")

    def report(self) -> CacheReport:
        storage = self._storage
        on_disk = saving.disk_bytes(storage, self._files) if self._files else 0
        sizes = {"device": storage.device_bytes, "ram": storage.ram_bytes, "disk": on_disk}
        return CacheReport(sizes, storage.evictions, dict(self._misses))

    def _find(self, tokens: abc.Sequence[int]) -> Match:
        whole_images = self._runner.manifest.bidirectional_images
        return find(self._root, tokens, is_recurrent=self._storage.is_recurrent, whole_images=whole_images)

    def _restore(self, match: Match, tokens: list[int], snapshots: abc.Collection[int]) -> Sequence:
        runner, storage, state = self._runner, self._storage, match.state
        for passed in match.states:
            passed.uses += passed is state
            passed.is_wanted = passed.uses > 1 or passed.node.end in snapshots
        storage.touch(
            [*(each for each in match.states if each.is_wanted or each is state), *_pages_leaf_first(match.path)]
        )
        slot = state.number if state else None
        sequence = None
        pages: list[int] = []
        try:
            with self._holding_a_slot(slot):
                for index, node in enumerate(match.path):
                    self._add_page(pages, node.page, is_full=(index + 1) * PAGE_TOKENS <= match.length)
            # If no other slot is free, this evicts the snapshot's own slot, which then still holds the state.
            sequence = runner.new_sequence()
            if state and sequence.slot != slot:
                runner.copy(sequence.slot, storage.locate(state), is_state=True)
        except CorruptEntry:
            runner.pages.release(pages)
            if sequence:
                runner.release(sequence)
            raise
        sequence.pages.extend(pages)
        sequence.tokens += tokens[: match.length]
        return sequence

    @contextmanager
    def _holding_a_slot(self, snapshot_slot: int | None) -> abc.Iterator[None]:
        """Keeps the pages from borrowing the last slot. The snapshot's own slot serves, if it is on the device."""
        slots = self._runner.slots
        held = slots.allocate(1) if snapshot_slot is None else [slots.share(snapshot_slot)]
        try:
            yield
        finally:
            slots.release(held)

    def _add_page(self, pages: list[int], entry: Entry, *, is_full: bool) -> None:
        """A full page is shared. The sequence will write to a partial page, so it gets a copy of that."""
        runner, number = self._runner, entry.number
        if is_full and number is not None:
            pages.append(runner.pages.share(number))
            return
        pages += runner.pages.allocate(1)
        if pages[-1] != number:
            runner.copy(pages[-1], self._storage.locate(entry), is_state=False)
        if is_full:
            self._storage.put(entry, runner.pages.share(pages[-1]))

    def _insert(self, sequence: Sequence, location_for: abc.Callable[[int, bool], CacheLocation]) -> None:
        """`location_for(number, is_state)` gives the cache its copy of, or its reference to, a page or a slot."""
        storage, tokens = self._storage, sequence.tokens
        if len(tokens) < self._settings.min_tokens:
            return
        full_pages, rest = divmod(len(tokens), PAGE_TOKENS)
        # These may evict, so they come before the walk down the tree.
        last = [location_for(sequence.pages[full_pages], False)] if rest else []
        state = location_for(sequence.slot, True) if storage.is_recurrent else None
        node, path = self._root, []
        for index, location in enumerate([*map(self._runner.pages.share, sequence.pages[:full_pages]), *last]):
            node = node.child(tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
            storage.put(node.page, location)
            path.append(node)
        if state is not None:
            node.state = node.state or Entry(node, is_state=True)
            node.state.is_wanted = True
            storage.put(node.state, state)
        storage.touch([*filter(None, [node.state]), *_pages_leaf_first(path)])

    def _record_miss(self, match: Match, length: int, *, is_damaged: bool) -> None:
        """Counts and logs why a prompt missed the cache. A prompt that only extends an earlier text is no miss."""
        min_tokens = self._settings.min_tokens
        if length - match.length <= min_tokens:
            return
        if is_damaged:
            miss = Miss.damaged
        elif match.missing in self._storage.dropped:
            miss = Miss.evicted
        elif match.common - match.length >= min_tokens:
            miss = Miss.no_snapshot
        elif match.common < min_tokens:
            miss = Miss.new
        elif match.diverges:
            miss = Miss.diverged
        else:
            return
        self._misses[miss.name] += 1
        if self._settings.log_misses:
            matching = f" ({match.common} match)" if match.common > match.length else ""
            notice(f"Prefix cache: a prompt of {length} tokens resumes after {match.length}{matching}: {miss}.")


def _pages_leaf_first(path: list[Node]) -> list[Entry]:
    return [node.page for node in reversed(path)]
