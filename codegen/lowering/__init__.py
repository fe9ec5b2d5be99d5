"""Lowers a program to a plan: fuses each stage, and turns each fused op into kernel calls on buffers."""

from collections.abc import Callable, Sequence

from luce.codegen.fusion import fuse
from luce.codegen.fusion.fused import (
    Embedding,
    FusedAttention,
    FusedLatentAttention,
    FusedLinearAttention,
    MoeCombine,
    MoeRoute,
    NativeOp,
)
from luce.codegen.fusion.fused_rows import FusedCompress, FusedSelectEntries, FusedStoreRows
from luce.codegen.layer_cuts import layer_cuts
from luce.codegen.liveness import assign_offsets
from luce.codegen.lowering.backend import Backend
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.indexer import select_calls
from luce.codegen.lowering.limits import require_runnable
from luce.codegen.lowering.moe import MoeLowering, allocate_expert_link, export_usage_counts
from luce.codegen.lowering.portable import portable_call
from luce.codegen.lowering.row_caches import commit_compressor_call, commit_rows_call, compress_call, store_calls
from luce.codegen.plan import Buffer, Call, Export, Plan
from luce.codegen.portable import Portable
from luce.codegen.program import (
    ACCEPT,
    BODY,
    BUILD_TREE,
    COMMIT,
    DRAFT,
    EMBEDDINGS,
    HEAD,
    LOGITS,
    Program,
    ReceivedRoutes,
)
from luce.conf.schema import Config
from luce.models.caches import Commit
from luce.models.graph import Value

# Every build has these stages, even if they are empty. The order is that of templates/common/program.h.
RUNTIME_STAGES = (BODY, HEAD, COMMIT, DRAFT, BUILD_TREE, ACCEPT)


def lower(
    program: Program,
    config: Config,
    backend: Callable[[StageContext], Backend],
    rewrite: Callable[[Plan, Config], None] | None = None,
) -> Plan:
    """`rewrite` may change the calls in place, before the buffers get their offsets."""
    plan = Plan(program.weight_groups, program.offloaded_layers(), {name: [] for name in RUNTIME_STAGES})
    usage_counts = export_usage_counts(plan)
    plan.expert_link = allocate_expert_link(plan, program, config.batch.tokens)
    for name, value in program.inputs.items():
        buffer = plan.export_memory(name, value.dtype.itemsize * config.batch.tokens * value.width)
        plan.exports[name] = Export(buffer, value.width, value.width, config.batch.tokens)
    inputs: dict[Value, Buffer] = {value: plan.exports[name].buffer for name, value in program.inputs.items()}
    committed: set[str] = set()

    for name, stage in program.stages.items():
        roots = fuse(stage.roots, stage.exports.values())
        exports = {export_name: roots[value] for export_name, value in stage.exports.items()}
        context = StageContext(plan, config, roots.values(), exports.values(), inputs, all_outputs=stage.all_outputs)
        if stage.all_outputs:
            plan.all_output_stages.add(name)
        elif context.on_outputs and name != BODY:
            raise TypeError(f"only the body has a head, so the stage {name} cannot gather outputs")
        kernels = backend(context)
        moe = MoeLowering(context, kernels.dispatch_block_m(), usage_counts)
        for op in context.ops:
            require_runnable(op, on_outputs=op in context.on_outputs)
            target = HEAD if name == BODY and op in context.on_outputs else name
            plan.stages.setdefault(target, []).extend(_calls(op, kernels, moe))
            plan.stages[COMMIT] += _commit_calls(op, kernels, committed)
        if LOGITS in exports:
            plan.stages[HEAD] += kernels.sampler(exports[LOGITS])
        for export_name, root in exports.items():
            plan.exports[export_name] = context.export(root, program.export_aliases.get(export_name, export_name))
        for op in context.ops:
            if isinstance(op, Embedding) and op.takes_given:
                plan.exports[EMBEDDINGS] = context.prewritten(op)
    if rewrite:
        rewrite(plan, config)
    plan.region_bytes = assign_offsets(plan, pools_slots=program.pools_slots)
    plan.layer_cuts = layer_cuts(plan, program.network.layers)
    return plan


def _calls(op: Value, kernels: Backend, moe: MoeLowering) -> Sequence[Call]:
    if isinstance(op, Portable):
        return [portable_call(op, kernels.context)]
    if isinstance(op, MoeRoute):
        return moe.route(op)
    if isinstance(op, ReceivedRoutes):
        return [moe.receive(op)]
    if isinstance(op, MoeCombine):
        return [moe.combine(op)]
    if isinstance(op, FusedCompress):
        return [compress_call(op, kernels.context)]
    if isinstance(op, FusedStoreRows):
        return store_calls(op, kernels.context)
    if isinstance(op, FusedSelectEntries):
        return select_calls(op, kernels.context)
    if isinstance(op, NativeOp):
        return kernels.calls(op)
    return []  # Inputs, views and second results already lie in a buffer.


def _commit_calls(op: Value, kernels: Backend, committed: set[str]) -> list[Call]:
    """Derives the commit from the caches that the op declares. A shared cache is committed only once."""
    caches = [cache for cache in op.caches(kernels.config.kv.types) if not (cache.shared and cache.name in committed)]
    committed.update(cache.name for cache in caches if cache.shared)
    calls = []
    for commit in dict.fromkeys(cache.commit for cache in caches):
        match commit, op:
            case Commit.COMPACT, FusedAttention() | FusedLatentAttention():
                calls.append(kernels.compact_kv(op))
            case Commit.COMPACT, FusedStoreRows():
                calls.append(commit_rows_call(op, kernels.context))
            case Commit.REPLAY, FusedStoreRows() | FusedCompress():
                calls.append(commit_compressor_call(op, kernels.context))
            case Commit.REPLAY, FusedLinearAttention():
                calls.append(kernels.replay_linear_attention(op))
            case Commit.REPLAY, Portable():
                calls.append(portable_call(op, kernels.context, is_commit=True))
            case _:
                raise TypeError(f"no kernel can {commit} the cache of {op}")
    return calls
