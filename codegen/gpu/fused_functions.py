"""The GPU functions of a fused kernel (specs/fused.py), which follow from those of its two parts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from luce.codegen.gpu import specs
from luce.codegen.gpu.functions import Function, recurrence_function, staged_token_bytes
from luce.codegen.gpu.gemm import SMALL_M, GemmFunction, function_beside_experts, resident_function
from luce.codegen.gpu.layout import SEGMENT, mma_tokens
from luce.codegen.gpu.specs.fused import Concurrent, ConvRecurrence, Epilogue, Fused, Prologue
from luce.codegen.kernel_spec import KernelSpec
from luce.codegen.plan import ceil_div
from luce.conf.schema import Config

# Returns a kernel's function for a pass of so many tokens.
FunctionFor = Callable[[KernelSpec, int, Config], Function]

# A prologue's GEMM gets further warps, up to the max, until none has more segments to compute than this.
PROLOGUE_SEGMENTS_PER_WARP, MAX_PROLOGUE_WARPS = 2, 16
# The experts' blocks are so short that only many of them on each SM keep the memory busy.
CONCURRENT_WARPS_PER_SM = 20


@dataclass(frozen=True, kw_only=True)
class FusedFunction(Function):
    first: Function
    second: Function


def fused_functions(name: str, spec: Fused, config: Config, function_for: FunctionFor) -> list[Function]:
    """Returns a function for each M of the small-M GEMMs, or fewer where the parts do not change with M."""
    sizes = [m for m in SMALL_M if m < spec.max_tokens and m % mma_tokens(config.hardware.matrix) == 0]
    functions: list[FusedFunction] = []
    for tokens in [*sizes, spec.max_tokens]:
        function = _function(f"{name}_m{tokens}", tokens, spec, config, function_for)
        if functions and (functions[-1].first, functions[-1].second) == (function.first, function.second):
            functions.pop()
        functions.append(function)
    return list(functions)


def _function(
    name: str, tokens: int, spec: Fused, config: Config, function_for: FunctionFor, *, beside_experts: bool = False
) -> FusedFunction:
    if isinstance(spec, Concurrent):
        first, second = (_beside_experts(part, tokens, config, function_for) for part in (spec.first, spec.second))
    else:
        first, second = (function_for(part, tokens, config) for part in (spec.first, spec.second))
    # The part that decides the thread block.
    main = first
    match spec:
        case Prologue(second=specs.Gemm() as gemm):
            second = resident_function(gemm, first.shared_bytes, config, beside_experts=beside_experts)
            warps = ceil_div(produced_segments(spec.first, gemm), PROLOGUE_SEGMENTS_PER_WARP)
            main = replace(second, warps=max(second.warps, min(warps, MAX_PROLOGUE_WARPS)))
        case Epilogue() if isinstance(first, GemmFunction):
            first = replace(first, has_epilogue=True)
        case ConvRecurrence(second=specs.DeltaRecurrent(shape=shape)):
            main, second = conv_recurrence_functions(shape, spec.max_tokens, config)
        case Concurrent():
            warps, shared_bytes = max(first.warps, second.warps), max(first.shared_bytes, second.shared_bytes)
            resident_blocks = max(1, CONCURRENT_WARPS_PER_SM // warps) if tokens > 1 else 1
            main = replace(first, warps=warps, shared_bytes=shared_bytes, resident_blocks=resident_blocks)
    return FusedFunction(
        name,
        tokens,
        main.warps,
        main.shared_bytes,
        live_registers=main.live_registers,
        settings=main.settings,
        resident_blocks=main.resident_blocks,
        first=first,
        second=second,
    )


def conv_recurrence_functions(shape: specs.DeltaShape, max_tokens: int, config: Config) -> tuple[Function, Function]:
    """Returns the fused function, and its recurrence, whose window holds a whole pass."""
    tuning = replace(config.kernels.gpu.recurrence, chunk=max_tokens)
    recurrence = recurrence_function("part", shape, tuning, may_branch=max_tokens > 1)
    # The conv state precedes the window, and one flag precedes that.
    extra_bytes = 16 + (shape.conv_kernel - 1) * staged_token_bytes(shape, tuning)
    return replace(recurrence, shared_bytes=recurrence.shared_bytes + extra_bytes), recurrence


def produced_segments(producer: KernelSpec, gemm: specs.Gemm) -> int:
    """Returns how many segments one block's prologue computes. A norm needs the whole token."""
    segments = ceil_div(gemm.inputs, SEGMENT)
    return segments if isinstance(producer, specs.RmsNorm) else ceil_div(segments, gemm.result.split_k)


def _beside_experts(spec: KernelSpec, tokens: int, config: Config, function_for: FunctionFor) -> Function:
    """Returns the function of one part of a Concurrent kernel."""
    if isinstance(spec, Prologue):
        return _function("part", tokens, spec, config, function_for, beside_experts=True)
    return function_beside_experts(spec, config) if type(spec) is specs.Gemm else function_for(spec, tokens, config)
