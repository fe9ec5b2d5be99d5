"""Runs CMake and Ninja on a folder of sources, reusing earlier builds' compiler detection and object files."""

import json
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import cmake
import jinja2
import ninja

from luce.build.cache import cache_path, units_with_headers
from luce.build.probe import first_error, tool_environment
from luce.build.resources import REPORT_FLAGS
from luce.build.toolchain import Toolchain
from luce.codegen.project import Project
from luce.conf.detect.cpu import usable_cores
from luce.progress import bar
from luce.storage import read_checked, write_checked, writing

LIBRARY = "libluce.so"
LOG = "build.log"

_TEMPLATE = (Path(__file__).parent / "CMakeLists.txt.j2").read_text(encoding="utf-8")
_CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")
_NINJA = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
# Ninja prints this line when a translation unit is done, followed by the compiler's output for that unit.
_COMPILED = re.compile(r"^\[\d+/\d+\] (?:Building \w+ object CMakeFiles/luce\.dir/(.+)\.o|.*)\n", re.MULTILINE)


class ToolFailed(Exception):
    """CMake or a compiler failed. The message is the line of its output that best explains why."""


def source_files(project: Project, toolchain: Toolchain) -> dict[str, str]:
    """Returns the project's files, together with the CMakeLists.txt and the prelude that build them."""
    units = sorted(path for path in project.files if path.endswith((".cpp", ".cu")))
    lists = jinja2.Template(_TEMPLATE, trim_blocks=True, keep_trailing_newline=True).render(
        units=units,
        language=toolchain.language,
        languages=sorted({"CXX", toolchain.language}),
        flags=(*project.flags, *REPORT_FLAGS[toolchain.language]),
        prelude=toolchain.prelude,
    )
    return {**project.files, "CMakeLists.txt": lists} | ({"prelude.h": toolchain.prelude} if toolchain.prelude else {})


def compile_library(project: Project, toolchain: Toolchain, source: Path, work: Path) -> str:
    """Adds the library and the log to `source`, which holds the project. Returns what the compilers printed."""
    objects = {
        unit: cache_path("objects", unit, text, project.flags, toolchain, _TEMPLATE)
        for unit, text in units_with_headers(project.files).items()
    }
    diagnostics = {}
    for unit, cached in objects.items():
        code, log = read_checked(cached.with_suffix(".o")), read_checked(cached.with_suffix(".log"))
        if code is not None and log is not None:
            write_file(work / "cached" / f"{unit}.o", code)
            diagnostics[unit] = log.decode()

    _configure(toolchain, source, work)
    with bar("Compiling", len(objects) - len(diagnostics) + 1, unit="file") as advance:
        output = _run([_NINJA, "-C", work, "-j", str(usable_cores())], source / LOG, advance)
    parts = _COMPILED.split(output)
    compiled = {unit: text for unit, text in zip(parts[1::2], parts[2::2], strict=True) if unit in objects}
    _cache_objects(compiled, objects, work)
    (work / LIBRARY).rename(source / LIBRARY)
    return "".join((diagnostics | compiled).values())


def _configure(toolchain: Toolchain, source: Path, work: Path) -> None:
    language = toolchain.language
    settings: dict[str, object] = {
        "BUILD_TYPE": "Release",  # -O3, and no fast-math
        "MAKE_PROGRAM": _NINJA,
        "CXX_COMPILER": toolchain.cxx.path,
        f"{language}_COMPILER": toolchain.compiler.path,
        f"{language}_FLAGS": shlex.join(toolchain.flags),
    }
    if toolchain.architecture:
        settings[f"{language}_ARCHITECTURES"] = toolchain.architecture  # for CUDA, both SASS and PTX
    if language == "CUDA":
        settings["CUDA_HOST_COMPILER"] = toolchain.cxx.path

    # CMake takes seconds to detect the compilers. It skips that when it finds the results of an earlier run.
    detection = cache_path("compilers", toolchain, cmake.__version__, _NINJA, _TEMPLATE)
    cached = read_checked(detection)
    for name, text in json.loads(cached or "{}").items():
        write_file(work / name, text.encode())
    definitions = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    _run([_CMAKE, "-S", source, "-B", work, "-G", "Ninja", *definitions], source / LOG)
    if not cached:
        _cache_detection(work, detection)


def _cache_detection(work: Path, detection: Path) -> None:
    variables = (work / "CMakeCache.txt").read_text(encoding="utf-8").splitlines()
    relocatable = [line for line in variables if line and not line.startswith("//") and work.parent.name not in line]
    found = work.glob("CMakeFiles/*/CMake*.cmake")
    files = {str(path.relative_to(work)): path.read_text(encoding="utf-8") for path in found}
    write_checked(detection, json.dumps(files | {"CMakeCache.txt": "\n".join(relocatable) + "\n"}).encode())


def _cache_objects(diagnostics: Mapping[str, str], objects: Mapping[str, Path], work: Path) -> None:
    for unit, text in diagnostics.items():
        write_checked(objects[unit].with_suffix(".log"), text.encode())
        write_checked(objects[unit].with_suffix(".o"), (work / f"CMakeFiles/luce.dir/{unit}.o").read_bytes())


def write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path):
        path.write_bytes(data)


def _run(command: Sequence[str | Path], log: Path, advance: Callable[[float], object] | None = None) -> str:
    lines = []
    with subprocess.Popen(
        command,
        env=tool_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line)
                if advance and _COMPILED.match(line):
                    advance(1)
        except BaseException:
            process.terminate()  # Ninja then stops its compilers
            process.wait()
            raise
    output = "".join(lines)
    with writing(log), log.open("a", encoding="utf-8") as file:
        file.write(f"$ {shlex.join(map(str, command))}\n{output}\n")
    if process.returncode:
        reason = first_error(output) or f"{Path(command[0]).name} exited with {process.returncode}"
        raise ToolFailed(reason.replace(f"{log.parent}/", "")[:200])
    return output
