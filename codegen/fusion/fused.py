"""The fused ops. Each stands for a group of small ops, and each back end has tuned kernels for it."""

from dataclasses import dataclass

from luce.codegen.constants import NO_ROTARY, Rotary
from luce.codegen.fusion.fused_rows import FusedCompressedAttention
from luce.conf.schema.context import KvType
from luce.models.caches import Cache
from luce.models.graph import Dtype, Value, op
from luce.models.ops.attention import Temperature, kv_cache
from luce.models.ops.elementwise import Nonlinearity, SwigluClamp
from luce.models.ops.hyper_connections import Streams
from luce.models.ops.latent_attention import LatentAttention
from luce.models.ops.moe import Scoring
from luce.models.ops.states import conv_state, recurrent_state
from luce.models.tensor import Tensor, with_scales


@op
class Embedding(Value):
    table: Tensor
    scale: float = 1.0
    # As in Embed. A given embedding is not scaled.
    takes_given: bool = False

    def output_width(self) -> int:
        return self.table.inputs


@op
class AddRmsNorm(Value):
    """Computes RMSNorm(residual; weight), where residual = (x + RMSNorm(sublayer; post_norm_weight)) * residual_scale.

    Each part of the residual that has no operand is left out. With no sublayer, x may be a view.
    With no weight, the result is the residual itself.
    """

    x: Value
    weight: Tensor | None
    eps: float
    sublayer: Value | None = None
    post_norm_weight: Tensor | None = None
    residual_scale: Tensor | None = None
    # Whether it computes only the tokens that need logits.
    gathers_outputs: bool = False
    post_norm_eps: float = 0.0
    # Multiplies the sublayer's output as it is added.
    sublayer_scale: float = 1.0


@op
class SecondResult(Value):
    """A value that another op's kernel writes beside its own."""

    producer: Value


@op
class Residual(SecondResult):
    """The second result of an AddRmsNorm."""


@op
class ProjectStreams(Value):
    """Multiplies the streams by a mixing matrix, and leaves split-K partials that only a FusedCollapse reads.

    With `y` and `mixing`, the streams are first updated as by UpdateStreams. There may then be no matrix.
    Its width is that of the streams, and the partials have a layout of their own (templates/common/stream_mixing.h).
    """

    x: Value
    streams: Streams
    weight: Tensor | None
    y: Value | None = None
    mixing: Value | None = None


@op
class UpdatedStreams(SecondResult):
    """The second result of a ProjectStreams."""


@op
class FusedCollapse(Value):
    """CollapseStreams, and an optional RMSNorm. With `projected`, it also finishes the MixingWeights of x."""

    x: Value
    streams: Streams
    is_lagged: bool
    projected: Value | None = None
    bias: Tensor | None = None
    scales: Tensor | None = None
    mixing_norm_eps: float = 0.0
    mixing_eps: float = 0.0
    sinkhorn_iterations: int = 0
    norm: Tensor | None = None
    norm_eps: float = 0.0

    def output_width(self) -> int:
        return self.streams.size


@op
class Mixing(SecondResult):
    """The second result of a FusedCollapse."""

    producer: FusedCollapse

    def output_width(self) -> int:
        assert self.producer.bias
        return self.producer.bias.size


@op
class Gemm(Value):
    """Multiplies one input by several matrices, each of its own quant type, and lays the results side by side.

    A batched GEMM has one tensor, with a matrix for each group of x. Only then may x be a view.
    """

    x: Value
    matrices: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]
    # Above 0, the epilogue applies softcap * tanh(result / softcap).
    softcap: float = 0.0
    # If set, only this many leading rows of a matrix are read.
    max_outputs: int | None = None
    # The epilogue multiplies by this before any softcap.
    scale: float = 1.0

    def output_width(self) -> int:
        return self.batch * sum(min(matrix.outputs, self.max_outputs or matrix.outputs) for matrix in self.matrices)

    @property
    def batch(self) -> int:
        return self.matrices[0].matrices

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return (*with_scales(self.matrices), *filter(None, self.biases))


@op
class GroupedGemm(Value):
    """Is a Gemm for each expert that a token is routed to. The result has a group of columns for each."""

    x: Value
    routes: Value
    matrices: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]

    def output_width(self) -> int:
        return self.routes.width * sum(matrix.outputs for matrix in self.matrices)

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return (*with_scales(self.matrices), *filter(None, self.biases))

    @property
    def input_groups(self) -> int:
        """The experts either share one input, or have a group of x each."""
        return self.x.width // self.matrices[0].inputs


@op
class GatedActivation(Value):
    """SwiGLU or GeGLU. x starts with `groups` pairs [gate | up], and each gives function(gate) * up.

    The squared ReLU has no gate, so each of its groups is just `up`.
    """

    x: Value
    size: int
    groups: int
    function: Nonlinearity
    # With this it is the small op ClampedSwiglu.
    clamp: SwigluClamp | None = None
    # With this, x starts with one gate. It may be a view of consecutive columns.
    up: Value | None = None

    def output_width(self) -> int:
        return self.groups * self.size

    @property
    def is_squared_relu(self) -> bool:
        return self.function is Nonlinearity.SQUARED_RELU


@dataclass(frozen=True)
class QkvColumns:
    """Where attention finds its inputs within one buffer. Query heads lie `q_stride` apart."""

    q_offset: int
    q_stride: int
    k_offset: int
    v_offset: int


@dataclass(frozen=True)
class OutputGate:
    """Multiplies attention's output. The gates of head h start at column offset + h * stride of the QKV buffer."""

    # A gate for each dimension of the head, through a sigmoid.
    elementwise: bool = False
    # One gate for the head, through a softplus.
    per_head: bool = False
    offset: int = 0
    stride: int = 0


@op
class FusedAttention(Value):
    """QK-norm, RoPE, the KV cache write, attention and its gate. With no query heads, it only writes the cache."""

    qkv: Value
    columns: QkvColumns
    heads: int
    kv_heads: int
    head_dim: int
    q_norm: Tensor | None
    k_norm: Tensor | None
    # Whether the values pass through an RMSNorm with no weight.
    value_norm: bool
    eps: float
    rotary: Rotary
    frequency_factors: Tensor | None
    shared_cache: str | None
    ring_window: int | None
    # The rest is as in the small op, Attention.
    softmax_scale: float = 1.0
    window: int | None = None
    causal: bool = True
    block_mask: Value | None = None
    block_tokens: int = 0
    gate: OutputGate = OutputGate()
    sinks: Tensor | None = None
    temperature: Temperature = Temperature()
    writes_kv: bool = True
    bidirectional_images: bool = False

    def output_width(self) -> int:
        return self.heads * self.head_dim

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        return (kv_cache(self.kv_heads, self.head_dim, kv_types, self.shared_cache, self.ring_window),)


@op
class FusedLatentAttention(LatentAttention):
    """The small op LatentAttention, after an RMSNorm of the latent and RoPE. Any input may be a view."""

    norm: Tensor | None = None
    norm_eps: float = 0.0
    rotary: Rotary = NO_ROTARY


@dataclass(frozen=True)
class Columns:
    """Where an input lies within a buffer. The fields are those of a View."""

    offset: int
    group_size: int
    group_stride: int


@dataclass(frozen=True)
class LinearAttentionColumns:
    q: Columns
    k: Columns
    v: Columns
    z: Columns
    beta: Columns
    alpha: Columns


@dataclass(frozen=True)
class LinearAttentionShape:
    """templates/common/linear_attention.h says how Mamba-2 maps to DeltaNet's terms."""

    is_mamba: bool
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int
    grouped_heads: bool
    columns: LinearAttentionColumns

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def norm_size(self) -> int:
        """DeltaNet normalizes each head, and Mamba-2 the heads of a group together."""
        return self.value_size // self.key_heads if self.is_mamba else self.value_dim

    def __str__(self) -> str:
        return f"{self.value_heads}/{self.key_heads} heads of {self.value_dim}"


@op
class FusedLinearAttention(Value):
    """The small op GatedDeltaNet or Mamba2, with all its inputs in one buffer."""

    x: Value
    shape: LinearAttentionShape
    conv_weight: Tensor
    decay: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float
    # Only Mamba-2 has these.
    conv_bias: Tensor | None = None
    skip: Tensor | None = None

    def output_width(self) -> int:
        return self.shape.value_size

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        return conv_state(self.conv_weight), recurrent_state(self.shape.key_dim, self.width)


@op
class MoeRoute(Value):
    """The small op Route, on logits times `logit_scale`. It also fills the dispatch table of the grouped GEMMs."""

    logits: Value
    top_k: int
    scoring: Scoring
    selection_bias: Tensor | None
    scaling_factor: float
    expert_scales: Tensor | None
    logit_scale: float
    token_table: Tensor | None = None
    image_bias: Tensor | None = None

    def output_width(self) -> int:
        return self.top_k

    def output_dtype(self) -> Dtype:
        return Dtype.ROUTE


@op
class MoeCombine(Value):
    """Computes RMSNorm(routed; routed_norm) + RMSNorm(shared * sigmoid(shared_gate); shared_norm).

    `routed` is the weighted sum of the experts' outputs in x. Each part that has no operand is left out.
    """

    x: Value
    routes: Value
    routed_norm: Tensor | None = None
    shared: Value | None = None
    shared_gate: Value | None = None
    shared_norm: Tensor | None = None
    eps: float = 0.0

    def output_width(self) -> int:
        return self.x.width // self.routes.width


AnyAttention = FusedAttention | FusedLatentAttention
# The ops that each back end lowers to kernels of its own. The two MoE ops become portable ops.
NativeOp = (
    Embedding
    | AddRmsNorm
    | ProjectStreams
    | FusedCollapse
    | Gemm
    | GroupedGemm
    | GatedActivation
    | AnyAttention
    | FusedCompressedAttention
    | FusedLinearAttention
)
