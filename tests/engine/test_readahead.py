"""A load's pages are faulted in by other threads, a bounded distance ahead of it."""

import mmap
import resource
import threading

import numpy as np
import pytest

from luce.engine.runtime import readahead
from luce.engine.runtime.readahead import read_ahead


@pytest.mark.parametrize("sizes", [[], [0], [1, 0, 5000, 3], [10, 999, 10, 10, 999, 999]])
def test_every_tensor_comes_once_and_in_order(monkeypatch, sizes):
    monkeypatch.setattr(readahead, "WINDOW_BYTES", 100)
    tensors = [(str(index), np.zeros(size, np.uint8)) for index, size in enumerate(sizes)]
    assert [(name, id(data)) for name, data in read_ahead(tensors)] == [(name, id(data)) for name, data in tensors]


@pytest.mark.parametrize(("size", "ahead"), [(10, 10), (50, 2), (1000, 1)])
def test_it_reads_a_window_ahead_and_at_least_one_tensor(monkeypatch, size, ahead):
    monkeypatch.setattr(readahead, "WINDOW_BYTES", 100)
    requested = []

    def tensors():
        for index in range(30):
            requested.append(index)
            yield str(index), np.zeros(size, np.uint8)

    for name, _ in read_ahead(tensors()):
        assert requested[-1] == min(int(name) + ahead, 29)


def page_faults_in_reading(data):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    data[:: mmap.PAGESIZE].max()
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def unmapped_pages(count):
    memory = mmap.mmap(-1, count * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def test_the_loading_thread_takes_no_page_faults():
    assert page_faults_in_reading(unmapped_pages(2500)) >= 2500
    for _, data in read_ahead((name, unmapped_pages(2500)) for name in "abc"):
        assert page_faults_in_reading(data) < 20  # the interpreter may take a few of its own


def test_an_abandoned_load_leaves_no_threads():
    tensors = read_ahead((name, unmapped_pages(2500)) for name in "abc")
    next(tensors)
    assert any(thread.name.startswith("readahead") for thread in threading.enumerate())
    tensors.close()
    assert not any(thread.name.startswith("readahead") for thread in threading.enumerate())
