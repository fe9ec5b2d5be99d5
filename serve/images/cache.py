"""Keeps the pixels of recent images in the server, because a client sends every image again in every turn.

A worker hands each image that it decodes to the server, and works on with a copy that has no pixels.
The server puts the pixels back into the finished prompt. So a cached image's pixels never cross a socket.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from luce.conf.schema.serve import ServeImagesConfig
from luce.engine.images.lru import ByteLru
from luce.serve.chat.prompts import Prompt
from luce.serve.http.errors import busy
from luce.serve.images.loading import ImageStore
from luce.serve.images.processed import ProcessedImage
from luce.serve.workers.worker import ask_server


@dataclass(frozen=True)
class FindImages:
    keys: Sequence[bytes]


@dataclass(frozen=True)
class StoreImage:
    key: bytes
    image: ProcessedImage


class ImageCache:
    def __init__(self, settings: ServeImagesConfig) -> None:
        self.settings = settings
        self.recent = ByteLru[ProcessedImage](settings.cache_mib * 2**20)
        # The pixels that the requests in flight hold, whether or not they are still among the recent ones.
        self.leased_bytes = 0


class ImageLease:
    """Holds one request's images, so that an eviction cannot take them. The caller must `close` it.

    A request that only counts tokens needs no pixels, and so holds none.
    """

    def __init__(self, cache: ImageCache, *, needs_pixels: bool = True) -> None:
        self._cache, self._needs_pixels = cache, needs_pixels
        self._held: dict[bytes, ProcessedImage] = {}
        self._bytes = 0

    def answer(self, question: FindImages | StoreImage) -> dict[bytes, ProcessedImage]:
        """Answers a worker with the images in question, without their pixels."""
        recent = self._cache.recent
        if isinstance(question, StoreImage):
            recent.put(question.key, question.image, question.image.nbytes)
            images = {question.key: question.image}
        else:
            images = {key: image for key in question.keys if (image := recent.get(key))}
        for image in images.values() if self._needs_pixels else ():
            self._hold(image)
        return {key: image.without_pixels() for key, image in images.items()}

    def with_pixels(self, prompt: Prompt) -> Prompt:
        tiles = {key: tile for each in self._held.values() for key, tile in zip(each.digests, each.pixels, strict=True)}
        images = tuple(replace(image, pixels=tiles[image.digest]) for image in prompt.images)
        return replace(prompt, images=images) if images else prompt

    def close(self) -> None:
        self._cache.leased_bytes -= self._bytes
        self._held, self._bytes = {}, 0

    def _hold(self, image: ProcessedImage) -> None:
        """Raises a 429 past the shared budget, since a small file can stand for megabytes of pixels."""
        if (digest := image.digest) in self._held:
            return
        cache, size = self._cache, image.nbytes
        limit_mib = cache.settings.in_flight_mib
        # A request that is alone always passes, because a retry could not help it.
        if cache.leased_bytes > self._bytes and cache.leased_bytes + size > limit_mib * 2**20:
            raise busy(f"the requests in flight hold serve.images.in_flight_mib={limit_mib} MiB of pixels already")
        self._held[digest] = image
        self._bytes += size
        cache.leased_bytes += size


class ServerImages(ImageStore):
    """A worker's view of the server's cache."""

    def find(self, keys: Sequence[bytes]) -> dict[bytes, ProcessedImage]:
        found: dict[bytes, ProcessedImage] = ask_server(FindImages(keys))
        return found

    def put(self, key: bytes, image: ProcessedImage) -> ProcessedImage:
        stored: ProcessedImage = ask_server(StoreImage(key, image))[key]
        return stored
