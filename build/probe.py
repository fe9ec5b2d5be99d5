"""Test-compiles a small file, which shows whether a compiler agrees with its host compiler and the system's headers."""

import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from luce.build.cache import cache_path
from luce.storage import read_checked, write_checked

# Flags from the environment would change the library without changing its cache key.
_IGNORED_VARIABLES = re.compile(r"(CXX|CUDA|HIP|LD|NVCC_\w+_)FLAGS|CUDAHOSTCXX|CMAKE_\w+|NINJA_STATUS|CLICOLOR_FORCE")
_SOURCE = """\
#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif
#include <cmath>
#include <memory>
#include <string>
#if defined(__HIP__) || defined(__CUDACC__)
__global__ void kernel(float* x) { *x = rsqrtf(*x); }
#endif
std::size_t probe(float x) {
    if constexpr (sizeof x) return std::make_unique<std::string>(std::to_string(std::sqrt(x)))->size();
}
"""


def tool_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _IGNORED_VARIABLES.fullmatch(name)}


def first_error(output: str) -> str | None:
    """Returns the line of a compiler's output that best explains its failure."""
    found = re.search(r"^.*(\b(error|fatal) *:|undefined (reference|symbol)).*", output, re.MULTILINE)
    return found[0].strip() if found else None


def compile_error(command: Sequence[str | Path], suffix: str, identity: object, *, retry: bool = False) -> str | None:
    """Returns why `command` cannot compile the probe, or None if it can.

    The answer is cached under `identity`, which must cover the compilers' versions.
    With `retry` a cached failure is tried again, since the user may have installed what was missing.
    """
    cached = cache_path("probes", list(map(str, command)), identity, platform.libc_ver(), _SOURCE)
    stored = read_checked(cached)
    error = None if stored is None else stored.decode()
    if error is None or (error and retry):
        error = _compile(command, suffix)
        with suppress(OSError):  # with a full or read-only LUCE_HOME, the next command probes again
            write_checked(cached, error.encode())
    return error or None


def _compile(command: Sequence[str | Path], suffix: str) -> str:
    """Returns the error, which is empty on success."""
    with tempfile.TemporaryDirectory(prefix="luce-probe-") as folder:
        Path(folder, f"probe{suffix}").write_text(_SOURCE, encoding="utf-8")
        done = subprocess.run(
            [*command, f"probe{suffix}", "-o", "probe.out"],
            cwd=folder,
            env=tool_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    if not done.returncode:
        return ""
    last_line = done.stdout.strip().rpartition("\n")[2]
    return first_error(done.stdout) or last_line or f"it exited with {done.returncode}"
