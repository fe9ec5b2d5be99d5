"""An image as a request carries it."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Image:
    """One input of the encoder, whose embeddings replace `tokens` consecutive placeholders from `start` on.

    A model that cuts a picture into tiles, with text between them, has an Image for each tile.
    """

    start: int
    tokens: int
    # A SHA-256 of all that the embeddings depend on beside the projector: the picture, its token limits and the tile.
    digest: bytes
    # The rows and the columns of its tokens, which are in raster order.
    grid: tuple[int, int]
    # [height, width, 3], at the size that the encoder reads.
    pixels: NDArray[np.uint8] = field(compare=False, repr=False)

    @property
    def end(self) -> int:
        return self.start + self.tokens
