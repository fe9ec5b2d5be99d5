"""Plans a CPU build, and renders its source files."""

from dataclasses import asdict

from luce.codegen.cpu.lowering import CpuLowering
from luce.codegen.cpu.paths import vector_path
from luce.codegen.kernel_spec import PortableSpec
from luce.codegen.lowering import lower
from luce.codegen.manifest import Manifest
from luce.codegen.plan import Plan
from luce.codegen.program import Program
from luce.codegen.project import Project, common_files, render, verbatim
from luce.conf.schema import Config
from luce.conf.schema.cpu_kernels import CpuKernels
from luce.errors import LuceError

# With FP contraction on, the compiler would emit an FMA in one copy of a loop and not in another, so they would differ.
_FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")

_RANGES = {
    "tile_vectors": (1, 4),
    "panel_m": (1, 256),
    "register_m": (1, 8),
    "prefetch_bytes": (0, 1 << 20),
    "prefetch_min_tokens": (1, 256),
    "attention_queries": (1, 8),
    "spin_microseconds": (0, 1_000_000),
}


def cpu_plan(program: Program, config: Config) -> Plan:
    _check(config.kernels.cpu)
    return lower(program, config, lambda context: CpuLowering(context, tile_outputs(config)))


def cpu_project(plan: Plan, manifest: Manifest, config: Config) -> Project:
    path = vector_path(config.hardware.arch)
    portable = {kernel for kernel in plan.kernels if isinstance(kernel.spec, PortableSpec)}
    headers = {f"{'portable' if kernel in portable else 'cpu/kernels'}/{kernel.template}.h" for kernel in plan.kernels}
    files = {
        **common_files(plan, manifest),
        **verbatim("cpu/*.h", "cpu/*.cpp", "cpu/kernels/*.h", "cpu/vector/*.h"),
        "settings.h": render("cpu/settings.h.j2", path=path, tile=tile_outputs(config), settings=config.kernels.cpu),
        "kernels.cpp": render("cpu/kernels.cpp.j2", kernels=plan.kernels, portable=portable, headers=sorted(headers)),
    }
    return Project(files, manifest, _FLAGS + path.flags)


def tile_outputs(config: Config) -> int:
    return vector_path(config.hardware.arch).lanes * config.kernels.cpu.tile_vectors


def _check(settings: CpuKernels) -> None:
    for name, value in asdict(settings).items():
        minimum, maximum = _RANGES[name]
        if not minimum <= value <= maximum:
            raise LuceError(f"kernels.cpu.{name} is {value}; set it between {minimum} and {maximum}")
