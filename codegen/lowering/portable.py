"""Lowers a portable op, which is the same for every back end: its spec is generated from its record."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from luce.codegen.constants import pascal_case
from luce.codegen.kernel_spec import FLOATS_IN, Access, Operand, PortableSpec
from luce.codegen.lowering.context import StageContext
from luce.codegen.plan import SCRATCH, Argument, Call
from luce.codegen.portable import CacheContents, Portable, RawWeights, Scratch, TreeLog
from luce.models.caches import Cache
from luce.models.graph import Dtype, Value
from luce.models.tensor import Tensor

CTYPES = {
    Dtype.FLOAT: "float",
    Dtype.ROUTE: "ExpertChoice",
    Dtype.BLOCK_MASK: "uint64_t",
    Dtype.INDEX: "int32_t",
    Dtype.FP16: "Float16",
}

Binding = tuple[Operand, Argument]
NO_BINDINGS: Mapping[str, Binding] = MappingProxyType({})


def portable_call(
    op: Portable,
    context: StageContext,
    *,
    result: Value | None = None,
    extra: Mapping[str, Binding] = NO_BINDINGS,
    is_commit: bool = False,
) -> Call:
    """`result` is the fused op that `op` stands for, if that is another. `extra` adds bound operands."""
    result = result or op
    constants = {**op.constants, "outputs_only": result in context.on_outputs}
    if op.caches(context.config.kv.types):
        constants["is_commit"] = is_commit
    bindings: dict[str, Binding] = {}
    if op.width and not is_commit:
        out = context.bind(result, context.buffer(op.into)) if op.into else context.output(result, op.template)
        bindings["out"] = Operand(f"{CTYPES[op.dtype]}*", Access.UPDATE if op.into else Access.WRITE), out
    for name, operand in op.operands.items():
        constants[f"has_{name}"] = operand is not None
        if operand is None or (is_commit and isinstance(operand, Value)):
            bindings[name] = FLOATS_IN, None
        elif isinstance(operand, Value) and operand.dtype is Dtype.FLOAT:
            constants[name] = context.input_layout(operand)
            bindings[name] = Operand(f"Input<{pascal_case(name)}>"), context.buffer(operand)
        else:
            bindings[name] = _bind_pointer(operand, result, context)
    bindings |= extra

    operands = tuple((name, operand) for name, (operand, _) in bindings.items())
    spec = PortableSpec(op.template, tuple(constants.items()), operands, op.warps, op.shared_bytes)
    name = f"{op.template}_commit" if is_commit else op.template
    call = context.plan.call(spec, name, **{name: buffer for name, (_, buffer) in bindings.items()})
    return replace(call, writes_batch=not op.width and not is_commit)


def _bind_pointer(
    operand: Value | Tensor | RawWeights | Scratch | TreeLog | Cache | CacheContents,
    owner: Value,
    context: StageContext,
) -> Binding:
    plan = context.plan
    match operand:
        case Value():
            return Operand(f"const {CTYPES[operand.dtype]}*"), context.buffer(operand)
        case Tensor():
            return FLOATS_IN, plan.floats(operand)
        case RawWeights():
            return Operand("const uint8_t*"), plan.raw(operand.tensor)
        case Cache():
            return Operand("float*", Access.UPDATE), context.cache(owner, operand)
        case TreeLog():
            return Operand("float*", Access.UPDATE), context.tree_log(owner, operand.token_bytes)
        case CacheContents():
            return FLOATS_IN, context.cache(owner, operand.cache)
        case Scratch():
            buffer = plan.named(SCRATCH, operand.name, operand.nbytes)
            if operand.writable:
                return Operand(f"{operand.ctype}*", Access.UPDATE), buffer
            return Operand(f"const {operand.ctype}*"), buffer
