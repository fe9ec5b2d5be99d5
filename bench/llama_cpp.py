"""Gets llama.cpp's times or logits for a model file, through the small program in llama_timer/."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cmake
import ninja
import numpy as np

from luce.bench.divergence import Logits
from luce.bench.timing import Times, Workload
from luce.conf.detect.cpu import usable_cores
from luce.conf.files import literal_path
from luce.conf.schema import Config
from luce.conf.schema.context import KvType
from luce.conf.schema.hardware import Backend
from luce.errors import LuceError
from luce.progress import notice
from luce.storage import home, replacing

TIMER_SOURCE = Path(__file__).parent / "llama_timer"
# A user may keep a timer that an earlier release built. All versions time alike.
# Version 2 adds `--logits`, and version 3 the placement flags.
LOGITS_VERSION, PLACEMENT_VERSION = 2, 3
TIMER_VERSION = f"luce llama.cpp timer {PLACEMENT_VERSION}"
_REMEDY = "set bench.llama_cpp to a llama.cpp source folder with a finished build, or to a timer that luce built"


def find_timer(config: Config, *, min_version: int = 1) -> Path:
    """Returns the timer that `bench.llama_cpp` names. If it names a folder, links a timer against that build."""
    timer = _named_timer(config, images=False)
    _require_version(timer, min_version)
    return timer


def find_mtmd_timer(config: Config) -> Path:
    """Returns the timer of prompts with an image. It is a program of its own, since not every build has libmtmd."""
    timer = _named_timer(config, images=True)
    _require_version(timer, 1, "mtmd")
    return timer


def _named_timer(config: Config, *, images: bool) -> Path:
    given = literal_path(config.bench.llama_cpp or "")
    if not given.exists():
        raise LuceError(f"{given} does not exist; {_REMEDY}")
    timer = _built_timer(_build_folder(given), config, images=images) if given.is_dir() else given
    if not os.access(timer, os.X_OK):
        raise LuceError(f"{timer} is not executable; {_REMEDY}")
    return timer


def _require_version(timer: Path, min_version: int, kind: str = "llama.cpp") -> None:
    process = _run([timer, "--version"])
    if not (version := re.fullmatch(rf"luce {re.escape(kind)} timer (\d+)", process.stdout.strip())):
        raise LuceError(
            f"{timer} is not luce's timer for this benchmark, or cannot start ({_error_summary(process)}); {_REMEDY}"
        )
    if int(version[1]) < min_version:
        raise LuceError(f"{timer} is too old for this benchmark; set bench.llama_cpp to the llama.cpp source folder")


def time_llama_cpp(timer: Path, model: Path, workload: Workload, config: Config, flags: Sequence[str] = ()) -> Times:
    """`flags` are those of `placement_flags`."""
    if flags:
        _require_version(timer, PLACEMENT_VERSION)
    notice(f"Timing llama.cpp with {' '.join([str(timer), *flags])}.")
    counts = (workload.context, workload.users, workload.warmup, workload.repeats, *workload.step_tokens)
    return Times.model_validate_json(timer_output([timer, *flags, model, *device_arguments(config), *map(str, counts)]))


def llama_cpp_logits(timer: Path, model: Path, config: Config, tokens: list[int]) -> Logits:
    with tempfile.TemporaryDirectory(prefix="luce-logits-") as folder:
        tokens_file, logits_file = Path(folder, "tokens"), Path(folder, "logits")
        tokens_file.write_text(" ".join(map(str, tokens)), encoding="ascii")
        timer_output([timer, "--logits", model, *device_arguments(config), tokens_file, logits_file])
        return np.fromfile(logits_file, np.float32).reshape(len(tokens), -1)


def device_arguments(config: Config) -> list[str]:
    """Returns the timer's device, KV type and thread count that come closest to luce's config."""
    on_cpu = config.hardware.backend is Backend.cpu
    threads = config.hardware.compute_units if on_cpu else config.split.threads or usable_cores()
    # llama.cpp has no tq3_0, and its FlashAttention needs the same type for keys and values.
    kv_type = KvType.q4_0 if config.kv.types[0] is KvType.tq3_0 else config.kv.types[0]
    if config.kv.label != kv_type:
        notice(f"llama.cpp's KV cache is {kv_type}, its nearest type to {config.kv.label}.")
    return ["cpu" if on_cpu else "gpu", kv_type, str(threads)]


def timer_output(command: list[Path | str]) -> str:
    process = _run(command)
    if process.returncode:
        raise LuceError(
            f"llama.cpp failed ({_error_summary(process)}); use another build, or leave out bench.llama_cpp"
        )
    return process.stdout


def _build_folder(given: Path) -> Path:
    """Returns the folder itself if it is a finished build, or else the only finished build inside it."""
    folders = [cache.parent for pattern in ("CMakeCache.txt", "*/CMakeCache.txt") for cache in given.glob(pattern)]
    finished = sorted(folder for folder in folders if any(folder.rglob("libllama.*")))
    if not finished:
        raise LuceError(f"{given} holds no finished build of llama.cpp; {_REMEDY}")
    if len(finished) > 1:
        raise LuceError(f"{given} holds {len(finished)} builds; name one, as in bench.llama_cpp={finished[0]}")
    return finished[0]


def _built_timer(build: Path, config: Config, *, images: bool) -> Path:
    """The timer is linked again whenever its source or one of llama.cpp's libraries changes."""
    mtmd = list(build.rglob("libmtmd.*")) if images else []
    if images and not mtmd:
        raise LuceError(f"{build} has no libmtmd; build llama.cpp's target mtmd, or leave out bench.llama_cpp")
    inputs = sorted([*TIMER_SOURCE.iterdir(), *mtmd, *build.rglob("libllama.*"), *build.rglob("libggml*")])
    mtimes = [(str(path), path.stat().st_mtime_ns) for path in inputs]
    timer = home() / "timers" / hashlib.sha256(ascii(mtimes).encode()).hexdigest()[:16] / "llama-timer"
    if timer.exists():
        return timer
    notice(f"Linking a timer against {build}.")
    program = Path(cmake.CMAKE_BIN_DIR) / "cmake"
    options = [f"-DLLAMA_BUILD={build}", f"-DIMAGES={images}", f"-DCMAKE_MAKE_PROGRAM={Path(ninja.BIN_DIR) / 'ninja'}"]
    if compiler := config.toolchain.cxx_compiler:
        options.append(f"-DCMAKE_CXX_COMPILER={compiler}")
    with tempfile.TemporaryDirectory(prefix="luce-timer-") as folder:
        for arguments in (["-G", "Ninja", "-S", str(TIMER_SOURCE), "-B", folder, *options], ["--build", folder]):
            if (process := _run([program, *arguments])).returncode:
                with replacing(log := timer.with_name("build.log")) as temporary:
                    temporary.write_text(process.stdout + process.stderr, encoding="utf-8")
                raise LuceError(f"the timer does not build against {build}; {log} says why")
        with replacing(timer) as temporary:
            shutil.copy(Path(folder) / timer.name, temporary)
    return timer


def _run(command: list[Path | str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)


def _error_summary(process: subprocess.CompletedProcess[str]) -> str:
    return " / ".join(process.stderr.strip().splitlines()[-3:]) or f"exit status {process.returncode}"
