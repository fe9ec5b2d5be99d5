"""Loads the image files that the user names on the command line. No request reaches this module."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from luce.conf.files import literal_path
from luce.conf.schema.serve import ServeConfig
from luce.errors import LuceError
from luce.serve.images.decoding import image_size
from luce.serve.images.loading import check_count, process_file
from luce.serve.images.processed import ProcessedImage
from luce.serve.model import Model
from luce.serve.workers.templates import run_bounded


class ImageFile(NamedTuple):
    name: str
    data: bytes


def read_image_files(names: Sequence[str], settings: ServeConfig) -> list[ImageFile]:
    """Checks each file's header, so that most mistakes are reported before the model is fetched and built."""
    check_count(len(names), settings.images)
    files = []
    for name in names:
        with _naming(name):
            files.append(ImageFile(name, _read(name, settings.body_mib)))
            run_bounded(settings, partial(image_size, files[-1].data, settings.images.max_megapixels))
    return files


def process_image_files(files: Sequence[ImageFile], model: Model) -> list[ProcessedImage]:
    settings, images = model.config.serve, []
    for name, data in files:
        with _naming(name):
            if model.image_processor is None:
                raise LuceError(model.why_text_only)
            job = partial(process_file, model.image_processor, data, settings.images.max_megapixels)
            images.append(run_bounded(settings, job))
    return images


def _read(name: str, max_mib: int) -> bytes:
    if name.lower().startswith(("http://", "https://")):
        raise LuceError("this takes a file, not a URL; download the image first")
    try:
        with literal_path(name).open("rb") as stream:
            data = stream.read(max_mib * 2**20 + 1)
    except OSError as error:
        raise LuceError(f"{error.strerror}; check the path") from error
    if len(data) > max_mib * 2**20:
        raise LuceError(f"the file is over serve.body_mib={max_mib} MiB; scale the image down")
    return data


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except LuceError as error:
        raise LuceError(f"--image {name!r}: {error}") from error
