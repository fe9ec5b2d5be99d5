"""The fusion pass, which rewrites small ops as the second level of the IR: fused ops and portable ops.

It visits the ops in order. At each one it tries the patterns, which look back at the ops that produce its inputs.
An op that a later pattern absorbs is simply left with no user, and so never runs.
"""

from collections.abc import Callable, Collection, Sequence

from luce.codegen.fusion import (
    attention,
    columns,
    compressed_attention,
    ffn,
    gemm,
    hyper_connections,
    latent_attention,
    moe,
    norms,
    recurrent,
)
from luce.codegen.fusion.context import Fusion
from luce.codegen.portable import Portable, as_portable
from luce.models.graph import Input, Value

# Returns what replaces the op, or None if the op does not end an instance of the pattern.
Pattern = Callable[[Value, Fusion], Value | None]

# The first pattern that matches wins.
PATTERNS: tuple[Pattern, ...] = (
    columns.view_or_concat,
    columns.gather_outputs,
    gemm.embedding,
    gemm.merged_linears,
    gemm.merged_expert_linears,
    gemm.batched_linear,
    moe.routing,
    moe.combine,
    norms.residual_add_and_norm,
    norms.residual_add,
    norms.residual_add_before_link,
    norms.rms_norm,
    hyper_connections.update_streams,
    hyper_connections.mixing_weights,
    hyper_connections.lagged_collapse,
    ffn.gated_activation,
    ffn.clamped_swiglu,
    ffn.squared_relu,
    attention.attention,
    attention.output_gate,
    attention.rope,
    latent_attention.latent_attention,
    compressed_attention.compress,
    compressed_attention.store_rows,
    compressed_attention.select_entries,
    compressed_attention.stored,
    compressed_attention.compressed_attention,
    recurrent.delta_net,
    recurrent.mamba,
    recurrent.short_conv,
)


def fuse(
    roots: Sequence[Value], exports: Collection[Value] = (), patterns: Sequence[Pattern] = PATTERNS
) -> dict[Value, Value]:
    """Maps each root to its fused op. Those for `exports` get a buffer of their own, so none is a view."""
    fusion = Fusion(roots, exports)
    for op in fusion.ops:
        if op not in fusion.fused:
            matches = (match for pattern in patterns if (match := pattern(op, fusion)))
            fusion.fused[op] = next(matches, None) or _unmatched(op, fusion)
    return {root: columns.dense(fusion[root]) if root in exports else fusion[root] for root in roots}


def _unmatched(op: Value, fusion: Fusion) -> Value:
    if isinstance(op, Input):
        return op
    portable = op if isinstance(op, Portable) else as_portable(op)
    return portable.with_inputs({name: fusion[value] for name, value in portable.inputs.items()})
