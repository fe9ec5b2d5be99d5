"""Chooses the entries that fit the disk budget, and writes them. States are large, so only wanted ones are saved."""

from collections.abc import Iterator
from contextlib import suppress

from filelock import Timeout

from luce.engine.prefixes.files import DiskStore
from luce.engine.prefixes.tiers import TieredStorage
from luce.engine.prefixes.tree import Entry, Node

# What a file takes beside its page or state.
HEADER_BYTES = 512
# While another server saves, this one looks for new requests this often.
_LOCK_TIMEOUT_SECONDS = 0.05


def disk_bytes(storage: TieredStorage, files: DiskStore) -> int:
    return sum(storage.size(entry) + HEADER_BYTES for entry in storage.on_disk) + sum(size for _, size in files.orphans)


def save(root: Node, storage: TieredStorage, files: DiskStore, budget: float) -> Iterator[None]:
    """Yields after each file and while it waits for another server, and may be abandoned at any yield."""
    lock = files.lock()
    while True:
        with suppress(Timeout), lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
            yield from _save_locked(root, storage, files, budget)
            return
        yield


def _save_locked(root: Node, storage: TieredStorage, files: DiskStore, budget: float) -> Iterator[None]:
    """The newest texts go first, each from its first page."""
    for entry in files.rescan(storage.on_disk):
        storage.remove_from_disk(entry)
    chosen = _chosen(root, storage, budget)
    spare = sorted(storage.on_disk - chosen.keys(), key=lambda entry: -entry.last_use)
    unwritten = [entry for entry in chosen if not entry.on_disk]
    # Another server of the same build may have written some of these, and they are about to be replaced.
    replaced = {entry.name for entry in unwritten}
    files.orphans = [orphan for orphan in files.orphans if orphan[0].name not in replaced]
    excess = disk_bytes(storage, files) + sum(storage.size(entry) + HEADER_BYTES for entry in unwritten) - budget
    while excess > 0 and files.orphans:
        excess -= files.delete_an_orphan()
    while excess > 0 and spare:
        storage.remove_from_disk(entry := spare.pop())
        excess -= storage.size(entry) + HEADER_BYTES
    for entry in unwritten:
        files.write(entry, storage.bytes_of(entry))
        entry.on_disk = True
        storage.on_disk.add(entry)
        yield


def _chosen(root: Node, storage: TieredStorage, budget: float) -> dict[Entry, None]:
    """Returns an ordered set of entries. A text is chosen whole or not at all."""
    nodes = [node for node in root.subtree() if node.parent]
    if storage.is_recurrent:
        ends = [node.state for node in nodes if node.state and node.state.is_wanted]
    else:
        ends = [node.page for node in nodes if not node.children]
    chosen: dict[Entry, None] = {}
    for end in sorted(ends, key=lambda entry: -entry.last_use):
        entries, node = [end] if end.is_state else [], end.node
        while node.parent and node.page not in chosen:
            entries.append(node.page)
            node = node.parent
        size = sum(storage.size(entry) + HEADER_BYTES for entry in entries)
        if size <= budget:
            budget -= size
            chosen |= dict.fromkeys(reversed(entries))
    return chosen
