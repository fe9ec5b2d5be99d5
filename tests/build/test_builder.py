import ctypes
import os
import pickle
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from luce.build.builder import build
from luce.build.cache import units_with_headers
from luce.codegen.manifest import Resources
from luce.codegen.project import Project
from luce.conf.compose import load_config
from luce.conf.last_model import last_model
from luce.errors import LuceError
from luce.storage import home
from support.disassembly import NVIDIA_WHEELS, cuobjdump, disassemble
from support.machines import fit, manifest_for

KERNELS = """
#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif
extern "C" __global__ void reverse(float* x) {
    __shared__ float tile[64];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = tile[63 - threadIdx.x];
}
// 300 values that are all live at once fit in no GPU's registers.
extern "C" __global__ void crowded(volatile float* x) {
    float held[300];
    _Pragma("unroll") for (int i = 0; i < 300; ++i) held[i] = x[i + threadIdx.x];
    _Pragma("unroll") for (int i = 0; i < 300; ++i) x[i + threadIdx.x] = held[299 - i];
}
void launch() { reverse<<<1, 64>>>(nullptr); }
"""


def project(config, value, *, flags=(), resources=None, **more):
    files = {
        "value.h": f"constexpr int VALUE = {value};",
        "api/answer.cpp": '#include "value.h"\nint other();\n'
        'extern "C" __attribute__((visibility("default"))) int answer() { return VALUE + other(); }',
        "other.cpp": "#ifndef EXTRA\n#define EXTRA 0\n#endif\n"
        'int other() { return EXTRA; }\nextern "C" void hidden() {}',
    }
    manifest = manifest_for(config.hardware.backend, config.hardware.arch, resources=resources or {})
    return Project(files | {f"{name}.cu": text for name, text in more.items()}, manifest, flags)


def answer(built):
    return ctypes.CDLL(str(built.library)).answer()


def compiled(built):
    return sorted(re.findall(r"Building \w+ object \S+\.dir/(\S+)\.o", (built.directory / "build.log").read_text()))


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Gives a CPU config, with an empty cache at an awkward path."""
    monkeypatch.setenv("LUCE_HOME", str(tmp_path / "a b=[é];$x#,~"))
    return load_config(["hardware=cpu", "model=smollm2-135m"])


def test_a_build_loads_and_keeps_its_source(config):
    built = build(project(config, 42), config)
    assert answer(built) == 42
    assert not hasattr(ctypes.CDLL(str(built.library)), "hidden")
    assert {"value.h", "CMakeLists.txt", "manifest.json"} <= {path.name for path in built.directory.iterdir()}
    assert last_model() == "smollm2-135m"


def test_only_what_changed_is_compiled_again(config, monkeypatch):
    first = build(project(config, 1), config)
    second = build(project(config, 2), config)
    assert (answer(second), compiled(second)) == (2, ["api/answer.cpp"])
    assert "compiler identification" in (first.directory / "build.log").read_text()
    assert "compiler identification" not in (second.directory / "build.log").read_text()
    assert answer(build(project(config, 2, flags=("-DEXTRA=10",)), config)) == 12

    monkeypatch.setattr(subprocess, "Popen", None)
    assert build(project(config, 1), config) == first


def test_a_translation_unit_depends_on_all_that_it_may_include():
    files = {"a.cpp": '#include "x/b.h"', "x/b.h": " # include <c.h>", "x/c.h": '#include "b.h"', "d.h": ""}
    reads = units_with_headers(files | {"e.cu": "#include NAME"})
    assert [path for path, _ in reads["a.cpp"]] == ["a.cpp", "x/b.h", "x/c.h"]
    assert len(reads["e.cu"]) == 5


def test_a_deleted_library_is_built_again(config):
    build(project(config, 3), config).library.unlink()
    assert answer(build(project(config, 3), config)) == 3


def test_any_damaged_file_of_the_cache_is_made_again(config, capsys):
    def flip_a_bit(data):
        return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]

    built = build(project(config, 8), config)
    for path, damage in [
        (built.directory / "manifest.json", lambda data: b""),
        (built.library, lambda data: data[:4096]),
        (built.library, flip_a_bit),
    ]:
        path.write_bytes(damaged := damage(path.read_bytes()))
        assert build(project(config, 8), config) == built
        assert path.read_bytes() != damaged
    assert f"{built.directory} is damaged" in capsys.readouterr().err
    for path in home().rglob("*"):
        if path.is_file() and path.stat().st_size:
            path.write_bytes(flip_a_bit(path.read_bytes()))
    assert answer(build(project(config, 8), config)) == 8
    assert compiled(built) == ["api/answer.cpp", "other.cpp"]


def test_flags_in_the_environment_do_not_reach_the_compiler(config, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-DEXTRA=10")
    assert answer(build(project(config, 4), config)) == 4


def test_builds_may_race(config):
    values = [5, 6, 5, 6]
    with ThreadPoolExecutor(4) as pool:
        builds = list(pool.map(lambda value: build(project(config, value), config), values))
    assert [answer(built) for built in builds] == values
    assert builds[0] == builds[2]


def test_a_killed_build_leaves_nothing_in_the_way(config, tmp_path):
    started, compiler = tmp_path / "started", tmp_path / "stalling-c++"
    stall = f'case "$*" in *answer.cpp) [ -e {started} ] || {{ touch {started}; sleep 60; }};; esac'
    compiler.write_text(f'#!/bin/sh\n{stall}\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    config.toolchain.cxx_compiler = str(compiler)
    (job := tmp_path / "job").write_bytes(pickle.dumps((project(config, 7), config)))
    script = "import pickle, sys, luce.build.builder as b; b.build(*pickle.load(open(sys.argv[1], 'rb')))"
    with subprocess.Popen([sys.executable, "-c", script, job], env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        while not started.exists():
            assert process.poll() is None
            time.sleep(0.02)
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    assert not list(home().rglob("manifest.json"))
    assert answer(build(project(config, 7), config)) == 7


def test_a_compiler_error_is_one_line_and_the_log(config):
    with pytest.raises(LuceError, match=r"failed: .*value.h:1.*error.*mistake.*; see ") as raised:
        build(project(config, "mistake"), config)
    assert "\n" not in str(raised.value)
    assert "mistake" in Path(str(raised.value).rpartition("; see ")[2]).read_text()
    assert not list(home().rglob("manifest.json"))
    assert last_model() is None


def test_a_plan_beyond_the_shared_memory_is_refused_before_looking_for_a_compiler():
    config = load_config(["hardware=rtx2080ti", "toolchain.cuda_compiler=missing"])
    resources = {"reverse": Resources(registers=0, shared_bytes=65537, spill_bytes=0)}
    with pytest.raises(LuceError, match=r"reverse needs 65537 bytes.* 64 KiB"):
        build(project(config, 0, resources=resources), config)


@pytest.mark.parametrize(
    ("overrides", "barrier"),
    [
        (["hardware=sm_86", f"toolchain.cuda_compiler={NVIDIA_WHEELS / 'nvcc'}"], "BAR.SYNC"),
        pytest.param(["hardware=p40"], "BAR.SYNC", marks=pytest.mark.toolchain),
        pytest.param(["hardware=r9700"], "s_barrier", marks=pytest.mark.toolchain),
    ],
    ids=["cuda-wheels", "cuda-12", "hip"],
)
def test_a_gpu_build_reports_its_resources_even_from_cached_objects(overrides, barrier, monkeypatch):
    fit(monkeypatch)
    config = load_config(overrides)
    planned = {"reverse": Resources(registers=0, shared_bytes=1000, spill_bytes=0)}
    first, second = (build(project(config, n, resources=planned, kernels=KERNELS), config) for n in (1, 2))
    reverse, crowded = (first.manifest.resources[name] for name in ("reverse", "crowded"))
    assert (reverse.shared_bytes, reverse.spill_bytes, crowded.shared_bytes) == (1256, 0, 0)
    assert 0 < reverse.registers < crowded.registers
    assert crowded.spill_bytes > 0
    assert "kernels.cu" not in compiled(second)
    assert (answer(second), second.manifest) == (2, first.manifest)
    assert barrier in disassemble(second, "reverse")
    assert config.hardware.backend == "hip" or ".entry reverse" in cuobjdump(second, "--dump-ptx")
    assert last_model() is None  # it is for another machine
