"""The source files of a CPU build."""

from dataclasses import asdict

from luce.codegen.cpu.lowering import lower
from luce.codegen.cpu.paths import vector_path
from luce.codegen.project import Project, common_project, render, verbatim
from luce.conf.cpu_kernels import CpuKernels
from luce.conf.schema import Config
from luce.errors import LuceError
from luce.models.ops import Network

# Left to itself, the compiler would fuse a multiply and an add in one copy of a loop and not in another.
_FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")

_RANGES = {
    "tile_vectors": (1, 4),
    "panel_rows": (1, 256),
    "rows_at_once": (1, 8),
    "prefetch_bytes": (0, 1 << 20),
    "prefetch_rows": (1, 256),
    "attention_queries": (1, 8),
    "spin_microseconds": (0, 1_000_000),
}


def cpu_project(network: Network, config: Config) -> Project:
    path, settings = vector_path(config.hardware.arch), config.kernels.cpu
    _check(settings)
    tile = path.lanes * settings.tile_vectors
    plan, logits = lower(network, config.batch, tile)
    common = common_project(network, config, plan, logits)
    files = {
        **common.files,
        **verbatim("cpu/*.h", "cpu/*.cpp", "cpu/kernels/*.h", "cpu/vector/*.h"),
        "settings.h": render("cpu/settings.h.j2", path=path, tile=tile, settings=settings),
        "kernels.cpp": render("cpu/kernels.cpp.j2", kernels=plan.kernels),
    }
    return Project(files, common.manifest, _FLAGS + path.flags)


def _check(settings: CpuKernels) -> None:
    for name, value in asdict(settings).items():
        least, most = _RANGES[name]
        if not least <= value <= most:
            raise LuceError(f"kernels.cpu.{name} is {value}; set it between {least} and {most}")
