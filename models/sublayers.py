"""For checks that try one sublayer of each kind, while the weights of the others make them pass their input on."""

from collections.abc import Hashable

import numpy as np
from gguf import quantize
from numpy.typing import NDArray

from luce.models.graph import Block
from luce.models.network import Network
from luce.models.ops.attention import Attention, Rope
from luce.models.ops.elementwise import LearnedScale
from luce.models.tensor import Tensor


def kind_of(sublayer: Block) -> Hashable:
    """Sublayers of one kind share their kernels."""
    return sublayer.signature(lambda tensor: (tensor.shape, tensor.type, bool(tensor.scale)))


def kv_writers_of(sublayer: Block, network: Network) -> list[Block]:
    """Lists the sublayers that write the KV caches which this one only reads."""
    read = {op.shared_cache for op in sublayer.find(Attention) if not op.writes_kv}
    return [
        each
        for each in network.sublayers
        if any(op.writes_kv and op.shared_cache in read for op in each.find(Attention))
    ]


def unit_weights(block: Block) -> dict[Tensor, NDArray[np.uint8]]:
    """Returns ones for the block's factors. With these, and zeros elsewhere, a sublayer returns its input."""
    factors = [op.weight for op in block.find(LearnedScale)]
    factors += [op.frequency_factors for op in block.find(Rope) if op.frequency_factors]
    return {tensor: quantize(np.ones(tensor.size, np.float32), tensor.type).view(np.uint8) for tensor in factors}
