"""A model at the first level of the IR: its embedding, its layers and its LM head, each made of small ops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from luce.models.graph import Block, Value, op
from luce.models.ops.columns import View
from luce.models.ops.engram import NgramEmbed
from luce.models.ops.linear import Embed, Linear
from luce.models.tensor import Tensor

T = TypeVar("T")


@op
class PerLayerInput(Value):
    """Stands for the current layer's part of the network's `per_layer_embedding`."""

    size: int

    def output_width(self) -> int:
        return self.size


@dataclass(frozen=True)
class Layer:
    """Each sublayer adds its output to the residual stream itself, so a layer simply applies them in order."""

    sublayers: tuple[Block, ...]

    def __call__(self, x: Value, rewrite: Callable[[Value], Value] | None = None) -> Value:
        for sublayer in self.sublayers:
            x = sublayer(x, rewrite)
        return x


@dataclass(frozen=True)
class Mtp:
    """A multi-token prediction block: one more layer, which drafts a token without running the model's layers.

    The layer's input is projection([RMSNorm(embedding; embedding_norm) | RMSNorm(state; state_norm)]).
    The state is the previous token's hidden state after the final norm.
    That comes from the model for a token that the model has seen, and from this block for a drafted token.
    """

    embedding: Block
    embedding_norm: Tensor
    state_norm: Tensor
    eps: float
    projection: Tensor
    layer: Layer
    final_norm: Block
    lm_head: Block


@dataclass(frozen=True)
class Network:
    """The embedding and the layers run on every token. The final norm and the LM head run on those that need logits."""

    embedding: Block
    layers: tuple[Layer, ...]
    final_norm: Block
    lm_head: Block
    trained_context: int
    mtp: Mtp | None = None
    # Maps the embedding to the PerLayerInput of every layer, side by side.
    per_layer_embedding: Block | None = None
    # With hyper-connections, the residual is wider than the embedding. This block maps the embedding to it.
    residual_start: Block | None = None
    # This one maps such a residual to the hidden state that a drafter reads.
    hidden_state: Block | None = None

    def layer_outputs(self, embedded: Value, rewrite: Callable[[Value], Value] = lambda copy: copy) -> list[Value]:
        """Inlines the layers, and returns the residual stream after each. `rewrite` is as for a Block."""
        per_layer = self.per_layer_embedding(embedded) if self.per_layer_embedding else None
        streams = [self.residual_start(embedded) if self.residual_start else embedded]

        def bind(copy: Value) -> Value:
            if per_layer and isinstance(copy, PerLayerInput):
                return View(per_layer, (len(streams) - 1) * copy.size, copy.size)
            return rewrite(copy)

        for layer in self.layers:
            streams.append(layer(streams[-1], bind))
        return streams[1:]

    def hidden_state_of(self, residual: Value) -> Value:
        return self.hidden_state(residual) if self.hidden_state else residual

    @property
    def vocab(self) -> int:
        return self.lm_head.output.width

    @property
    def hidden_size(self) -> int:
        return self.embedding.output.width

    @property
    def embedding_table(self) -> Tensor:
        (embed,) = self.embedding.find(Embed)
        return embed.table

    @property
    def lookup_tables(self) -> list[Tensor]:
        """The tables of which a pass reads only its tokens' rows. A table that is also the LM head is not one."""
        return [embed.table for embed in self.find(Embed) if embed.table != self.lm_head_weight]

    @property
    def disk_tables(self) -> frozenset[Tensor]:
        """The tables that stay in the model's file, and are not among the `weights`."""
        return frozenset(op.table for op in self.find(NgramEmbed))

    @property
    def lm_head_weight(self) -> Tensor:
        (linear,) = self.lm_head.find(Linear)
        return linear.weight

    @property
    def sublayers(self) -> list[Block]:
        return [sublayer for layer in self.layers for sublayer in layer.sublayers]

    @property
    def blocks(self) -> list[Block]:
        """All that lies between a token and its logits, in order. The MTP block is not among them."""
        embeddings = filter(None, (self.embedding, self.per_layer_embedding, self.residual_start))
        return [*embeddings, *self.sublayers, self.final_norm, self.lm_head]

    @property
    def weights(self) -> frozenset[Tensor]:
        return frozenset(tensor for block in self.blocks for tensor in block.weights)

    @property
    def has_bidirectional_images(self) -> bool:
        """Any kind of attention op asks for this with a field of that name."""
        return any(op.arguments.get("bidirectional_images") for sublayer in self.sublayers for op in sublayer.ops)

    def find(self, kind: type[T]) -> Iterator[T]:
        for block in self.blocks:
            yield from block.find(kind)
