"""The ops that a model is made of. Families list them; the NumPy reference and every back end implement them.

An op maps rows (tokens) of named values to rows of another. Layers reuse the names, so a name is also a buffer.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import TypeGuard

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


@dataclass(frozen=True)
class Tensor:
    """One entry of a GGUF tensor table. The shape is in NumPy's order: a matrix is (outputs, inputs).

    Experts' matrices are (experts, outputs, inputs). To a product, a vector is a matrix with one output.
    """

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    @property
    def outputs(self) -> int:
        return prod(self.shape[-2:-1])

    @property
    def matrices(self) -> int:
        return prod(self.shape[:-2])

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
    """out = table[token] * scale"""

    table: Tensor
    out: Value
    scale: float = 1.0


@dataclass(frozen=True)
class Norm:
    """x += branch, when there is one; then out = rms(x) * weight."""

    x: Value
    branch: Value | None
    weight: Tensor
    eps: float
    out: Value
    # What is added is then rms(branch) * branch_weight.
    branch_weight: Tensor | None = None
    # One number, by which x is multiplied after the adding.
    scale: Tensor | None = None


@dataclass(frozen=True)
class Product:
    """out = [W x for W in weights], side by side. Each matrix has its own quant type."""

    x: Value
    weights: tuple[Tensor, ...]
    out: Value
    # Above 0, each result r becomes cap * tanh(r / cap). For the head alone.
    cap: float = 0.0


@dataclass(frozen=True)
class SwiGlu:
    """x = [gate | up] for each of `parts`, and then any other columns; out = silu(gate) * up for each."""

    x: Value
    out: Value
    # GELU, in its tanh form, takes the place of silu.
    gelu: bool = False
    parts: int = 1


@dataclass(frozen=True)
class Route:
    """Chooses each row's experts from the router's logits, which start at column `first` of x.

    The scores are softmax(sharpness * logits), or the logits' sigmoids. Those with the highest score + bias are chosen,
    and of equal ones the first. An expert's weight is its share of the chosen scores, times both factors.
    out = [the weights | the experts' numbers | the shared expert's weight]
    """

    x: Value
    first: int
    experts: int
    out: Value
    sigmoid: bool = False
    sharpness: float = 1.0
    bias: Tensor | None = None
    factor: float = 1.0
    expert_factors: Tensor | None = None
    # The shared expert's weight is then the sigmoid of the column after the logits, and otherwise 1.
    gates_shared: bool = False

    @property
    def used(self) -> int:
        return self.out.width // 2


@dataclass(frozen=True)
class ExpertProduct:
    """out = [W[e] x for W in weights] for each chosen expert e. x is one input for all of them, or one for each."""

    x: Value
    routes: Value
    weights: tuple[Tensor, ...]
    out: Value

    @property
    def used(self) -> int:
        return self.routes.width // 2

    @property
    def inputs(self) -> int:
        return self.weights[0].inputs


@dataclass(frozen=True)
class Mix:
    """out = the weighted sum of the experts' results in x, plus the weighted `shared`. Each side may pass a norm."""

    x: Value
    routes: Value
    shared: Value
    out: Value
    shared_norm: Tensor | None = None
    routed_norm: Tensor | None = None
    eps: float = 0.0


@dataclass(frozen=True)
class Yarn:
    """Pairs up to `first` keep their rate, those from `last` on turn `factor` times slower, and those between blend."""

    factor: float = 1.0
    first: int = 0
    last: int = 1
    # Multiplies all that is turned.
    magnitude: float = 1.0


@dataclass(frozen=True)
class Rope:
    """Turns the first `dims` of a head: pairs (2j, 2j + 1) when `adjacent`, else (j, j + dims / 2)."""

    base: float
    dims: int
    adjacent: bool
    yarn: Yarn = Yarn()


@dataclass(frozen=True)
class Blocks:
    """`seen` has a 64-bit word for each KV head, whose bit i says that the row sees the i-th run of `tokens` keys.

    The last bit also stands for all later runs. A row must see its own run.
    """

    tokens: int
    seen: Value


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention over x = [q | k | v].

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
    # Of the scores. Unset, 1 / sqrt(head_dim).
    scale: float | None = None
    # For each of RoPE's pairs, what its rate is divided by.
    rope_divisors: Tensor | None = None
    # x has no v, and the values are k from before its norm.
    keys_as_values: bool = False
    # The values pass a norm with no weight.
    value_norm: bool = False
    # x ends with a gate for each head, whose softplus multiplies the head's result.
    head_gates: bool = False

    def only_storing(self, kv: Value) -> "Attention":
        return replace(self, x=kv, heads=0, gated=False, q_norm=None, out=Value("nothing", 0), window=None, causal=True)

    @property
    def score_scale(self) -> float:
        return float(self.scale or self.head_dim**-0.5)

    @property
    def values_at(self) -> int:
        """The first column of x that the values come from."""
        return ((1 + self.gated) * self.heads + (0 if self.keys_as_values else self.kv_heads)) * self.head_dim

    @property
    def head_gates_at(self) -> int:
        """0 without them."""
        return self.x.width - self.heads if self.head_gates else 0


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


Op = Embed | Norm | Product | SwiGlu | Attention | DeltaNet | Route | ExpertProduct | Mix


def tensors_of(op: Op) -> tuple[Tensor, ...]:
    if isinstance(op, Product | ExpertProduct):
        return op.weights
    return tuple(v for v in vars(op).values() if isinstance(v, Tensor))


@dataclass(frozen=True)
class Mtp:
    """A block beyond the last layer, which guesses the token after a row's without the other layers.

    Its hidden state starts as fuse [rms(embedding) * token_norm | rms(s) * state_norm], and then `body` and `head`
    run. s is what the row before gave the logits: the model's own where it has read that row, and else this block's.
    """

    embed: Embed
    token_norm: Tensor
    state_norm: Tensor
    fuse: Tensor
    body: tuple[Op, ...]
    head: tuple[Norm, Product]


@dataclass(frozen=True)
class Network:
    """`body` runs on every row. `head`, a Norm and the Product that gives logits, runs on the rows asked for."""

    body: tuple[Op, ...]
    head: tuple[Norm, Product]
    trained_context: int
    mtp: Mtp | None = None

    @property
    def vocab(self) -> int:
        return self.head[1].out.width

    def opens_branch(self, op: object) -> TypeGuard[Norm]:
        """Whether it is one of a layer's two norms, which start its mixer and its feed-forward block."""
        return isinstance(op, Norm) and op.out == self.head[0].out
