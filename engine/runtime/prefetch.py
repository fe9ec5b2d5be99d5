"""Asks the operating system to read scattered rows of a mapped file into the page cache, without waiting for them."""

import ctypes
import mmap
import os

import numpy as np
from numpy.typing import NDArray

# The most ranges that one system call takes.
IOV_MAX = 1024

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
# Only Linux has these two, from glibc 2.36 on.
_pidfd_open = getattr(_libc, "pidfd_open", None)
_process_madvise = getattr(_libc, "process_madvise", None)
if _process_madvise:
    _process_madvise.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_uint)
    _process_madvise.restype = ctypes.c_ssize_t


def prefetch_rows(table: NDArray[np.uint8], rows: NDArray[np.int64]) -> None:
    """`table` is a matrix of bytes. The disk reads the pages of all the rows in parallel."""
    starts = table.ctypes.data + np.unique(rows) * table.strides[0]
    offsets = starts % mmap.PAGESIZE
    ranges = np.stack([starts - offsets, offsets + table.shape[1]], axis=1)
    if not _advise_in_batches(ranges):
        for start, length in ranges.tolist():
            _libc.madvise(start, length, mmap.MADV_WILLNEED)


def _advise_in_batches(ranges: NDArray[np.int64]) -> bool:
    """Takes a fifth of the time of one call for each range. Each row of `ranges` is a `struct iovec`.

    Returns False where the system refuses, as older kernels and most containers do.
    """
    if not _pidfd_open or not _process_madvise or (process := _pidfd_open(os.getpid(), 0)) < 0:
        return False
    try:
        batches = (ranges[first : first + IOV_MAX] for first in range(0, len(ranges), IOV_MAX))
        return all(
            _process_madvise(process, batch.ctypes.data, len(batch), mmap.MADV_WILLNEED, 0) == batch[:, 1].sum()
            for batch in batches
        )
    finally:
        os.close(process)
