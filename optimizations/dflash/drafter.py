"""A drafter, checked against its target and described the same way whatever the layout of its file.

Its tensors are named `draft.` and then as llama.cpp names them. Shapes are (outputs, inputs).
"""

from dataclasses import dataclass

from luce.models.ops import Tensor

PREFIX = "draft."


@dataclass(frozen=True)
class Convolution:
    """DFlash2's, around a sublayer. Floats in `base` (2 sides, taps, width); `projection` gives each row's change."""

    base: Tensor
    projection: Tensor  # (2 * taps * width / group, width)
    taps: int
    group: int


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    q_norm: Tensor
    k_norm: Tensor
    attention_output: Tensor
    ffn_norm: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor
    # A row sees the positions less than this far behind it. None sees all.
    window: int | None
    # Whether a row of the block sees only the rows up to itself.
    causal: bool
    attention_convolution: Convolution | None = None
    ffn_convolution: Convolution | None = None
    # Laguna's. Their softplus multiplies each head's result.
    head_gates: Tensor | None = None  # (heads, width)


@dataclass(frozen=True)
class Selector:
    """DFlash2's. Candidate b after token a gains sum(predecessors[a] * (hidden y) * successors[b])."""

    hidden: Tensor  # (rank, width)
    predecessors: Tensor  # (vocab, rank)
    successors: Tensor  # (vocab, rank)
    top_k: int


@dataclass(frozen=True)
class Confidence:
    """DSpark's: a row is accepted with the chance sigmoid(of_hidden y + of_previous e + bias). All are floats."""

    of_hidden: Tensor  # (1, width)
    of_previous: Tensor  # (1, rank)
    bias: Tensor  # (1,)


@dataclass(frozen=True)
class Markov:
    """DSpark's. With e = previous[the token before], a row's logits gain following e."""

    previous: Tensor  # (vocab, rank)
    following: Tensor  # (the drafter's vocab, rank)
    confidence: Confidence | None


@dataclass(frozen=True)
class Drafter:
    # The target's layers whose outputs it reads, counted from 0, in the order of `fuse`'s inputs.
    taps: tuple[int, ...]
    fuse: Tensor  # (width, taps * width)
    fused_norm: Tensor
    layers: tuple[Layer, ...]
    output_norm: Tensor
    heads: int
    kv_heads: int
    head_dim: int
    rope_base: float
    eps: float
    # Rows of a block, the anchor included.
    block: int
    mask_token: int
    # Whether row j proposes the token after it. Otherwise it proposes its own, and the anchor's row is unused.
    shifted: bool = False
    # Its own, where it does not use the target's.
    embedding: Tensor | None = None
    output: Tensor | None = None
    # As F32, the target's token for each row of `output`, where that has fewer.
    target_tokens: Tensor | None = None
    selector: Selector | None = None
    markov: Markov | None = None
    # As in Embed and Product.
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    # Laguna's has a norm for each tap. Its context then passes each layer's `attention_norm`, as the block does.
    tap_norms: tuple[Tensor, ...] = ()

    @property
    def depth(self) -> int:
        """How many tokens one block proposes."""
        return self.block if self.shifted else self.block - 1
