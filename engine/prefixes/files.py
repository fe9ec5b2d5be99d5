"""Pieces of the tree on disk: a safetensors file each, which only its owner can read.

A file's name is its node's key, so it is found only for the same build, weights and tokens. A checksum guards the rest.
"""

import shutil
import zlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from luce.codegen.plan import PAGE_TOKENS
from luce.engine.prefixes.tree import Node, Piece, key_after
from luce.storage import home, replacing

FORMAT_VERSION = 1
_UNREADABLE = (OSError, SafetensorError, KeyError, TypeError, ValueError)


class Damaged(Exception):
    """A piece is no longer where it was, or no longer what it was."""


def prefixes_folder() -> Path:
    folder = home() / "prefixes" / f"v{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


class Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Of other builds, or of no use. They share the budget, and go first, the oldest at the end of the list.
        self.strays: list[tuple[Path, int]] = []

    def grow(self, root: Node) -> list[Piece]:
        """Hangs the files that continue the root on it. Returns their pieces, the least recently used first."""
        for unfinished in self._folder.glob(".partial-*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        stats, children = {}, defaultdict(list)
        for path in (*self._folder.glob("*.page"), *self._folder.glob("*.state")):
            with suppress(*_UNREADABLE):
                stats[path.name] = path.stat()
                with safe_open(path, "np") as file:
                    parent, tokens = file.metadata()["parent"], file.get_tensor("tokens").tolist()
                if path.name == f"{key_after(parent, tokens)}.page" and 0 < len(tokens) <= PAGE_TOKENS:
                    children[parent].append(tokens)
        pieces: list[Piece] = []
        for node in root.subtree():
            for child in map(node.child, children[node.key]):
                if (state := Piece(child, is_state=True)).name in stats:
                    child.state = state
                pieces += filter(None, (child.page, child.state))
        pieces.sort(key=lambda piece: stats[piece.name].st_mtime_ns)
        for piece in pieces:
            piece.is_filed = True
            del stats[piece.name]
        newest_first = sorted(stats.items(), key=lambda item: -item[1].st_mtime_ns)
        self.strays = [(self._folder / name, stat.st_size) for name, stat in newest_first]
        return pieces

    def write(self, piece: Piece, data: NDArray[np.uint8]) -> None:
        node = piece.node
        assert node.parent
        metadata = {"parent": node.parent.key, "checksum": _checksum(piece, data)}
        with replacing(self._folder / piece.name) as temporary:
            try:
                save_file({"tokens": np.array(node.tokens, np.int32), "data": data}, temporary, metadata)
            except SafetensorError as error:
                raise OSError(str(error)) from error

    def read(self, piece: Piece, size: int) -> NDArray[np.uint8]:
        try:
            with safe_open(self._folder / piece.name, "np") as file:
                data: NDArray[np.uint8] = file.get_tensor("data")
                is_whole = data.nbytes == size and file.metadata()["checksum"] == _checksum(piece, data)
                is_whole &= tuple(file.get_tensor("tokens").tolist()) == piece.node.tokens
        except _UNREADABLE as error:
            raise Damaged(piece) from error
        if not is_whole:
            raise Damaged(piece)
        return data

    def delete(self, piece: Piece) -> None:
        with suppress(OSError):
            (self._folder / piece.name).unlink()

    def delete_a_stray(self) -> int:
        """Returns the bytes freed."""
        path, size = self.strays.pop()
        path.unlink(missing_ok=True)
        return size


def _checksum(piece: Piece, data: NDArray[np.uint8]) -> str:
    return str(zlib.crc32(data.data, zlib.crc32(piece.name.encode())))
