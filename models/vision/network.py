"""A vision encoder and its projector, at the first level of the IR."""

from collections.abc import Callable
from dataclasses import dataclass

from luce.models.graph import Block
from luce.models.network import Layer
from luce.models.ops.vision import MergePatches, Patches
from luce.models.tensor import Tensor


@dataclass(frozen=True)
class Framing:
    """Learned embeddings, such as a newline's, that the host puts among those of the projector."""

    learned: tuple[Tensor, ...]
    # Takes the grid of merged patches and the image's number of tokens.
    # Returns for each token an index into the projector's embeddings, followed by the learned ones.
    order: Callable[[tuple[int, int], int], list[int]]


@dataclass(frozen=True)
class VisionNetwork:
    """The embedding and the layers run on every patch. The projector starts by merging the patches into tokens."""

    embedding: Block
    # A final norm is the last sublayer of the last layer.
    layers: tuple[Layer, ...]
    projector: Block
    framing: Framing | None = None

    @property
    def patch_size(self) -> int:
        (patches,) = self.embedding.find(Patches)
        return patches.size

    @property
    def merge_size(self) -> int:
        (merge,) = self.projector.find(MergePatches)
        return merge.size

    @property
    def hidden_size(self) -> int:
        return self.embedding.output.width

    @property
    def output_size(self) -> int:
        return self.projector.output.width

    @property
    def blocks(self) -> list[Block]:
        return [self.embedding, *(sublayer for layer in self.layers for sublayer in layer.sublayers), self.projector]
