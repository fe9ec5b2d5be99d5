"""Every op in plain NumPy. It is slow, and it defines what the kernels must compute."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luce.conf.schema.context import KvType
from luce.models.graph import Block, Value
from luce.models.network import Network
from luce.models.ops.linear import Linear
from luce.models.reference import (  # noqa: F401 (each registers its ops)
    attention,
    compressed_attention,
    dense,
    engram,
    hyper_connections,
    moe,
    recurrent,
)
from luce.models.reference.forward import Forward, evaluate
from luce.models.reference.functions import Floats
from luce.models.reference.images import GivenImage
from luce.models.reference.weights import WeightReader, Weights


class Reference(WeightReader):
    """Runs one sequence from an empty cache, in float32.

    With `gpu_rounding`, the inputs of GEMMs and of attention are rounded as the GPU kernels round them.
    With `kv_types`, keys and values are quantized as a KV cache of those types quantizes them.
    `w8a8` and `int8_queries` add the rounding of the GPU kernels of those names (conf/schema/gpu_kernels.py).
    """

    def __init__(
        self,
        network: Network,
        weights: Weights,
        *,
        gpu_rounding: bool = False,
        kv_types: tuple[KvType, KvType] | None = None,
        w8a8: bool = False,
        int8_queries: bool = False,
        images: Sequence[GivenImage] = (),
    ) -> None:
        super().__init__(weights, gpu_rounding=gpu_rounding)
        self.network = network
        self.kv_types = kv_types
        self.int8_queries = int8_queries
        self.images = images
        if w8a8:
            ops = (op for sublayer in network.sublayers for op in sublayer.ops)
            self.requantized = {op.weight for op in ops if isinstance(op, Linear)}

    def logits(self, tokens: Sequence[int], positions: Sequence[int] | None = None) -> Floats:
        """Returns the logits after every token, or after those at `positions`."""
        (hidden,) = deque(self._residual_streams(tokens), maxlen=1)
        if positions is not None:
            hidden = hidden[list(positions)]
        return self.run(self.network.lm_head, tokens, self.run(self.network.final_norm, tokens, hidden))

    def layer_outputs(self, tokens: Sequence[int]) -> list[Floats]:
        """Returns the residual stream after each layer."""
        return list(self._residual_streams(tokens))[1:]

    def _residual_streams(self, tokens: Sequence[int]) -> Iterator[Floats]:
        """Yields the embedding, and then each layer's output."""
        network, hidden = self.network, self.run(self.network.embedding, tokens)
        for image in self.images:
            hidden[image.tokens] = image.embeddings
        yield hidden
        per_layer: Sequence[Floats | None] = [None] * len(network.layers)
        if network.per_layer_embedding:
            per_layer = np.hsplit(self.run(network.per_layer_embedding, tokens, hidden), len(network.layers))
        if network.residual_start:
            hidden = self.run(network.residual_start, tokens, hidden)
        shared_caches: dict[str, tuple[Floats, Floats]] = {}
        for layer, per_layer_input in zip(network.layers, per_layer, strict=True):
            for sublayer in layer.sublayers:
                forward = self.forward(sublayer, tokens, hidden, shared_caches, per_layer_input)
                hidden = forward[sublayer.output]
            yield hidden

    def run(self, block: Block, tokens: Sequence[int], x: Floats | None = None) -> Floats:
        return self.forward(block, tokens, x)[block.output]

    def forward(
        self,
        block: Block,
        tokens: Sequence[int],
        x: Floats | None = None,
        shared_caches: dict[str, tuple[Floats, Floats]] | None = None,
        per_layer_input: Floats | None = None,
    ) -> Forward:
        """Returns the values of all the block's ops. The last two arguments are as in Forward."""
        forward = Forward(self, tokens, self.kv_types, values={} if x is None else {block.input: x}, images=self.images)
        forward.int8_queries, forward.per_layer_input = self.int8_queries, per_layer_input
        if shared_caches is not None:
            forward.shared_caches = shared_caches
        forward.run(block.ops, self.evaluate)
        return forward

    def evaluate(self, op: Value, forward: Forward) -> NDArray[Any]:
        """Computes one op. A subclass may compute some ops in its own way."""
        return evaluate(op, forward)
