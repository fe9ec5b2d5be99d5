"""An image after decoding and resizing."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from luce.engine.ipc.pixels import NO_PIXELS
from luce.models.vision.processor import ImageProcessor, Pixels


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    # The width and the height before resizing, and the processor that resized it. They decide its layout.
    size: tuple[int, int]
    processor: ImageProcessor
    # Each tile's digest covers its pixels, so one picture has the same digests in any file, dialect or release.
    digests: tuple[bytes, ...]
    pixels: tuple[Pixels, ...]

    @classmethod
    def of(cls, image: Image.Image, processor: ImageProcessor) -> Self:
        pixels = tuple(map(np.ascontiguousarray, processor.pixels(image)))
        return cls(image.size, processor, tuple(map(_digest, pixels)), pixels)

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(repr((self.size, self.digests)).encode()).digest()

    @property
    def nbytes(self) -> int:
        return sum(tile.nbytes for tile in self.pixels)

    def without_pixels(self) -> Self:
        return replace(self, pixels=(NO_PIXELS,) * len(self.pixels))


def _digest(tile: Pixels) -> bytes:
    digest = hashlib.sha256(repr(tile.shape).encode())
    digest.update(tile.data)
    return digest.digest()
