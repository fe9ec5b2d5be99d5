"""The prefix cache's disk tier. Each entry is a safetensors file, in a folder that only its owner can read.

A file's name is its node's key, so it is found only for the same build, weights, tokens and images.
A checksum guards the rest.
All servers of one LUCE_HOME share the folder and its budget.
"""

import os
import shutil
import zlib
from array import array
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock, FileLock
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from luce.codegen.plan import PAGE_TOKENS
from luce.engine.images.tokens import PackedTokens
from luce.engine.prefixes.tree import Entry, Node, key_after
from luce.progress import notice
from luce.storage import home, replacing

FORMAT_VERSION = 1
_MALFORMED = (SafetensorError, KeyError, TypeError, ValueError, OverflowError)
_ENTRY_SUFFIXES = (".page", ".state")
# The server saves the tokens of recent replies here too, as one .npz file for each build.
_SUFFIXES = (*_ENTRY_SUFFIXES, ".npz")


class CorruptEntry(Exception):
    """An entry cannot be restored."""


class EvictedEntry(CorruptEntry):
    """An entry is in no tier. Another server may have deleted its file to make room."""


def prefixes_folder() -> Path:
    folder = home() / "prefixes" / f"v{FORMAT_VERSION}"
    with suppress(OSError):  # a full or read-only LUCE_HOME is reported when the cache is saved
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
    return folder


class DiskStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The paths and sizes of the files that this cache does not use, the newest first.
        # They belong to other builds or servers. They count against the budget, and are the first to be deleted.
        self.orphans: list[tuple[Path, int]] = []

    def scan(self, root: Node) -> list[Entry]:
        """Adds to the tree the files that descend from `root`. Returns their entries, the least recently used first."""
        stats, children, damaged = self._stats(), defaultdict(list), []
        for path in [self._folder / name for name in stats if name.endswith(_ENTRY_SUFFIXES)]:
            with suppress(OSError):
                if not (position := _position(path)):
                    damaged.append(stats.pop(path.name))
                    path.unlink()
                elif path.suffix == ".page":
                    children[position[0]].append(position[1])
        if damaged:
            notice(f"Prefix cache: {len(damaged)} of the files in {self._folder} are damaged, and are not used.")
        entries: list[Entry] = []
        for node in root.subtree():
            for child in map(node.child, children[node.key]):
                if (state := Entry(child, is_state=True)).name in stats:
                    child.state = state
                entries += filter(None, (child.page, child.state))
        entries.sort(key=lambda entry: stats[entry.name].st_mtime_ns)
        for entry in entries:
            entry.on_disk = True
        self._set_orphans(stats, entries)
        return entries

    def lock(self) -> BaseFileLock:
        """Returns the lock that a server holds while it saves, so that two never fill the same free space."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # `luce clean` may have removed it
        return FileLock(self._folder / "saving.lock")

    def rescan(self, own: Collection[Entry]) -> list[Entry]:
        """Finds what other servers have written, and returns the entries of `own` that they have deleted.

        The caller holds the lock, so any unfinished file is from a server that was killed.
        """
        for unfinished in self._folder.glob(".partial-*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        stats = self._stats()
        self._set_orphans(stats, own)
        return [entry for entry in own if entry.name not in stats]

    def write(self, entry: Entry, data: NDArray[np.uint8]) -> None:
        node = entry.node
        assert node.parent
        ids, images = PackedTokens.of(node.tokens)
        metadata = {"parent": node.parent.key, "checksum": _checksum(entry, data), "images": " ".join(map(hex, images))}
        with replacing(self._folder / entry.name) as temporary:
            temporary.write_bytes(save({"tokens": np.array(ids, np.int32), "data": data}, metadata))

    def read(self, entry: Entry, size: int) -> NDArray[np.uint8]:
        try:
            with safe_open(self._folder / entry.name, "np") as file:
                data: NDArray[np.uint8] = file.get_tensor("data")
                is_intact = data.nbytes == size and file.metadata()["checksum"] == _checksum(entry, data)
                is_intact &= tuple(_tokens_in(file)) == entry.node.tokens
        except FileNotFoundError as error:
            raise EvictedEntry(entry) from error
        except (OSError, *_MALFORMED) as error:
            raise CorruptEntry(entry) from error
        if not is_intact:
            raise CorruptEntry(entry)
        return data

    def delete(self, entry: Entry) -> None:
        with suppress(OSError):
            (self._folder / entry.name).unlink()

    def delete_an_orphan(self) -> int:
        """Returns the bytes freed."""
        path, size = self.orphans.pop()
        path.unlink(missing_ok=True)
        return size

    def _stats(self) -> dict[str, os.stat_result]:
        stats = {}
        with suppress(OSError):
            for path in self._folder.iterdir():
                with suppress(FileNotFoundError):  # another server may delete a file at any time
                    if path.suffix in _SUFFIXES:
                        stats[path.name] = path.stat()
        return stats

    def _set_orphans(self, stats: dict[str, os.stat_result], own: Collection[Entry]) -> None:
        names = sorted(stats.keys() - {entry.name for entry in own}, key=lambda name: -stats[name].st_mtime_ns)
        self.orphans = [(self._folder / name, stats[name].st_size) for name in names]


def _position(path: Path) -> tuple[str, list[int]] | None:
    """Returns the parent's key and the tokens that a file's header gives, or None if the header is damaged."""
    with suppress(*_MALFORMED), safe_open(path, "np") as file:
        parent, tokens = file.metadata()["parent"], _tokens_in(file)
        if path.stem == key_after(parent, tokens) and 0 < len(tokens) <= PAGE_TOKENS:
            return parent, tokens
    return None


def _tokens_in(file: Any) -> list[int]:
    images = tuple(int(image, 16) for image in file.metadata().get("images", "").split())
    return PackedTokens(array("i", file.get_tensor("tokens").tolist()), images).unpacked()


def _checksum(entry: Entry, data: NDArray[np.uint8]) -> str:
    return str(zlib.crc32(data.data, zlib.crc32(entry.name.encode())))
