"""Turns one kernel of a plan into GPU functions, and into the header that specialises its template for them."""

from collections.abc import Sequence
from dataclasses import replace

from luce.codegen.constants import Partials, declarations
from luce.codegen.gpu import specs
from luce.codegen.gpu.attention import attention_functions
from luce.codegen.gpu.encoder import EncoderKernel
from luce.codegen.gpu.functions import Function, functions_of
from luce.codegen.gpu.fused_functions import FusedFunction, fused_functions
from luce.codegen.gpu.gemm import gemm_functions, grouped_gemm_functions
from luce.codegen.gpu.latent_attention import latent_attention_functions
from luce.codegen.gpu.specs.fused import Fused
from luce.codegen.gpu.w8a8 import w8a8_function
from luce.codegen.kernel_spec import KernelSpec, PortableSpec
from luce.codegen.plan import Kernel
from luce.codegen.project import render
from luce.conf.schema import Config


def functions_for(kernel: Kernel, config: Config) -> Sequence[Function]:
    """Returns a function for each range of batch sizes, from the smallest."""
    if isinstance(kernel.spec, Fused):
        return fused_functions(kernel.name, kernel.spec, config, _function_of_part)
    if isinstance(kernel.spec, EncoderKernel):
        return [kernel.spec.function(kernel.name, config)]
    if isinstance(kernel.spec, specs.GroupedGemm):
        return grouped_gemm_functions(kernel.name, kernel.spec, config)
    if isinstance(kernel.spec, specs.Gemm):
        return gemm_functions(kernel.name, kernel.spec, config)
    if isinstance(kernel.spec, specs.W8A8Kernel):
        return [w8a8_function(kernel.name, kernel.spec, config)]
    if isinstance(kernel.spec, specs.LatentAttention):
        return latent_attention_functions(kernel.name, kernel.spec.heads, config)
    if isinstance(kernel.spec, specs.Attention):
        return attention_functions(kernel.name, kernel.spec, config)
    functions = functions_of(kernel, config)
    unsplit = {
        name: replace(layout, split_k=1)
        for name, layout in kernel.spec.constants().items()
        if isinstance(layout, Partials) and layout.split_k > 1
    }
    split_k_tokens = config.kernels.gpu.small_m.split_k_tokens
    if not unsplit or split_k_tokens >= config.batch.tokens:
        return functions
    # A reader of split-K partials is compiled with and without them, so that no branch holds its loads apart.
    (split,) = functions
    return [
        replace(split, max_tokens=split_k_tokens),
        replace(split, name=f"{split.name}_unsplit", constants={**split.constants, **unsplit}),
    ]


def function_for(kernel: Kernel, tokens: int, config: Config) -> Function:
    """Returns the function that serves a pass of so many tokens, or of as many as the kernel can have."""
    if isinstance(kernel.spec, specs.Gemm) and not isinstance(kernel.spec, specs.GroupedGemm):
        # This spares the planning of the tilings for more tokens.
        config = replace(config, batch=replace(config.batch, tokens=min(tokens, config.batch.tokens)))
    functions = functions_for(kernel, config)
    return next((each for each in functions if each.max_tokens >= tokens), functions[-1])


def _function_of_part(spec: KernelSpec, tokens: int, config: Config) -> Function:
    return function_for(Kernel(0, "part", spec), tokens, config)


def kernel_header(kernel: Kernel, functions: Sequence[Function]) -> str:
    """Defines the structs `<name>_spec` and `<name>_op` of each function."""
    if isinstance(kernel.spec, Fused):
        constants = declarations(kernel.spec.constants())
        fused = [(each, constants, _headers_of_parts(kernel.spec, each)) for each in functions]
        return render("gpu/fused.h.j2", kernel=kernel, functions=fused)
    specialised = [
        (each, kernel.spec.members(**each.constants, warps=each.warps, shared_bytes=each.shared_bytes))
        for each in functions
    ]
    template = "gpu/gemm.h.j2" if isinstance(kernel.spec, specs.Gemm) else "gpu/kernel.h.j2"
    return render(template, kernel=kernel, functions=specialised, portable=isinstance(kernel.spec, PortableSpec))


def _headers_of_parts(spec: Fused, function: Function) -> list[str]:
    """Both parts run in the fused function's thread block."""
    assert isinstance(function, FusedFunction)
    parts = {"first": (spec.first, function.first), "second": (spec.second, function.second)}
    return [
        kernel_header(Kernel(0, role, part), [replace(own, name=f"{function.name}_{role}", warps=function.warps)])
        for role, (part, own) in parts.items()
    ]
