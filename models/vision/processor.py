"""Image preprocessing, and the text that stands for an image in a prompt. It needs no weights and no engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# [height, width, 3]
Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class Tile:
    """One input of the encoder. Its embeddings replace `tokens` consecutive row tokens of the prompt."""

    tokens: int
    # The rows and the columns of its merged patches.
    grid: tuple[int, int]


@dataclass(frozen=True)
class ImageLayout:
    # It replaces the processor's `placeholder` before the prompt is tokenized.
    text: str
    # One for each run of row tokens in `text`.
    tiles: tuple[Tile, ...]


@dataclass(frozen=True, kw_only=True)
class ImageProcessor(ABC):
    """Each family has a subclass, which gives the same result as transformers' processor."""

    # The text that the chat template writes for one image.
    placeholder: ClassVar[str]
    # The control token that stands for one row of embeddings.
    row_token: ClassVar[str]

    patch_size: int
    # A token covers this many patches along each side.
    merge_size: int
    max_tokens: int
    # Whether the decoder's tokens of a tile attend to each other in both directions, and so must share a pass.
    bidirectional: bool = False

    @property
    def token_pixels(self) -> int:
        """The side of the square that one token covers."""
        return self.patch_size * self.merge_size

    @property
    def max_tile_tokens(self) -> int:
        return self.max_tokens

    @property
    def max_tile_patches(self) -> int:
        return self.max_tile_tokens * self.merge_size**2

    def limited(self, max_tokens: int) -> Self:
        """Returns a processor that scales images to at most `max_tokens`, if that is below this one's limit."""
        return replace(self, max_tokens=min(self.max_tokens, max_tokens))

    @abstractmethod
    def layout(self, width: int, height: int, position: int = 0) -> ImageLayout:
        """`position` is the number of tokens before the image."""

    @abstractmethod
    def pixels(self, image: Image.Image) -> list[Pixels]:
        """Resizes an RGB image, and returns the pixels of each tile of its layout."""


@dataclass(frozen=True, kw_only=True)
class NativeResolution(ImageProcessor):
    """Keeps an image in one tile, at about its own aspect ratio, between two control tokens."""

    start_token: ClassVar[str]
    end_token: ClassVar[str]

    @abstractmethod
    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the rows and the columns of tokens."""

    def layout(self, width: int, height: int, position: int = 0) -> ImageLayout:
        rows, columns = self.grid(width, height)
        text = self.start_token + self.row_token * (rows * columns) + self.end_token
        return ImageLayout(text, (Tile(rows * columns, (rows, columns)),))

    def pixels(self, image: Image.Image) -> list[Pixels]:
        rows, columns = self.grid(*image.size)
        size = columns * self.token_pixels, rows * self.token_pixels
        return [np.asarray(image.resize(size, Image.Resampling.BICUBIC))]

    def within_limit(self, rows: int, columns: int) -> tuple[int, int]:
        """Squeezes the longer side where rounding has taken the grid beyond `max_tokens`, as with a thin strip."""
        rows, columns = max(rows, 1), max(columns, 1)
        if rows > columns:
            return self.within_limit(columns, rows)[::-1]
        rows = min(rows, self.max_tokens)
        return rows, min(columns, self.max_tokens // rows)
