"""Loads the images of one request. Every header is checked before any image is decoded, so a refusal is quick."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from luce.conf.schema.serve import ServeImagesConfig
from luce.errors import LuceError
from luce.models.vision.processor import ImageProcessor
from luce.serve.http.errors import ApiError, ContextOverflow
from luce.serve.images.decoding import decode_image, image_size
from luce.serve.images.fetching import Fetcher
from luce.serve.images.processed import ProcessedImage
from luce.serve.images.sources import ImageSource
from luce.serve.workers.worker import stage


@dataclass(frozen=True)
class RequestedImage:
    source: ImageSource
    # The request's field, for error messages.
    param: str
    # Whether a fault in the image fails the request. The user can withdraw only the newest question.
    is_required: bool


class ImageStore:
    """The store of a model outside a server, which keeps nothing."""

    def find(self, keys: Sequence[bytes]) -> dict[bytes, ProcessedImage]:
        return {}

    def put(self, key: bytes, image: ProcessedImage) -> ProcessedImage:
        """Returns the image to go on with."""
        return image


def check_count(count: int, settings: ServeImagesConfig) -> None:
    if count > settings.max_count:
        message = f"too many images: {count} are over serve.images.max_count={settings.max_count}; leave some out"
        raise ApiError(message, code="too_many_images")


def process_file(processor: ImageProcessor, data: bytes, max_megapixels: float) -> ProcessedImage:
    # After a restart, a long history has more images to decode than one timeout allows.
    with stage("decoding an image", "send a smaller image", restarts_timeout=True):
        return ProcessedImage.of(decode_image(data, max_megapixels), processor)


class ImageLoader:
    """It serves one request. `context` is None if the prompt need not fit."""

    def __init__(
        self, processor: ImageProcessor, settings: ServeImagesConfig, store: ImageStore, context: int | None
    ) -> None:
        self._processor, self._settings, self._store, self._context = processor, settings, store, context
        self._fetcher = Fetcher(settings)
        self._faults: dict[RequestedImage, str] = {}
        self._files: dict[str, bytes] = {}  # by their source's text

    def load(self, requested: Sequence[RequestedImage]) -> list[ProcessedImage | str]:
        """An image that is not required, and cannot be loaded, gives the cause in its place."""
        check_count(len(requested), self._settings)
        keys: dict[RequestedImage, bytes] = {}
        for each in requested:
            with self._blaming(each):
                keys[each] = self._key(each.source)
        images = self._store.find(list(keys.values()))

        tokens = 0
        for each, key in keys.items():
            with self._blaming(each):
                size = images[key].size if key in images else self._size_by_header(each.source)
                tokens += sum(tile.tokens for tile in self._processor_for(each.source).layout(*size).tiles)
        if self._context is not None and tokens >= self._context:
            raise ContextOverflow(tokens, self._context)

        for each, key in sorted(keys.items(), key=lambda item: not item[0].is_required):
            if key not in images and each not in self._faults:
                with self._blaming(each):
                    processor, data = self._processor_for(each.source), self._file(each.source)
                    images[key] = self._store.put(key, process_file(processor, data, self._settings.max_megapixels))
        return [self._faults.get(each) or images[keys[each]] for each in requested]

    def _key(self, source: ImageSource) -> bytes:
        """The base64 is hashed as it is, so a cached image is not even decoded from that. A URL's file may change."""
        content = self._file(source) if source.is_remote else source.text.encode()
        return hashlib.sha256(content).digest() + bytes([source.is_remote, source.is_low_detail])

    def _file(self, source: ImageSource) -> bytes:
        if source.text not in self._files:
            self._files[source.text] = self._fetcher.fetch(source.text.strip()) if source.is_remote else source.file()
        return self._files[source.text]

    def _size_by_header(self, source: ImageSource) -> tuple[int, int]:
        with stage("reading an image's header", "send another image"):
            return image_size(self._file(source), self._settings.max_megapixels)

    def _processor_for(self, source: ImageSource) -> ImageProcessor:
        return self._processor.limited(self._settings.low_detail_tokens) if source.is_low_detail else self._processor

    @contextmanager
    def _blaming(self, image: RequestedImage) -> Iterator[None]:
        try:
            yield
        except LuceError as error:
            if image.is_required:
                raise ApiError(f"{image.param}: {error}", param=image.param, code="invalid_image") from error
            self._faults[image] = str(error)
