"""The frame of a vision transformer, which a family fills with its sublayers, and the parts that families share."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from luce.models.gguf.file import ModelFile
from luce.models.graph import Block, Value
from luce.models.network import Layer
from luce.models.ops.elementwise import gelu_tanh
from luce.models.ops.linear import Linear
from luce.models.ops.vision import CHANNELS, InterpolatedPositions, Patches, PatchGrid
from luce.models.reference.functions import Floats
from luce.models.reference.weights import WeightReader
from luce.models.tensor import Tensor
from luce.models.vision.network import VisionNetwork
from luce.models.vision.reader import VisionLayer, VisionReader

Sublayer = Callable[[VisionLayer, Value], Value]

# The patch embedding is a convolution, with a kernel for each frame of a video. A still image fills every frame.
PATCH_KERNELS = ("v.patch_embd.weight", "v.patch_embd.weight.1")
# So the kernels' sum is one matrix. No file holds it: ProjectorWeights computes it.
PATCH_MATRIX = "v.patch_embd.matrix"
# The matrix's inputs are padded to a multiple of this, which every GEMM takes.
PATCH_ALIGNMENT = 32


def vision_transformer(
    model: VisionReader,
    embedded: Value,
    sublayers: Sequence[Sublayer],
    projector: Callable[[VisionReader, Value], Value],
    *,
    final_norm: Callable[[Value], Value] | None = None,
) -> VisionNetwork:
    width = model.hidden_size
    layers = [
        tuple(Block.trace(partial(sublayer, VisionLayer(model, index)), width) for sublayer in sublayers)
        for index in range(model.layers)
    ]
    if final_norm:
        layers[-1] += (Block.trace(final_norm, width),)
    embedding = Block.trace(lambda _: embedded, width=0)
    return VisionNetwork(embedding, tuple(map(Layer, layers)), Block.trace(partial(projector, model), width))


def patch_embedding(model: VisionReader, *, frames: int = 1, bias: bool = False) -> Value:
    size = model.patch_size
    for name in PATCH_KERNELS[:frames]:
        model.tensor(name, model.hidden_size, CHANNELS, size, size)
    matrix = Tensor(PATCH_MATRIX, (model.hidden_size, _padded(CHANNELS * size**2)), GGMLQuantizationType.F32)
    patches = Patches(PatchGrid(), size, matrix.inputs)
    return Linear(patches, matrix, model.tensor("v.patch_embd.bias", model.hidden_size) if bias else None)


def require_symmetric_pixels(model: VisionReader) -> None:
    """The op Patches maps bytes to [-1, 1]."""
    for key in ("image_mean", "image_std"):
        model.require(key, [0.5] * CHANNELS)


def add_learned_positions(model: VisionReader, x: Value) -> Value:
    side = model.count("image_size") // model.patch_size
    return InterpolatedPositions(x, PatchGrid(), model.tensor("v.position_embd.weight", side**2, x.width), side)


def gelu_mlp_sublayer(layer: VisionLayer, x: Value, up: str = "ffn_up", down: str = "ffn_down") -> Value:
    """SigLIP's pre-norm MLP."""
    hidden = layer.linear(up, layer.layer_norm("ln2", x), layer.count("feed_forward_length"), bias=True)
    return x + layer.linear(down, gelu_tanh(hidden), x.width, bias=True)


def framed(
    network: VisionNetwork, weights: WeightReader, embeddings: Floats, grid: tuple[int, int], tokens: int
) -> Floats:
    """Turns the projector's embeddings into those of the image's `tokens`, which for most families are the same."""
    if not network.framing:
        return embeddings
    learned = [weights.floats(tensor) for tensor in network.framing.learned]
    return np.vstack([embeddings, *learned])[network.framing.order(grid, tokens)]


class ProjectorWeights:
    """The tensors of a projector's file, and the patch embedding as a matrix."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        kernels = [file.header.tensors[name] for name in PATCH_KERNELS if name in file.header.tensors]
        matrix = np.sum([WeightReader(file).floats(each).reshape(each.shape[0], -1) for each in kernels], axis=0)
        self._patch_matrix = np.pad(matrix, ((0, 0), (0, _padded(matrix.shape[1]) - matrix.shape[1])))

    def data(self, name: str) -> NDArray[np.uint8]:
        return self._patch_matrix.reshape(-1).view(np.uint8) if name == PATCH_MATRIX else self._file.data(name)


def _padded(inputs: int) -> int:
    return inputs + -inputs % PATCH_ALIGNMENT
