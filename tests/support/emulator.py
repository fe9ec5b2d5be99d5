"""Compiles a generated CUDA or HIP project for the SIMT emulator in tests/emulator/simt. See docs/emulator.md."""

import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from luce.build.builder import Build, build, build_parts
from luce.build.cache import cache_path
from luce.codegen.project import Project
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.storage import replacing

SIMT = Path(__file__).parents[1] / "emulator" / "simt"

# The most shared memory that one block may have, in KiB.
_SHARED_KIB = {61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 110: 227, 120: 99, 121: 99}
_AMD_SHARED_KIB = 64

# The only files of a project that are replaced.
_STAND_INS = {f"project/gpu/vendor/{name}": f"#include <{name}>\n" for name in ("ptx.h", "ptx_hopper.h")}

_FLAGS = ("-march=native", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fcf-protection=none", "-Wno-psabi")
_CORE_FLAGS = ("-std=c++20", "-O3")
_HOST_FLAGS = ("-std=c++17", "-O0")
# -Og compiles twice as fast as -O1, which saves more than the slower run costs. -g1 lets a fault name its lines.
_DEVICE_FLAGS = (
    *("-std=c++17", "-Og", "-g1", "-Werror=attributes"),
    *("-fsanitize=alignment", "-fno-sanitize-recover=alignment"),
)


def emulate(project: Project, *, seed: int = 0) -> Build:
    """A build that `Runner` opens like any other. `seed` picks the order in which blocks, warps and lanes run."""
    if project.parts:
        return build_parts(project, _on_cpu_or_emulated)
    if project.peer:
        peer, own = project.peer
        main = emulate(replace(project, peer=None), seed=seed)
        return replace(main, peer=(peer, _on_cpu_or_emulated(own, peer.config)))
    library = emulated_library(project.files, project.manifest.arch, seed=seed)
    return Build(library.parent, library, project.manifest)


def _on_cpu_or_emulated(project: Project, config: Config) -> Build:
    return build(project, config) if project.manifest.backend is Backend.cpu else emulate(project)


def emulated_library(files: Mapping[str, str], arch: str, *, seed: int = 0) -> Path:
    """The library made of the .cu and .cpp files among `files`."""
    simt = {
        path.relative_to(SIMT).as_posix(): path.read_text(encoding="utf-8")
        for pattern in ("*.h", "*.cpp")
        for path in SIMT.rglob(pattern)
    }
    core = _unit(simt, ".cpp")
    target = _target(arch, seed)
    sources = {f"simt/{name}": text for name, text in simt.items()}
    host = {f"project/{name}": text for name, text in files.items() if not name.startswith("gpu/")}
    device = {f"project/{name}": text for name, text in files.items()} | _STAND_INS
    jobs = [
        (_unit(files, ".cu"), sources | device, _DEVICE_FLAGS),
        (core, sources, _CORE_FLAGS),
        (_unit(files, ".cpp"), host, _HOST_FLAGS),
    ]
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(lambda job: _compile(*job), jobs))
    library = cache_path("emulated", [path.parent.name for path in objects], target) / "libluce.so"
    if not library.exists():
        with replacing(library) as linked:
            inputs = [*objects, "-x", "c++", "-"]
            _gcc([*_FLAGS, "-shared", "-Wl,--no-undefined", "-I", SIMT, *inputs, "-o", linked], target)
    return library


def _unit(files: Mapping[str, str], suffix: str) -> str:
    """One unit for them all, so that the headers are compiled once."""
    return "".join(f"#include <{name}>\n" for name in sorted(files) if name.endswith(suffix))


def _target(arch: str, seed: int) -> str:
    if arch.startswith("gfx"):
        sm, gfx, shared_kib = 0, int(arch[3:-2]), _AMD_SHARED_KIB
    else:
        sm = int(arch[3:].rstrip("af"))
        gfx, shared_kib = 0, _SHARED_KIB[sm]
    return (
        f'#include "simt.h"\nconst simt::Target simt::target = {{"{arch}", {sm}, {gfx}, {shared_kib << 10}, {seed}}};'
    )


def _compile(unit: str, files: Mapping[str, str], flags: tuple[str, ...]) -> Path:
    compiled = cache_path("emulated", unit, sorted(files.items()), _FLAGS, flags) / "unit.o"
    if not compiled.exists():
        with tempfile.TemporaryDirectory(prefix="luce-emulated-") as folder, replacing(compiled) as output:
            for name, text in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_text(text, encoding="utf-8")
            paths = [f"-I{folder}/project", f"-I{folder}/simt", f"-fdebug-prefix-map={folder}/project=/<project>"]
            _gcc([*_FLAGS, *flags, *paths, "-x", "c++", "-c", "-", "-o", output], unit)
    return compiled


def _gcc(arguments: list[str | Path], source: str) -> None:
    result = subprocess.run(["g++", "-fmax-errors=10", *arguments], input=source, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++ failed:\n{result.stderr}")
