import ctypes
import struct
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from support.emulator import emulated_library

PROBES = Path(__file__).parent / "probes"


class Device:
    """Runs the kernels of probes/ on an emulated GPU. A fault is a RuntimeError."""

    def __init__(self, arch, seed=0):
        names = ("probe.h", "hip.cu" if arch.startswith("gfx") else "cuda.cu")
        files = {name: (PROBES / name).read_text(encoding="utf-8") for name in names}
        self.library = ctypes.CDLL(str(emulated_library(files, arch, seed=seed)))
        self.library.run.restype = ctypes.c_char_p

    def start(self, kernel, *, blocks=1, threads=1, shared=512, parameter=0, dependent=False):
        address = ctypes.cast(getattr(self.library, kernel), ctypes.c_void_p).value
        return struct.pack("=Q5i4x", address, blocks, threads, shared, parameter, dependent)

    def run_all(self, starts, data, *, unwritten=0):
        """Returns the words of `data`, and the `unwritten` ones after them, as the kernels left them."""
        words = np.array([*data, *[0] * unwritten], np.int32)
        error = self.library.run(b"".join(starts), len(starts), words.ctypes, len(data), len(words))
        if error:
            raise RuntimeError(error.decode())
        return words.tolist()

    def run(self, kernel, data=(0,) * 16, *, unwritten=0, **launch):
        return self.run_all([self.start(kernel, **launch)], data, unwritten=unwritten)


@pytest.fixture(scope="session")
def device():
    return cache(Device)


@pytest.fixture
def gpu(device):
    return device("sm_90")
