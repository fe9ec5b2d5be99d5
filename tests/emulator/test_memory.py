from pathlib import Path

import pytest

POISON = 0x7FFF7FFF


def test_allocations_and_each_blocks_shared_memory_start_as_poison(gpu):
    assert gpu.run("nothing", [5], unwritten=2) == [5, POISON, POISON]
    assert gpu.run("read_then_write_shared", [0] * 4, blocks=4) == [POISON] * 4


@pytest.mark.parametrize(
    ("kernel", "word", "message"),
    [
        ("read_global", 16, "byte 64, outside the 64 bytes of an allocation"),
        ("read_global", -100_000, "byte -400000, outside the 64 bytes of an allocation"),
        ("write_global", -1, "a write outside the 64 bytes of an allocation"),
        ("write_shared", 128, "byte 512, outside the 512 bytes of shared memory"),
        ("write_shared", -1, "wrote outside its 512 bytes of shared memory"),
        ("read_wide", 2, "misaligned load or store"),
        ("copy_to", 1, "cp.async has a misaligned address"),
        ("copy_from", 1, "cp.async has a misaligned address"),
        ("copy_to", 128, "cp.async has an address outside the block's shared memory"),
        ("copy_from", 16, "byte 64, outside the 64 bytes of an allocation"),
        ("ldmatrix_x4", 2, "ldmatrix has a misaligned address"),
        ("ldmatrix_x4", 128, "ldmatrix has an address outside the block's shared memory"),
    ],
)
def test_a_bad_access_is_an_error_and_the_device_works_after_it(gpu, kernel, word, message):
    with pytest.raises(RuntimeError, match=message):
        gpu.run(kernel, parameter=word)
    assert gpu.run("read_global", range(16), parameter=15)[0] == 15


def test_a_write_just_past_an_allocation_of_odd_size_is_an_error(gpu):
    with pytest.raises(RuntimeError, match="a write outside the 12 bytes"):
        gpu.run("write_global", [0] * 3, parameter=3)


@pytest.mark.parametrize(("kernel", "word"), [("read_global", 16), ("read_wide", 1), ("copy_to", 1)])
def test_a_fault_names_its_thread_and_line(gpu, kernel, word):
    lines = (Path(__file__).parent / "probes" / "cuda.cu").read_text(encoding="utf-8").splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.startswith(f"PROBE({kernel})"))
    with pytest.raises(RuntimeError, match=rf"\(block 0, thread 0\)\n  at cuda\.cu:{line}$"):
        gpu.run(kernel, parameter=word)


def test_an_asynchronous_copy_is_poison_until_the_wait_that_covers_it(gpu):
    assert gpu.run("copy_all_groups", range(12))[:3] == [0, 4, POISON]
    assert gpu.run("copy_all_but_one", range(12))[:3] == [0, POISON, POISON]
