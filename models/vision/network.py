"""A vision encoder and its projector, at the first level of the IR."""

from dataclasses import dataclass

from luce.models.graph import Block
from luce.models.network import Layer
from luce.models.ops.vision import MergePatches, Patches


@dataclass(frozen=True)
class VisionNetwork:
    """The embedding and the layers run on every patch. The projector starts by merging the patches into tokens."""

    embedding: Block
    # A final norm is the last sublayer of the last layer.
    layers: tuple[Layer, ...]
    projector: Block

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
