"""The ops that a model is made of. Families list them; the NumPy reference and every back end implement them.

An op maps rows (tokens) of named values to rows of another. Layers reuse the names, so a name is also a buffer.
"""

from dataclasses import dataclass
from math import prod

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


@dataclass(frozen=True)
class Tensor:
    """One entry of a GGUF tensor table. The shape is in NumPy's order: a matrix is (outputs, inputs)."""

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.size // block * block_bytes


@dataclass(frozen=True)
class Value:
    """`width` floats for each row. Names come from luce's source, never from a model file."""

    name: str
    width: int


@dataclass(frozen=True)
class Embed:
    """out = table[token]"""

    table: Tensor
    out: Value


@dataclass(frozen=True)
class Norm:
    """x += branch, when there is one; then out = rms(x) * weight."""

    x: Value
    branch: Value | None
    weight: Tensor
    eps: float
    out: Value


@dataclass(frozen=True)
class Product:
    """out = [W x for W in weights], side by side. Each matrix has its own quant type."""

    x: Value
    weights: tuple[Tensor, ...]
    out: Value


@dataclass(frozen=True)
class SwiGlu:
    """x = [gate | up]; out = silu(gate) * up"""

    x: Value
    out: Value


@dataclass(frozen=True)
class Rope:
    """Turns the first `dims` of a head: pairs (2j, 2j + 1) when `adjacent`, else (j, j + dims / 2)."""

    base: float
    dims: int
    adjacent: bool


@dataclass(frozen=True)
class Blocks:
    """`seen` has a 64-bit word for each KV head, whose bit i says that the row sees the i-th run of `tokens` keys.

    The last bit also stands for all later runs. A row must see its own run.
    """

    tokens: int
    seen: Value


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention over x = [q | k | v], at scale 1 / sqrt(head_dim).

    When `gated`, each query head is followed by a gate of its size, whose sigmoid multiplies the head's result.
    The norms act on each head before RoPE. With no query heads it only adds x = [k | v] to its cache.
    """

    x: Value
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    gated: bool
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    out: Value
    # A row sees only the positions less than this far behind it.
    window: int | None = None
    # Otherwise a row also sees the rows after it in its pass.
    causal: bool = True
    # Ops with the same name here share one cache.
    cache: str | None = None
    # Makes it sparse.
    blocks: Blocks | None = None


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet over x = [q | k | v | z | beta | alpha]. Value head h reads key head h mod key_heads.

    q, k and v pass through a causal depthwise convolution and silu; q and k are scaled to unit length, and q by
    1 / sqrt(head_dim) too. With g = decay * softplus(alpha + step_bias), each token does
    S = exp(g) S; S += k (sigmoid(beta) (v - S'k))'; out = rms(S'q) * norm * silu(z).
    """

    x: Value
    key_heads: int
    value_heads: int
    head_dim: int
    conv: Tensor
    decay: Tensor
    step_bias: Tensor
    norm: Tensor
    eps: float
    out: Value

    @property
    def channels(self) -> int:
        """How many columns of x the convolution covers."""
        return (2 * self.key_heads + self.value_heads) * self.head_dim

    @property
    def taps(self) -> int:
        return self.conv.shape[-1]


Op = Embed | Norm | Product | SwiGlu | Attention | DeltaNet


def tensors_of(op: Op) -> tuple[Tensor, ...]:
    return op.weights if isinstance(op, Product) else tuple(v for v in vars(op).values() if isinstance(v, Tensor))


@dataclass(frozen=True)
class Network:
    """`body` runs on every row. `head`, a Norm and the Product that gives logits, runs on the rows asked for."""

    body: tuple[Op, ...]
    head: tuple[Norm, Product]
    trained_context: int

    @property
    def vocab(self) -> int:
        return self.head[1].out.width
