"""Plans a CUDA or HIP build, and renders its source files."""

from collections.abc import Sequence
from itertools import chain

from luce.codegen.extensions import GpuPass
from luce.codegen.gpu.activations import min_tiled_tokens
from luce.codegen.gpu.functions import Function
from luce.codegen.gpu.fusion import fuse_calls
from luce.codegen.gpu.kernels import functions_for, kernel_header
from luce.codegen.gpu.layout import tiled_tokens
from luce.codegen.gpu.lowering import GpuLowering
from luce.codegen.gpu.specs.fused import Fused
from luce.codegen.lowering import lower
from luce.codegen.manifest import Manifest, Resources
from luce.codegen.plan import Kernel, Plan
from luce.codegen.program import Program
from luce.codegen.project import Project, common_files, render, verbatim
from luce.conf.schema import Config
from luce.conf.schema.gpu_kernels import MAX_WGMMA_N
from luce.conf.schema.hardware import Matrix

# These ops take longest to compile, so each of their kernels is a translation unit of its own.
LARGE_OPS = (
    "gemm",
    "grouped_gemm",
    "attention",
    "attention_transposed",
    "latent_attention",
    "compressed_attention",
    "concurrent",
)


def gpu_plan(program: Program, config: Config) -> Plan:
    return lower(program, config, GpuLowering, fuse_calls)


def gpu_project(plan: Plan, manifest: Manifest, config: Config, passes: Sequence[GpuPass]) -> Project:
    functions = _reachable_functions(plan, config)
    for function in chain(*functions.values()):
        function.require_fit(config)
    extensions = [added for extend in passes if (added := extend(plan, config))]

    tuning = config.kernels.gpu
    files = common_files(plan, manifest) | verbatim("gpu/**/*.h", "gpu/**/*.cu")
    if plan.offloaded:
        files |= verbatim("cpu/pool.*")
    else:
        del files["gpu/runtime/expert_fetcher.cu"]
    files["gpu/target.h"] = render(
        "gpu/target.h.j2",
        hardware=config.hardware,
        permute_scales=tuning.permute_scales,
        tiled_tokens=tiled_tokens(config),
        min_tiled_tokens=min_tiled_tokens(config),
    )
    if config.hardware.matrix is Matrix.mma:
        files["gpu/vendor/ptx_hopper.h"] = render("gpu/vendor/ptx_hopper.h.j2", max_n=MAX_WGMMA_N)
    files["functions.cu"] = render(
        "gpu/functions.cu.j2", functions=functions, extensions=extensions, graph_tokens=tuning.graph_tokens
    )
    units: dict[str, dict[Kernel, Sequence[Function]]] = {}
    for kernel, variants in functions.items():
        files[f"kernels/{kernel.name}.h"] = kernel_header(kernel, variants)
        units.setdefault(_unit_of(kernel), {})[kernel] = variants
    files |= {f"kernels/{name}.cu": render("gpu/unit.cu.j2", functions=unit) for name, unit in units.items()}
    for extension in extensions:
        files |= extension.files

    resources = {
        function.symbol: Resources(registers=0, shared_bytes=function.shared_bytes, spill_bytes=0)
        for function in chain(*functions.values(), *(extension.functions for extension in extensions))
    }
    return Project(files, manifest.model_copy(update={"resources": resources}))


def _reachable_functions(plan: Plan, config: Config) -> dict[Kernel, Sequence[Function]]:
    """Leaves out the functions for those sizes of pass in which every call of their kernel is fused."""
    ranges: dict[Kernel, set[range | None]] = {kernel: set() for kernel in plan.kernels}
    for call in plan.all_calls():
        ranges[call.kernel].add(call.tokens)
    functions: dict[Kernel, Sequence[Function]] = {}
    for kernel, used in ranges.items():
        min_tokens = min((tokens.start if tokens else 1 for tokens in used), default=1)
        every = functions_for(kernel, config) if used else []
        functions[kernel] = [each for each in every if each.max_tokens >= min_tokens or each is every[-1]]
    return functions


def _unit_of(kernel: Kernel) -> str:
    if kernel.template in LARGE_OPS:
        return kernel.name
    return kernel.template if isinstance(kernel.spec, Fused) else "small"
