"""Generates the Megakernel from a plan's kernels. It runs the graph executor's ops, all with one thread block size."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from luce.codegen.extensions import Extension
from luce.codegen.gpu import specs
from luce.codegen.gpu.functions import DIM_WARPS, Function
from luce.codegen.gpu.kernels import function_for, kernel_header
from luce.codegen.gpu.layout import mma_tokens
from luce.codegen.gpu.specs.fused import Fused
from luce.codegen.kernel_spec import KernelSpec
from luce.codegen.plan import Call, Kernel, Plan, round_up
from luce.codegen.program import ACCEPT, BODY, BUILD_TREE, COMMIT, DRAFT, HEAD
from luce.codegen.project import render, verbatim
from luce.conf.schema import Config
from luce.conf.schema.gpu_kernels import AttentionBlock
from luce.errors import LuceError
from luce.optimizations.megakernel.dependencies import find_dependencies

TEMPLATES = Path(__file__).parent / "templates"
# The stages of a speculative step, in order. Whatever the Megakernel runs is a contiguous part of them.
STEP = (DRAFT, BUILD_TREE, BODY, HEAD, ACCEPT, COMMIT)
# Shared memory for the interpreter, beside the ops' own.
INTERPRETER_KIB = 2
# Instructions are numbered in 16 bits.
MAX_CALLS = 2**16 - 1


@dataclass(frozen=True)
class StepCall:
    stage: str
    # The call's index within its stage.
    index: int
    call: Call


def extend_gpu(plan: Plan, config: Config) -> Extension | None:
    settings = config.megakernel
    if not settings.enabled:
        return None
    ops_config, step = _op_config(config), mma_tokens(config.hardware.matrix)
    files, variants = verbatim("megakernel/*.h", folder=TEMPLATES), []
    # One token has fused kernels of its own. Beyond that, there is one variant for each number of MMA tiles along M.
    limit = min(settings.max_tokens, config.batch.tokens)
    for tokens in sorted({1, *(min(m, limit) for m in range(step, round_up(limit, step) + 1, step))}):
        variant, variant_files = _variant(plan, tokens, ops_config)
        variant.require_fit(config)
        variants.append(variant)
        files |= variant_files
    values = {"variants": variants, "blocks": config.hardware.compute_units, "timeout_ms": settings.timeout_ms}
    files["megakernel/open.cu"] = render("megakernel/open.cu.j2", TEMPLATES, **values)
    return Extension(files, variants, open_executor="open_megakernel")


def _variant(plan: Plan, tokens: int, config: Config) -> tuple[Function, dict[str, str]]:
    name, warps = f"megakernel_m{tokens}", config.megakernel.warps

    @cache
    def function_of(kernel: Kernel) -> Function:
        return replace(function_for(kernel, tokens, config), name=f"{name}_{kernel.name}", warps=warps)

    # A draft block has more tokens than the smallest variants take.
    stages = [stage for stage in STEP if tokens > 1 or stage in (BODY, HEAD)]
    calls = [
        StepCall(stage, index, call)
        for stage in stages
        for index, call in enumerate(plan.stages[stage])
        if call.serves(tokens) and function_of(call.kernel).min_tokens <= tokens
    ]
    if len(calls) > MAX_CALLS:
        raise LuceError(
            f"a step of this model has {len(calls)} calls, too many for the Megakernel; set megakernel.enabled=false"
        )
    functions = {each.call.kernel: function_of(each.call.kernel) for each in calls}
    op_bytes = round_up(max(function.shared_bytes for function in functions.values()), 16)
    variant = Function(
        name,
        tokens,
        warps,
        op_bytes + 1024 * INTERPRETER_KIB,
        live_registers=max(function.live_registers for function in functions.values()),
        settings="megakernel",
    )
    files = {f"megakernel/{name}/{k.name}.h": kernel_header(k, [function]) for k, function in functions.items()}
    files[f"megakernel/{name}.cu"] = render(
        "megakernel/variant.cu.j2",
        TEMPLATES,
        variant=variant,
        functions=functions,
        op_bytes=op_bytes,
        gemms=[kernel for kernel in functions if _has_gemm(kernel.spec)],
        calls=zip(calls, find_dependencies([each.call for each in calls]), strict=True),
    )
    return variant, files


def _has_gemm(spec: KernelSpec) -> bool:
    return _has_gemm(spec.first) or _has_gemm(spec.second) if isinstance(spec, Fused) else isinstance(spec, specs.Gemm)


def _op_config(config: Config) -> Config:
    """Returns the settings from which the Megakernel's ops are specialised. The graph executor keeps `config`.

    No op may want more warps than the Megakernel's thread block has.
    That block is alone on its SM, so its ops get all the shared memory that the interpreter leaves.
    """
    settings, gpu = config.megakernel, config.kernels.gpu
    warps, compressed = settings.warps, gpu.attention.compressed
    query_warps = min(gpu.attention.latent.decode_query_warps, warps // DIM_WARPS)  # of latent attention
    small_m = replace(
        gpu.small_m,
        blocks_per_sm=1,
        shared_kib=settings.shared_kib,
        max_warps=warps,
        prefetch_in_flight_kib=settings.prefetch_in_flight_kib,
    )
    ops = replace(
        gpu,
        small_m=small_m,
        warpgroup=replace(gpu.warpgroup, enabled=False),
        norm_warps=warps,
        sampler_warps=warps,
        elementwise_warps=warps,
        experts=replace(gpu.experts, tiles=warps),
        recurrence=replace(gpu.recurrence, warps=min(gpu.recurrence.warps, 2 ** (warps.bit_length() - 1))),
        attention=replace(
            gpu.attention,
            decode=_attention_block(gpu.attention.decode, warps),
            prefill=_attention_block(gpu.attention.prefill, warps),
            latent=replace(gpu.attention.latent, decode_query_warps=query_warps, prefill_query_warps=query_warps),
            compressed=replace(compressed, query_warps=min(compressed.query_warps, warps // DIM_WARPS)),
            # Its mbarriers would have to be invalidated before the next op reuses their memory.
            transposed=replace(gpu.attention.transposed, ping_pong=False),
        ),
    )
    hardware = replace(config.hardware, shared_kib=config.hardware.shared_kib - INTERPRETER_KIB, dependent_launch=False)
    return replace(config, hardware=hardware, kernels=replace(config.kernels, gpu=ops))


def _attention_block(block: AttentionBlock, warps: int) -> AttentionBlock:
    # With more than eight warps, a thread has too few registers for a whole head.
    dim_warps = 4 if warps > 8 else min(block.dim_warps, warps)
    return replace(block, dim_warps=dim_warps, query_warps=warps // dim_warps)
