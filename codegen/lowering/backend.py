"""What a back end supplies to the lowering: the calls of its own kernels for each fused op."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from luce.codegen.fusion.fused import (
    AddRmsNorm,
    AnyAttention,
    Embedding,
    FusedAttention,
    FusedCollapse,
    FusedLatentAttention,
    FusedLinearAttention,
    GatedActivation,
    Gemm,
    GroupedGemm,
    NativeOp,
    ProjectStreams,
)
from luce.codegen.fusion.fused_rows import FusedCompressedAttention
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.hyper_connections import project_call
from luce.codegen.lowering.row_caches import unstage_calls
from luce.codegen.plan import Call
from luce.models.gguf.quant_mix import role_of
from luce.models.graph import Value
from luce.models.ops.elementwise import Nonlinearity
from luce.models.tensor import Tensor


class Backend(ABC):
    def __init__(self, context: StageContext) -> None:
        self.context, self.plan, self.config = context, context.plan, context.config

    def calls(self, op: NativeOp) -> list[Call]:
        match op:
            case Embedding():
                return self.embedding(op)
            case AddRmsNorm():
                return self.rms_norm(op)
            case ProjectStreams():
                return [project_call(op, self.context)]
            case FusedCollapse():
                return self.collapse_streams(op)
            case Gemm():
                return self.gemm(op)
            case GroupedGemm():
                return self.grouped_gemm(op)
            case GatedActivation():
                return self.gated_activation(op)
            case FusedAttention():
                return self.attention(op)
            case FusedLatentAttention():
                return self.latent_attention(op)
            case FusedCompressedAttention():
                return [*self.compressed_attention(op), *unstage_calls(op.rows, self.context)]
            case FusedLinearAttention():
                return self.linear_attention(op)

    @abstractmethod
    def embedding(self, op: Embedding) -> list[Call]: ...

    @abstractmethod
    def rms_norm(self, op: AddRmsNorm) -> list[Call]: ...

    @abstractmethod
    def collapse_streams(self, op: FusedCollapse) -> list[Call]: ...

    @abstractmethod
    def gemm(self, op: Gemm) -> list[Call]: ...

    @abstractmethod
    def grouped_gemm(self, op: GroupedGemm) -> list[Call]: ...

    @abstractmethod
    def gated_activation(self, op: GatedActivation) -> list[Call]: ...

    @abstractmethod
    def attention(self, op: FusedAttention) -> list[Call]: ...

    @abstractmethod
    def latent_attention(self, op: FusedLatentAttention) -> list[Call]: ...

    @abstractmethod
    def compressed_attention(self, op: FusedCompressedAttention) -> list[Call]: ...

    @abstractmethod
    def linear_attention(self, op: FusedLinearAttention) -> list[Call]: ...

    @abstractmethod
    def sampler(self, logits: Value) -> list[Call]: ...

    @abstractmethod
    def compact_kv(self, op: AnyAttention) -> Call:
        """Returns the call that moves the keys and values of an accepted path together."""

    @abstractmethod
    def replay_linear_attention(self, op: FusedLinearAttention) -> Call:
        """Returns the call that advances the state along an accepted path, from the tree log."""

    @abstractmethod
    def dispatch_block_m(self) -> tuple[int, int]:
        """Returns the tokens in an M tile of a grouped GEMM, for small batches and for large ones."""


def gemm_name(matrices: Sequence[Tensor]) -> str:
    """Names a GEMM after the roles of its matrices, so ffn_gate and ffn_up give `ffn_gate_up_gemm`."""
    roles = [role_of(matrix) for matrix in matrices]
    if roles in (["output"], ["token_embd"]):
        return "lm_head_gemm"
    # Only letters reach the compiler. That also drops the number of a drafter's layer.
    words = [word for role in roles for word in re.findall("[a-z]+", role) if word not in ("blk", "weight")]
    return "_".join([*dict.fromkeys(words), "gemm"])


def activation_name(op: GatedActivation) -> str:
    return {Nonlinearity.GELU_TANH: "geglu", Nonlinearity.SQUARED_RELU: "squared_relu"}.get(op.function, "swiglu")


def norm_name(op: AddRmsNorm) -> str:
    if op.gathers_outputs:
        return "final_rms_norm"
    if not op.weight:
        return "residual_add"
    return "add_rms_norm" if op.sublayer else "rms_norm"


def latent_inputs(op: FusedLatentAttention) -> dict[str, Value]:
    """Names the four inputs of the kernels. An op that only stores has no queries, and their columns are never read."""
    return {"q": op.q or op.latent, "q_rope": op.q_rope or op.k_rope, "latent": op.latent, "k_rope": op.k_rope}
