"""For checks that try one sublayer of each kind, while the weights of the others make them pass their input on."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
from gguf import quantize
from numpy.typing import NDArray

from luce.models.graph import Block
from luce.models.network import Layer, Network
from luce.models.ops.attention import Attention, Rope
from luce.models.ops.compressed_attention import SelectEntries, StoredRows, StoredSelection, StoreRows
from luce.models.ops.elementwise import LearnedScale, Scale
from luce.models.ops.hyper_connections import CollapseStreams, MeanOfStreams, MixingWeights, UpdateStreams
from luce.models.ops.norms import RmsNorm
from luce.models.tensor import Tensor

# On the diagonal of the mixing matrix's logits, this leaves every stream as it is.
_CERTAIN_LOGIT = 30.0


def kind_of(sublayer: Block) -> Hashable:
    """Sublayers of one kind share their kernels."""
    return sublayer.signature(lambda tensor: (tensor.shape, tensor.type, bool(tensor.scale)))


def kv_writers_of(sublayer: Block, network: Network) -> list[Block]:
    """Lists the sublayers that write the KV caches and the selections which this one only reads, and so on."""
    position = next(index for index, each in enumerate(network.sublayers) if each is sublayer)
    missing, writers = _shared_reads(sublayer), []
    for each in reversed(network.sublayers[:position]):
        if missing & (written := _shared_writes(each)):
            writers.append(each)
            missing = (missing - written) | _shared_reads(each)
    return writers[::-1]


def _shared_reads(sublayer: Block) -> set[str | None]:
    return {
        *(op.shared_cache for op in sublayer.find(Attention) if not op.writes_kv),
        *(op.cache.name for op in sublayer.find(StoredRows)),
        *(op.name for op in sublayer.find(StoredSelection)),
    }


def _shared_writes(sublayer: Block) -> set[str | None]:
    return {
        *(op.shared_cache for op in sublayer.find(Attention) if op.writes_kv),
        *(op.cache.name for op in sublayer.find(StoreRows)),
        *(op.name for op in sublayer.find(SelectEntries)),
    }


def isolated(sublayer: Block, network: Network) -> Network:
    """Returns the network with only this sublayer and what it needs. Each sublayer keeps its layer's index.

    With hyper-connections, the sublayers before those and before the head keep their mixing, without their branch.
    That makes the streams differ, and computes the `pre` that a lagged sublayer uses.
    """
    sublayers = network.sublayers
    kept = {id(each): each for each in (*kv_writers_of(sublayer, network), sublayer)}
    for position in [*(index for index, each in enumerate(sublayers) if id(each) in kept), len(sublayers)]:
        if before := [each for each in sublayers[:position] if isinstance(each.output, UpdateStreams)]:
            kept.setdefault(id(before[-1]), _without_branch(before[-1]))
    layers = (tuple(kept[id(each)] for each in layer.sublayers if id(each) in kept) for layer in network.layers)
    return replace(network, layers=tuple(map(Layer, layers)))


def _without_branch(sublayer: Block) -> Block:
    (update,) = sublayer.find(UpdateStreams)
    zeros = Scale(MeanOfStreams(sublayer.input, update.streams), 0.0)
    return Block(sublayer.input, replace(update, y=zeros))


def input_norms(sublayer: Block) -> list[RmsNorm]:
    """Lists the norms through which the sublayer reads the residual stream."""
    return [op for op in sublayer.find(RmsNorm) if op.x is sublayer.input or isinstance(op.x, CollapseStreams)]


def unit_weights(block: Block) -> dict[Tensor, NDArray[np.uint8]]:
    """With these values, and zeros elsewhere, a sublayer returns its input. Most of them are factors of one."""
    factors = [op.weight for op in block.find(LearnedScale)]
    factors += [op.frequency_factors for op in block.find(Rope) if op.frequency_factors]
    values = {tensor: np.ones(tensor.size) for tensor in factors}
    for mixing in block.find(MixingWeights) if block.find(UpdateStreams) else ():
        count = mixing.streams.count
        values[mixing.bias] = np.concatenate([np.zeros(2 * count), _CERTAIN_LOGIT * np.eye(count).ravel()])
    return {tensor: quantize(each.astype(np.float32), tensor.type).view(np.uint8) for tensor, each in values.items()}
