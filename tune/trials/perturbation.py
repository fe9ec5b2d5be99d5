"""Alters a loaded model's small tensors for a while, so that one build can show what its kernels do."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from gguf import dequantize, quantize
from numpy.typing import NDArray

from luce.engine.runtime.runner import Runner, Weights
from luce.models.families import network_of
from luce.models.gguf.quant_mix import is_router
from luce.models.ops.elementwise import LearnedScale
from luce.models.ops.linear import Linear
from luce.models.ops.moe import ExpertLinear
from luce.models.ops.norms import RmsNorm
from luce.models.sublayers import input_norms, kind_of, unit_weights
from luce.models.tensor import Tensor

# One unit in the last place of an fp16, in which the KV cache and attention's partial results are kept.
NUDGE = 1 + 2**-10


def shallow(runner: Runner, weights: Weights) -> AbstractContextManager[None]:
    """Leaves one sublayer of each kind active, and silences every other by zeroing its norms and biases.

    The active routers become zeros too, since rounding could tip a choice between experts.
    """
    network = network_of(weights.header)
    # The last sublayer of each kind is kept, because its caches lie furthest from the first one's.
    last_of_kind = {kind_of(sublayer): index for index, sublayer in enumerate(network.sublayers)}
    active = list(network.mtp.layer.sublayers) if network.mtp else []
    data: dict[Tensor, NDArray[np.uint8]] = {}
    for index, sublayer in enumerate(network.sublayers):
        if index in last_of_kind.values():
            active.append(sublayer)
            continue
        vectors = [op.weight for op in sublayer.find(RmsNorm)]
        vectors += [op.bias for op in sublayer.ops if isinstance(op, Linear | ExpertLinear)]
        data |= {tensor: _zeros(tensor) for tensor in vectors if tensor}
        data |= {op.weight: unit_weights(sublayer)[op.weight] for op in sublayer.find(LearnedScale)}
    data |= {tensor: _zeros(tensor) for sublayer in active for tensor in sublayer.weights if is_router(tensor)}
    return _holding(runner, weights, {tensor.name: values for tensor, values in data.items()})


def nudged(runner: Runner, weights: Weights) -> AbstractContextManager[None]:
    """Changes the input of every sublayer by as little as rounding does."""
    data = {}
    for sublayer in network_of(weights.header).sublayers:
        for norm in input_norms(sublayer):
            if weight := norm.weight:
                values = dequantize(weights.data(weight.name), weight.type)
                data[weight.name] = quantize(NUDGE * values, weight.type).view(np.uint8)
    return _holding(runner, weights, data)


@contextmanager
def _holding(runner: Runner, weights: Weights, data: Mapping[str, NDArray[np.uint8]]) -> Iterator[None]:
    names = [tensor.name for tensor in runner.manifest.tensors if tensor.name in data]
    for name in names:
        runner.load_tensor(name, data[name])
    yield
    for name in names:
        runner.load_tensor(name, weights.data(name))


def _zeros(tensor: Tensor) -> NDArray[np.uint8]:
    return np.zeros(tensor.nbytes, np.uint8)
