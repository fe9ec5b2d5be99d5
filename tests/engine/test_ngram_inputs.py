"""The rows of an Engram table are prefetched from the model's file, and then dequantized."""

import ctypes
import mmap
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from luce.engine.runtime import prefetch
from luce.engine.runtime.ngram_inputs import PrefetchingReader
from luce.engine.runtime.prefetch import IOV_MAX, prefetch_rows
from luce.models.ngrams import fp8_row_bytes
from luce.models.sources.synthetic import random_fp8_rows
from luce.models.tensor import Tensor

ROW_BYTES = fp8_row_bytes(256)


def test_fp8_rows_are_their_codes_times_their_scales():
    rng = np.random.default_rng(0)
    table, stored = Tensor("table.weight", (300, ROW_BYTES), Type.I8), random_fp8_rows(rng, 300, ROW_BYTES)
    codes, exponents = np.split(stored.reshape(300, -1), [256], axis=1)
    floats = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * 2.0 ** (exponents.repeat(32, axis=1) - 127.0)
    rows = rng.integers(300, size=500).tolist()
    reader = PrefetchingReader(SimpleNamespace(data=lambda _: stored))
    np.testing.assert_array_equal(reader.rows(table, rows), floats[rows])


def pages_of(start, length):
    return range(start // mmap.PAGESIZE, (start + length - 1) // mmap.PAGESIZE + 1)


@pytest.mark.parametrize("batching", ["as the system allows", "refused", "absent"])
def test_exactly_the_pages_of_the_rows_are_requested(monkeypatch, tmp_path, batching):
    count = 2 * IOV_MAX + 5
    path = tmp_path / "table"
    with path.open("wb") as file:
        file.truncate(32 + 100 * count * ROW_BYTES)
    table = np.memmap(path, np.uint8, "r", offset=32).reshape(-1, ROW_BYTES)
    rows = np.random.default_rng(0).permutation(len(table))[:count]
    advise_one, advise_batch, accepted = prefetch._libc.madvise, prefetch._process_madvise, []

    def madvise(start, length, advice):
        assert (advice, advise_one(start, length, advice)) == (mmap.MADV_WILLNEED, 0)
        accepted.append((start, length))

    def process_madvise(process, address, ranges, advice, flags):
        result = -1 if batching == "refused" else advise_batch(process, address, ranges, advice, flags)
        if result >= 0:
            accepted.extend(map(tuple, (ctypes.c_size_t * 2 * ranges).from_address(address)))
        return result

    monkeypatch.setattr(prefetch._libc, "madvise", madvise)
    monkeypatch.setattr(
        prefetch, "_process_madvise", None if batching == "absent" else advise_batch and process_madvise
    )
    prefetch_rows(table, np.concatenate([rows, rows[:50]]))
    assert len(accepted) == count
    wanted = {page for row in rows for page in pages_of(table[row].ctypes.data, ROW_BYTES)}
    assert {page for each in accepted for page in pages_of(*each)} == wanted
