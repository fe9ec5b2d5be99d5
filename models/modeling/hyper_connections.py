"""The frame of a decoder whose sublayers are joined by hyper-connections, in place of residual adds."""

from collections.abc import Sequence
from functools import partial

from luce.models.graph import Block, Value
from luce.models.modeling.decoder import Sublayer, embedding, embedding_table, lm_head_block
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader
from luce.models.network import Layer, Network
from luce.models.ops.hyper_connections import (
    CollapseStreams,
    ExpandStreams,
    MeanOfStreams,
    MixingWeights,
    Streams,
    UpdateStreams,
)
from luce.models.ops.norms import RmsNorm

HYPER_CONNECTION_LIMITS = {"hyper_connection.count": 8, "hyper_connection.sinkhorn_iterations": 100}


class HyperConnections:
    """With `lagged`, a sublayer and the LM head sum the streams with the weights of the sublayer before them."""

    def __init__(self, model: ModelReader, *, lagged: bool) -> None:
        self._model = model
        self.streams = Streams(model.count("hyper_connection.count", minimum=2), model.hidden_size, lagged)

    def around(self, role: str, branch: Sublayer) -> Sublayer:
        """Makes a sublayer of `branch`, which takes its normalized input. `role` is attn or ffn."""

        def sublayer(layer: LayerReader, x: Value) -> Value:
            mixing = self._mixing_weights(f"blk.{layer.index}.hc_{role}", x, only_pre=False)
            collapsed = CollapseStreams(x, self.streams, None if self.streams.lagged else mixing)
            return UpdateStreams(x, branch(layer, layer.rms_norm(f"{role}_norm", collapsed)), mixing, self.streams)

        return sublayer

    def collapse(self, x: Value) -> Value:
        """Sums the streams after the last layer."""
        mixing = None if self.streams.lagged else self._mixing_weights("output_hc", x, only_pre=True)
        return CollapseStreams(x, self.streams, mixing)

    def layers(self, sublayers: Sequence[Sublayer]) -> tuple[Layer, ...]:
        """A sublayer that returns its input is left out of that layer."""

        def layer(index: int) -> Layer:
            reader = LayerReader(self._model, index)
            blocks = (Block.trace(partial(sublayer, reader), self.streams.width) for sublayer in sublayers)
            return Layer(tuple(block for block in blocks if block.ops))

        return tuple(map(layer, range(self._model.layers)))

    def decoder(self, sublayers: Sequence[Sublayer]) -> Network:
        model, streams = self._model, self.streams
        table, layers = embedding_table(model), self.layers(sublayers)
        head, norm_weight = lm_head_block(model, table), model.tensor("output_norm.weight", streams.size)
        return Network(
            embedding(table),
            layers,
            Block.trace(lambda x: RmsNorm(self.collapse(x), streams.size, model.eps, norm_weight), streams.width),
            head,
            model.count("context_length"),
            residual_start=Block.trace(lambda x: ExpandStreams(x, streams), streams.size),
            hidden_state=Block.trace(lambda x: MeanOfStreams(x, streams), streams.width),
        )

    def _mixing_weights(self, stem: str, x: Value, *, only_pre: bool) -> Value:
        model, count = self._model, self.streams.count
        outputs = count if only_pre else count * (2 + count)
        return MixingWeights(
            x,
            self.streams,
            weight=model.tensor(f"{stem}_fn.weight", outputs, self.streams.columns),
            bias=model.tensor(f"{stem}_base.weight", outputs),
            scales=model.tensor(f"{stem}_scale.weight", 1 if only_pre else 3),
            norm_eps=model.eps,
            eps=model.real("hyper_connection.epsilon", minimum=1e-30, maximum=1.0, default=1e-6),
            sinkhorn_iterations=model.count("hyper_connection.sinkhorn_iterations"),
        )
