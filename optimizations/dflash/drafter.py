"""A drafter's weights and hyperparameters, validated against its target and independent of the file's naming scheme.

Each tensor has llama.cpp's name behind the prefix `draft.`. The shape of a matrix is (outputs, inputs).
"""

from dataclasses import dataclass

from luce.models import network
from luce.models.graph import Block
from luce.models.ops.attention import RopeConfig, Yarn
from luce.models.tensor import Tensor

PREFIX = "draft."


def cache_name(layer: int) -> str:
    """The target's pass fills this cache, and the drafter's layer attends to it."""
    return f"drafter {layer}"


@dataclass(frozen=True)
class Convolution:
    """DFlash2's dynamic causal convolution along the block, applied to a sublayer's input and again to its output.

    A token's kernel is `base` plus a delta projected from its hidden state. Each group of channels shares one delta.
    """

    base: Tensor  # (2, kernel_size, hidden_size) floats: the input's kernel, then the output's
    projection: Tensor  # (2 * kernel_size * hidden_size / group_size, hidden_size)
    kernel_size: int
    group_size: int


@dataclass(frozen=True)
class Layer:
    """A Qwen3 decoder layer whose attention also covers keys and values projected from the target's features."""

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
    # The sliding window: a token attends to positions less than this far behind it. None is full attention.
    window: int | None
    # Whether attention within the block is causal. Otherwise it is bidirectional.
    causal: bool
    attention_convolution: Convolution | None = None
    ffn_convolution: Convolution | None = None
    # Laguna multiplies each head's output by the softplus of this projection.
    head_gates: Tensor | None = None  # (heads, hidden_size)
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    v_bias: Tensor | None = None
    attention_output_bias: Tensor | None = None


@dataclass(frozen=True)
class Backbone:
    """Layers with hyper-connections, which DeepSeek's drafters have in place of Qwen3's."""

    # For each layer, what stores the context in its cache.
    context_rows: tuple[Block, ...]
    # This maps the embedding to the residual streams, and `collapse` sums them after the last layer.
    residual_start: Block
    layers: tuple[network.Layer, ...]
    collapse: Block

    @property
    def blocks(self) -> list[Block]:
        """All that lies between the embedding and the final RMSNorm, in order."""
        return [self.residual_start, *(each for layer in self.layers for each in layer.sublayers), self.collapse]


@dataclass(frozen=True)
class Selector:
    """DFlash2's candidate selector, which rescores each position's top-k tokens given the token before.

    With hidden state h, the logit of token b after a gains sum(predecessors[a] * (projection @ h) * successors[b]).
    """

    projection: Tensor  # (rank, hidden_size)
    predecessors: Tensor  # (vocab, rank)
    successors: Tensor  # (vocab, rank)
    top_k: int


@dataclass(frozen=True)
class Confidence:
    """DSpark's confidence head, which predicts the probability that a draft token is accepted. Its tensors are F32.

    That is sigmoid(hidden_weight @ h + previous_weight @ e + bias), where e is the previous token's Markov embedding.
    """

    hidden_weight: Tensor  # (1, hidden_size)
    previous_weight: Tensor  # (1, rank)
    bias: Tensor  # (1,)


@dataclass(frozen=True)
class Markov:
    """DSpark's Markov head, a low-rank bigram model: the logits gain projection @ embedding[previous token]."""

    embedding: Tensor  # (vocab, rank)
    projection: Tensor  # (output vocab, rank)
    confidence: Confidence | None


@dataclass(frozen=True)
class Drafter:
    """The input is a block: the anchor, which is the token that the target sampled last, followed by mask tokens."""

    # The target layers whose output hidden states are the drafter's features, counted from 0, in concatenation order.
    feature_layers: tuple[int, ...]
    # The context, from which every layer projects keys and values, is RMSNorm(feature_projection @ features).
    feature_projection: Tensor  # (hidden_size, len(feature_layers) * hidden_size)
    context_norm: Tensor
    layers: tuple[Layer, ...]
    output_norm: Tensor
    heads: int
    kv_heads: int
    head_dim: int
    rope_base: float
    eps: float
    # The number of tokens in a block, the anchor included.
    block: int
    mask_token: int
    # If true, position j predicts token j + 1. Otherwise it predicts token j, and the anchor's logits are unused.
    shifted: bool = False
    # The drafter's own embedding table and LM head. Where one is None, it shares the target's.
    embedding: Tensor | None = None
    output: Tensor | None = None
    # If `output` covers a reduced vocabulary: the target's token id for each of its logits (d2t), as F32.
    target_tokens: Tensor | None = None
    selector: Selector | None = None
    markov: Markov | None = None
    embedding_scale: float = 1.0
    # Logits become softcap * tanh(logits / softcap). Zero turns that off.
    logit_softcap: float = 0.0
    # Laguna has an RMSNorm for each feature layer. Its context also passes through each layer's `attention_norm`.
    feature_norms: tuple[Tensor, ...] = ()
    yarn: Yarn | None = None
    # Multiplies the logits, before their softcap.
    logit_scale: float = 1.0
    # With a backbone there are no `layers`, and the confidence head reads the hidden state before the final RMSNorm.
    backbone: Backbone | None = None

    @property
    def rope(self) -> RopeConfig:
        return RopeConfig(self.rope_base, self.head_dim, yarn=self.yarn or Yarn())

    @property
    def depth(self) -> int:
        """The number of draft tokens that one block yields."""
        return self.block if self.shifted else self.block - 1
