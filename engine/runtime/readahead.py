"""Faults in a mapped file's tensors on several threads, ahead of the thread that loads them.

One thread's page faults keep a single request in an SSD's queue, which gives a fraction of the disk's bandwidth.
Even for a file in the page cache, the faults are a large part of a load.
"""

import mmap
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

NamedTensor = tuple[str, NDArray[np.uint8]]

# A model may be larger than the page cache, so pages that are read much earlier could be evicted before their use.
WINDOW_BYTES = 256 << 20
# Small chunks keep the threads close together in the file, which spares a hard disk long seeks.
_CHUNK_BYTES = 4 << 20
_THREADS = 4


def read_ahead(tensors: Iterable[NamedTensor]) -> Generator[NamedTensor, None, None]:
    """Yields the tensors in their order, each once its pages are mapped."""
    window: deque[tuple[NamedTensor, list[Future[None]]]] = deque()
    window_bytes = 0

    def pop_oldest() -> NamedTensor:
        nonlocal window_bytes
        (name, data), reads = window.popleft()
        for read in reads:
            read.result()
        window_bytes -= data.nbytes
        return name, data

    with ThreadPoolExecutor(_THREADS, "readahead") as pool:
        for name, data in tensors:
            chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
            window.append(((name, data), [pool.submit(_touch_pages, chunk) for chunk in chunks]))
            window_bytes += data.nbytes
            # The newest tensor stays, however large it is, so that it is read while the others are loaded.
            while window_bytes > WINDOW_BYTES and len(window) > 1:
                yield pop_oldest()
        while window:
            yield pop_oldest()


def _touch_pages(chunk: NDArray[np.uint8]) -> None:
    """Reads a byte of each page. NumPy releases the GIL meanwhile."""
    chunk[:: mmap.PAGESIZE].max()
