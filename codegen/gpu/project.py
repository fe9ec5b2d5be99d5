"""Renders a network as a CUDA or HIP project."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from gguf import GGMLQuantizationType

from luce.codegen.gpu import specs
from luce.codegen.gpu.functions import Function, functions_of
from luce.codegen.gpu.lower import Lowering
from luce.codegen.gpu.products import product_functions
from luce.codegen.manifest import Resources
from luce.codegen.plan import Kernel
from luce.codegen.project import Project, common_project, render, verbatim
from luce.conf.schema import Config
from luce.models.ops import Network


def gpu_project(network: Network, config: Config) -> Project:
    lowering = Lowering(network, config)
    plan = lowering.plan
    functions = {kernel: _functions(kernel, config) for kernel in plan.kernels}
    common = common_project(network, config, plan, lowering.logits)

    files = {**common.files, **verbatim("gpu/**/*.h", "gpu/**/*.cu")}
    files["gpu/target.h"] = render("gpu/target.h.j2", hardware=config.hardware)
    files["functions.cu"] = render("gpu/functions.cu.j2", functions=functions)
    # Products take longest to compile, so each is a unit of its own.
    units: dict[str, dict[Kernel, Sequence[Function]]] = {}
    for kernel, variants in functions.items():
        template = "gpu/product.h.j2" if kernel.template == "product" else "gpu/kernel.h.j2"
        specialised = [(function, _members(kernel, function)) for function in variants]
        files[f"kernels/{kernel.name}.h"] = render(template, kernel=kernel, functions=specialised)
        unit = kernel.name if kernel.template in ("product", "attention") else "small"
        units.setdefault(unit, {})[kernel] = variants
    files |= {f"kernels/{name}.cu": render("gpu/unit.cu.j2", functions=held) for name, held in units.items()}

    resources = {
        function.name: Resources(registers=0, shared_bytes=function.shared_bytes, spill_bytes=0)
        for variants in functions.values()
        for function in variants
    }
    return Project(files, common.manifest.model_copy(update={"resources": resources}))


def _functions(kernel: Kernel, config: Config) -> Sequence[Function]:
    spec = kernel.spec
    functions = (
        product_functions(kernel.name, spec, config) if isinstance(spec, specs.Product) else functions_of(kernel, config)
    )
    for function in functions:
        function.require_fit(config)
    return functions


def _members(kernel: Kernel, function: Function) -> list[str]:
    block = {"warps": function.warps, "shared_bytes": function.shared_bytes}
    return _declarations({**asdict(kernel.spec), **function.constants, **block})


def _declarations(values: Mapping[str, object]) -> list[str]:
    """The members of a C++ struct. Only numbers and luce's own names can get through."""
    lines = []
    for name, value in values.items():
        match value:
            case GGMLQuantizationType():
                lines.append(f"using {name.title()} = {value.name};")
            case bool():
                lines.append(f"static constexpr bool {name.upper()} = {str(value).lower()};")
            case int():
                lines.append(f"static constexpr int {name.upper()} = {value};")
            case float():
                lines.append(f"static constexpr float {name.upper()} = {value!r}f;")
            case dict():
                lines += [f"struct {name.title()} {{", *(f"    {line}" for line in _declarations(value)), "};"]
            case _:
                raise TypeError(f"{name} cannot be a constant of a kernel")
    return lines
