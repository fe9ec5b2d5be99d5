"""SwiGLU and GeGLU over the result of a merged gate and up GEMM, and the squared ReLU over that of an up GEMM."""

from luce.codegen.fusion.columns import COLUMN_ALIGNMENT, as_view
from luce.codegen.fusion.context import Fusion
from luce.codegen.fusion.fused import GatedActivation, Gemm
from luce.models.graph import Mul, Value
from luce.models.ops.elementwise import Activation, ClampedSwiglu, Nonlinearity, SwigluClamp
from luce.models.ops.moe import ExpertLinear


def gated_activation(op: Value, fusion: Fusion) -> Value | None:
    if not (isinstance(op, Mul) and isinstance(op.x, Activation)):
        return None
    if op.x.function not in (Nonlinearity.SILU, Nonlinearity.GELU_TANH):
        return None
    gate, up, function = fusion[op.x.x], fusion[op.y], op.x.function
    return _on_merged_gate_and_up(gate, up, function) or _on_separate_up(gate, up, function)


def clamped_swiglu(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, ClampedSwiglu):
        return None
    return _on_merged_gate_and_up(fusion[op.gate], fusion[op.up], Nonlinearity.SILU, op.clamp)


def _on_merged_gate_and_up(
    gate: Value, up: Value, function: Nonlinearity, clamp: SwigluClamp | None = None
) -> GatedActivation | None:
    gate, up = as_view(gate), as_view(up)
    size, groups = gate.size, gate.groups
    stride = 2 * size if groups > 1 else 0
    found = [(each.x, each.offset, each.size, each.groups, each.stride) for each in (gate, up)]
    expected = [(gate.x, offset, size, groups, stride) for offset in (0, size)]
    if found != expected or size % COLUMN_ALIGNMENT:
        return None
    return GatedActivation(gate.x, size, groups, function, clamp)


def _on_separate_up(gate: Value, up: Value, function: Nonlinearity) -> GatedActivation | None:
    """Gemma 4's per-layer input is such an `up`."""
    columns = as_view(up)
    is_aligned = all(each % COLUMN_ALIGNMENT == 0 for each in (gate.width, columns.offset, columns.x.width))
    if not isinstance(gate, Gemm) or up.width != gate.width or columns.groups > 1 or not is_aligned:
        return None
    return GatedActivation(gate, gate.width, 1, function, up=up)


def squared_relu(op: Value, fusion: Fusion) -> Value | None:
    if not (isinstance(op, Activation) and op.function is Nonlinearity.SQUARED_RELU):
        return None
    up = as_view(fusion[op.x])
    # The experts' down projection reads a group of quantized activations for each.
    groups = op.x.routes.width if isinstance(op.x, ExpertLinear) else 1
    size = op.width // groups
    if up.offset or up.groups > 1 or size % COLUMN_ALIGNMENT:
        return None
    return GatedActivation(up.x, size, groups, op.function)
