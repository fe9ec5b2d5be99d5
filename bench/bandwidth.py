"""How fast the CPU reads main memory, which no data sheet says for a given set of modules and threads."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# Beyond the caches that a few cores can reach.
BUFFER_BYTES = 512 * 2**20
PASSES = 8


def measure_read_gbs(threads: int) -> float:
    """The best of several passes. NumPy's maximum is vectorised, and releases the interpreter lock."""
    with ThreadPoolExecutor(threads) as pool:
        # Pages that were never written would all read as the same cached page of zeros.
        parts = list(pool.map(lambda _: np.ones(BUFFER_BYTES // 4 // threads, np.int32), range(threads)))
        seconds = []
        for _ in range(PASSES):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - began)
    return sum(part.nbytes for part in parts) / min(seconds) / 1e9
