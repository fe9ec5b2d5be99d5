"""Refuses the shapes and the weight types that the kernels cannot run."""

from luce.codegen.formats import require_supported
from luce.codegen.fusion.columns import COLUMN_ALIGNMENT
from luce.codegen.fusion.fused import (
    AnyAttention,
    Embedding,
    FusedAttention,
    FusedCollapse,
    FusedLatentAttention,
    FusedLinearAttention,
    Gemm,
    GroupedGemm,
    MoeRoute,
)
from luce.codegen.fusion.fused_rows import FusedCompressedAttention, FusedSelectEntries, FusedStoreRows
from luce.codegen.portable import Portable, RawWeights
from luce.errors import LuceError
from luce.models.graph import Value
from luce.models.tensor import Tensor

# No weight tile may span two experts or two heads, and a CPU's tile has up to this many outputs.
EXPERT_ALIGNMENT = 64
# On a GPU, four warps divide a latent key into whole K steps, and a value into whole pairs of fragments.
LATENT_KEY_ALIGNMENT, LATENT_VALUE_ALIGNMENT = 64, 128
# A recurrent state's columns are the rows of an MMA, and the lanes of a CPU's widest vector.
STATE_COLUMN_ALIGNMENT = 16


def require_runnable(op: Value, *, on_outputs: bool) -> None:
    if on_outputs and isinstance(op, GroupedGemm | AnyAttention | FusedStoreRows | FusedLinearAttention):
        raise TypeError(f"{op} needs every token of the batch, so it cannot be part of the head")
    matrices = _matrices_of(op)
    for tensor in op.weights:
        if not (isinstance(op, MoeRoute) and tensor is op.token_table):  # It holds integers, not weights.
            require_supported(tensor, packed=tensor in matrices)
        if tensor.scale and not _applies_weight_scales(op):
            raise LuceError(f"luce cannot apply the tensor {tensor.scale.name!r}; use a file of another quant")
    match op:
        case Gemm():
            _require_multiple("a width", op.matrices[0].inputs)
            if op.batch > 1:
                _require_multiple("a head size", op.matrices[0].outputs, EXPERT_ALIGNMENT)
        case GroupedGemm():
            _require_multiple("a width", op.matrices[0].inputs)
            for matrix in op.matrices:
                _require_multiple("an expert's width", matrix.outputs, EXPERT_ALIGNMENT)
        case FusedAttention():
            _require_multiple("a head size", op.head_dim)
        case FusedLatentAttention():
            _require_multiple("a RoPE key", op.k_rope.width, LATENT_KEY_ALIGNMENT)
            _require_multiple("a latent", op.latent.width, LATENT_KEY_ALIGNMENT)
            _require_multiple("a latent value", op.value_dim, LATENT_VALUE_ALIGNMENT)
        case FusedCollapse():
            _require_multiple("a width", op.width)
        case FusedStoreRows(cache=cache):
            _require_multiple("a cache row", cache.size)
            if cache.trained_format and cache.trained_format.hadamard and cache.size.bit_count() != 1:
                raise LuceError(f"the model has index keys of {cache.size}; luce needs a power of two")
        case FusedSelectEntries(candidates=candidates) if candidates and candidates.top_k <= op.top_k:
            raise TypeError(f"{op} needs more candidate blocks than the entries that it selects")
        case FusedCompressedAttention():
            _require_multiple("a head size", op.head_dim, LATENT_VALUE_ALIGNMENT)
        case FusedLinearAttention(shape=shape):
            _require_multiple("a state size" if shape.is_mamba else "a head size", shape.key_dim)
            _require_multiple("a head size", shape.value_dim, STATE_COLUMN_ALIGNMENT)
            _require_multiple("a norm size", shape.norm_size)


def _applies_weight_scales(op: Value) -> bool:
    """A grouped GEMM's accumulators start from its biases, which its epilogue would scale too."""
    return (isinstance(op, Gemm) and op.batch == 1) or (isinstance(op, GroupedGemm) and not any(op.biases))


def _matrices_of(op: Value) -> tuple[Tensor, ...]:
    """Lists the weights that may be quantized. Any other is converted to floats when it is loaded."""
    match op:
        case Embedding():
            return (op.table,)
        case Gemm() | GroupedGemm():
            return op.matrices
        case Portable():
            return tuple(operand.tensor for operand in op.operands.values() if isinstance(operand, RawWeights))
    return ()


def _require_multiple(what: str, size: int, factor: int = COLUMN_ALIGNMENT) -> None:
    if size % factor:
        raise LuceError(f"the model has {what} of {size}; luce needs a multiple of {factor}, so choose another model")
