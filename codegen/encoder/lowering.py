"""Lowers a vision network to a plan. Each stage has a weight group of its own name, which starts unallocated."""

from collections.abc import Callable
from dataclasses import replace

from luce.codegen.encoder.fusion import encoder_patterns
from luce.codegen.encoder.ops import GRID, GRID_OPERAND, PIXELS, CachedAttention, patch_bytes
from luce.codegen.encoder.program import PROJECTOR, encoder_stages
from luce.codegen.formats import require_supported
from luce.codegen.fusion import fuse
from luce.codegen.layer_cuts import layer_cuts
from luce.codegen.liveness import assign_offsets
from luce.codegen.lowering import RUNTIME_STAGES
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.portable import portable_call
from luce.codegen.plan import SCRATCH, Buffer, Call, Export, Plan, ceil_div
from luce.codegen.portable import Portable
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.errors import LuceError
from luce.models.graph import Dtype, Value, schedule
from luce.models.ops.linear import Linear
from luce.models.ops.vision import EncoderAttention
from luce.models.vision.network import VisionNetwork

# Returns a back end's calls for a fused op that is not portable.
NativeCalls = Callable[[Value, StageContext], list[Call]]

# Every back end copies or multiplies this many columns at a time.
COLUMN_ALIGNMENT = 8
MAX_HEAD_DIM = 128


def merged_chunk_tokens(chunk_patches: int, merge_size: int) -> int:
    """Returns the max tokens of a pass of the projector, whose rows are much wider than the layers'."""
    return ceil_div(chunk_patches, merge_size**2)


def lower_encoder(network: VisionNetwork, config: Config, native_calls: NativeCalls) -> Plan:
    """`batch.tokens` is the max patches of a chunk."""
    _require_runnable(network)
    on_cpu, chunk = config.hardware.backend is Backend.cpu, config.batch.tokens
    stages = encoder_stages(network, Dtype.FLOAT if on_cpu else Dtype.FP16)
    groups = {tensor: name for name, stage in stages.items() for op in schedule(stage.roots) for tensor in op.weights}
    plan = Plan(groups, stages={name: [] for name in (*RUNTIME_STAGES, *stages)}, defers_weights=True)
    _export_input(plan, GRID, GRID_OPERAND.nbytes, rows=1)
    _export_input(plan, PIXELS, patch_bytes(network.patch_size), rows=chunk)

    for name, stage in stages.items():
        tokens = merged_chunk_tokens(chunk, network.merge_size) if name == PROJECTOR else chunk
        roots = fuse(stage.roots, stage.exports.values(), encoder_patterns(chunk, on_cpu=on_cpu))
        exports = {export_name: roots[value] for export_name, value in stage.exports.items()}
        sized = replace(config, batch=replace(config.batch, tokens=tokens))
        context = StageContext(plan, sized, roots.values(), exports.values(), {}, all_outputs=False)
        for op in context.ops:
            plan.stages[name] += [portable_call(op, context)] if isinstance(op, Portable) else native_calls(op, context)
        plan.exports |= {export_name: context.export(root, export_name) for export_name, root in exports.items()}
    plan.region_bytes = assign_offsets(plan)
    plan.layer_cuts = layer_cuts(plan, ())
    return plan


def attention_operands(op: CachedAttention, context: StageContext) -> dict[str, Buffer]:
    return {
        "out": context.output(op, "attention"),
        "queries": context.cache(op, op.source.queries),
        "kv": context.cache(op, op.source.kv),
        "grid": context.plan.exports[GRID].buffer,
    }


def _export_input(plan: Plan, name: str, row_bytes: int, rows: int) -> None:
    words = row_bytes // Dtype.FLOAT.itemsize
    plan.exports[name] = Export(plan.named(SCRATCH, name, rows * row_bytes), words, words, rows)


def _require_runnable(network: VisionNetwork) -> None:
    for op in (op for block in network.blocks for op in block.ops):
        for tensor in op.weights:
            require_supported(tensor, packed=isinstance(op, Linear) and tensor is op.weight)
        if isinstance(op, Linear) and op.x.width % COLUMN_ALIGNMENT:
            raise _refusal(f"a width of {op.x.width}; luce needs a multiple of {COLUMN_ALIGNMENT}")
        if isinstance(op, EncoderAttention) and (op.head_dim % COLUMN_ALIGNMENT or op.head_dim > MAX_HEAD_DIM):
            raise _refusal(f"heads of {op.head_dim}; luce needs a multiple of {COLUMN_ALIGNMENT} up to {MAX_HEAD_DIM}")


def _refusal(shape: str) -> LuceError:
    return LuceError(f"the vision encoder has {shape}, so set model.projector=none or choose another model")
