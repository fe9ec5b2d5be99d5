"""One kernel of a plan as GPU functions, and as the header that specialises its op for them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from gguf import GGMLQuantizationType

from luce.codegen.gpu import specs
from luce.codegen.gpu.functions import Function, functions_of
from luce.codegen.gpu.products import product_functions
from luce.codegen.plan import Kernel
from luce.codegen.project import render
from luce.conf.schema import Config


def functions_for(kernel: Kernel, config: Config) -> Sequence[Function]:
    """In order of their rows."""
    if isinstance(kernel.spec, specs.Product):
        return product_functions(kernel.name, kernel.spec, config)
    functions = functions_of(kernel, config)
    for name, value in vars(kernel.spec).items():
        if isinstance(value, specs.Partials) and value.slices > 1 and value.sliced_rows < config.batch.rows:
            # A reader of slices is compiled with and without them, so that no branch holds its loads apart.
            (sliced,) = functions
            whole = {**sliced.constants, name: asdict(replace(value, slices=1))}
            return [
                replace(sliced, most_rows=value.sliced_rows),
                replace(sliced, name=f"{sliced.name}_many", constants=whole),
            ]
    return functions


def kernel_header(kernel: Kernel, functions: Sequence[Function]) -> str:
    """Defines the struct `<name>_op` of each function."""
    specialised = []
    for function in functions:
        block = {"warps": function.warps, "shared_bytes": function.shared_bytes}
        specialised.append((function, _declarations({**asdict(kernel.spec), **function.constants, **block})))
    template = "gpu/product.h.j2" if kernel.template == "product" else "gpu/kernel.h.j2"
    return render(template, kernel=kernel, functions=specialised)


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
