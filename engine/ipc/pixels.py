"""Sends each image's pixels to the engine once, although every turn of a conversation has all of its images.

As in vLLM's mirrored processor cache, both processes apply the same requests, in order, to LRU caches of one size.
So the sender, which keeps only the digests, always knows which pixels the receiver has.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from luce.conf.schema import Config
from luce.engine.images.inputs import Image
from luce.engine.images.lru import ByteLru
from luce.engine.scheduling.requests import Request

NO_PIXELS: NDArray[np.uint8] = np.empty((0, 0, 3), np.uint8)


class PixelSender:
    def __init__(self, config: Config) -> None:
        self._sent = ByteLru[bool](config.serve.images.cache_mib * 2**20)

    def stripped(self, request: Request) -> Request:
        return replace(request, images=tuple(map(self._stripped, request.images))) if request.images else request

    def _stripped(self, image: Image) -> Image:
        if self._sent.get(image.digest):
            return replace(image, pixels=NO_PIXELS)
        self._sent.put(image.digest, True, image.pixels.nbytes)
        return image


class PixelReceiver:
    def __init__(self, config: Config) -> None:
        self._pixels = ByteLru[NDArray[np.uint8]](config.serve.images.cache_mib * 2**20)

    def restored(self, request: Request) -> Request:
        return replace(request, images=tuple(map(self._restored, request.images))) if request.images else request

    def _restored(self, image: Image) -> Image:
        if (pixels := self._pixels.get(image.digest)) is not None:
            return replace(image, pixels=pixels)
        assert image.pixels.size, "the two caches have diverged"
        self._pixels.put(image.digest, image.pixels, image.pixels.nbytes)
        return image
