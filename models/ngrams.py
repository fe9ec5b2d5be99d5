"""Finds and decodes the table rows of NgramEmbed. The engine and the NumPy reference share these functions."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from luce.models.ops.engram import NgramHash

# The id in a window where there is no token, or one that stands for a given embedding.
NO_TOKEN = -1
# The values of an FP8 row that share a scale.
FP8_BLOCK = 32


def ngram_windows(
    context: Sequence[int], tokens: Sequence[int], size: int, parents: Sequence[int] | None = None
) -> NDArray[np.int64]:
    """Returns each token and its `size - 1` predecessors, nearest first. `parents` makes the tokens a tree."""
    tail = [NO_TOKEN] * (size - 1) + list(context[-(size - 1) :])
    ids = np.array([max(token, NO_TOKEN) for token in (*tail, *tokens)], np.int64)
    previous = np.arange(-1, len(ids) - 1)
    if parents is not None:
        previous[len(tail) :] = len(tail) + np.asarray(parents)
    windows, indices = np.empty((len(tokens), size), np.int64), np.arange(len(tail), len(ids))
    for distance in range(size):
        windows[:, distance], indices = ids[indices], previous[indices]
    return windows


class NgramHasher:
    def __init__(self, hashing: NgramHash) -> None:
        self.window = len(hashing.multipliers)
        # The last entry is that of NO_TOKEN.
        self._classes = np.array([*hashing.token_classes, hashing.pad_class], np.uint64)
        self._multipliers = np.array(hashing.multipliers, np.uint64)
        self._primes = np.array(hashing.primes, np.uint64).reshape(self.window - 1, -1)
        self._offsets = np.array(hashing.offsets, np.int64)

    def rows(self, windows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the row of each window and head. An n-gram reaches back no further than the nearest NO_TOKEN."""
        is_cut_off = np.logical_or.accumulate(windows == NO_TOKEN, axis=1)
        classes = self._classes[np.where(is_cut_off, NO_TOKEN, windows)]
        hashes = np.bitwise_xor.accumulate(classes * self._multipliers, axis=1)[:, 1:]
        rows: NDArray[np.int64] = (hashes[:, :, None] % self._primes).reshape(len(windows), -1).astype(np.int64)
        return rows + self._offsets

    def embed(
        self, windows: NDArray[np.int64], read_rows: Callable[[list[int]], NDArray[np.float32]]
    ) -> NDArray[np.float32]:
        """Returns the rows of each window side by side, or zeros if its own token is NO_TOKEN."""
        embeddings = read_rows(self.rows(windows).ravel().tolist()).reshape(len(windows), -1)
        embeddings[windows[:, 0] == NO_TOKEN] = 0
        return embeddings


def fp8_row_bytes(size: int) -> int:
    return size + size // FP8_BLOCK


def dequantize_fp8_rows(rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    size = rows.shape[1] * FP8_BLOCK // (FP8_BLOCK + 1)
    values = _e4m3_values().take(rows[:, :size]).reshape(len(rows), -1, FP8_BLOCK)
    # An E8M0 scale is the exponent field of an fp32.
    values *= (rows[:, size:, None].astype(np.uint32) << 23).view(np.float32)
    return values.reshape(len(rows), size)


@cache
def _e4m3_values() -> NDArray[np.float32]:
    import ml_dtypes  # It takes most of a second to import.

    return np.asarray(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn), np.float32)
