"""The images in a sequence that the reference runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from luce.models.reference.functions import Floats


class GivenImage(NamedTuple):
    """Its `embeddings` stand for the tokens from `start` on, whose ids are negative. `grid` is (rows, columns)."""

    start: int
    grid: tuple[int, int]
    embeddings: Floats

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.start + len(self.embeddings))


def mrope_positions(
    count: int, images: Sequence[GivenImage], sections: tuple[int, ...], pairs: int
) -> NDArray[np.intp]:
    """Returns M-RoPE's position for each [token, pair]. An image advances the text's position by its longer side."""
    axes = np.tile(np.arange(count)[:, None], 3)
    for image in images:
        first = axes[image.start, 0]
        axes[image.tokens] = [(first, first + row, first + column) for row, column in np.ndindex(image.grid)]
        axes[image.tokens.stop :] += max(image.grid) - len(image.embeddings)
    return axes[:, [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)]]


def last_visible_tokens(count: int, images: Sequence[GivenImage]) -> NDArray[np.intp]:
    """Returns the index of the last token that each one sees, in a layer with bidirectional images."""
    last = np.arange(count)
    for image in images:
        last[image.tokens] = image.tokens.stop - 1
    return last
