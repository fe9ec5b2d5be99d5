"""Checks a vision encoder's build against the NumPy reference on the GPU at hand, once.

It encodes two small images of noise with the projector's own weights. All layers share their kernels, so only the
first and the last keep their weights. The others get zeros, and add nothing to the residual stream.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from luce.build.runnable import require_runnable
from luce.codegen.plan import ceil_div
from luce.conf.schema.hardware import Backend
from luce.engine.images.encoder import VisionEncoder
from luce.engine.images.encoder_build import PreparedEncoder
from luce.engine.startup.self_test.results import Result, relative_error, require_passed_once
from luce.models.gguf.file import ModelFile
from luce.models.ops.vision import CHANNELS
from luce.models.reference.vision import encode
from luce.models.reference.weights import WeightReader, Weights
from luce.models.vision import vision_network
from luce.models.vision.network import VisionNetwork
from luce.models.vision.transformer import ProjectorWeights

# Rows and columns of patches. The first image has several pages of keys, and more patches than a GEMM's thread block.
# The second fills so little of its page that the masked keys would outweigh its own.
PATCH_GRIDS = (12, 18), (2, 4)
# An encoder quantizes no activations, and rounding them to fp16 gives an error of about a thousandth.
TOLERANCE = 0.03


@dataclass(frozen=True)
class _WithZeros:
    weights: Weights
    zeroed: Collection[str]

    def data(self, name: str) -> NDArray[np.uint8]:
        data = self.weights.data(name)
        return np.zeros(data.shape, np.uint8) if name in self.zeroed else data


def require_encoder_self_test(prepared: PreparedEncoder) -> None:
    """Raises unless the device can run the build and, if it is a GPU, computes right embeddings."""
    build = prepared.build
    device = require_runnable(build.manifest, build.toolkit, device=prepared.device)
    if device.backend is not Backend.cpu:
        identity = f"{device.name} {device.arch} {device.driver}"
        require_passed_once(build, device, identity, lambda: encoder_result(prepared), "the vision encoder's kernels")


def encoder_result(prepared: PreparedEncoder) -> Result:
    """It needs only the memory of a streamed encoder."""
    file = ModelFile(prepared.projector)
    network, weights = vision_network(file.header), ProjectorWeights(file)
    skipped = network.layers[1:-1]
    zeroed = {tensor.name for layer in skipped for sublayer in layer.sublayers for tensor in sublayer.weights}
    tested = replace(network, layers=network.layers[:1] + network.layers[1 + len(skipped) :])

    encoder = VisionEncoder(prepared, resident=False, weights=_WithZeros(weights, zeroed))
    reader, errors = WeightReader(weights, gpu_rounding=True), []
    for grid in PATCH_GRIDS:
        pixels = _noise(network, *grid, prepared.max_patches)
        errors.append(relative_error(encoder.encode_at_once(pixels), encode(tested, reader, pixels)))
    return Result("the vision encoder", max(errors), TOLERANCE)


def _noise(network: VisionNetwork, patch_rows: int, patch_columns: int, max_patches: int) -> NDArray[np.uint8]:
    """Returns an image of about so many patches, in whole tokens."""
    merge_size, max_tokens = network.merge_size, max_patches // network.merge_size**2
    columns = min(ceil_div(patch_columns, merge_size), max_tokens)
    rows, side = min(ceil_div(patch_rows, merge_size), max_tokens // columns), merge_size * network.patch_size
    return np.random.default_rng(0).integers(256, size=(rows * side, columns * side, CHANNELS), dtype=np.uint8)
