"""Decodes an image file into the upright RGB picture that a person would see.

The file is untrusted, so this runs in a worker. The format is taken from the bytes, never from a media type.
"""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps

from luce.errors import LuceError

# Pillow's other plug-ins stay out of reach. Some of them start programs, such as Ghostscript.
FORMATS = ("PNG", "JPEG", "WebP", "GIF", "AVIF", "BMP", "TIFF")
_PLUGINS = tuple(name.upper() for name in FORMATS)
_ADVICE = f"convert it to {', '.join(FORMATS[:-1])} or {FORMATS[-1]}"
_SIGNATURE_BYTES = 16
# Pillow's plug-ins report a damaged file with any of these.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, LookupError, TypeError, struct.error)


def image_size(data: bytes, max_megapixels: float) -> tuple[int, int]:
    """Returns the width and the height from the header alone, before any EXIF rotation."""
    with _opened(data, max_megapixels) as image:
        return image.size


def decode_image(data: bytes, max_megapixels: float) -> Image.Image:
    """Of an animation, this is the first frame."""
    with _opened(data, max_megapixels) as image:
        image.load()
        with suppress(*_DAMAGE):  # a viewer shows a photo whose EXIF block is damaged
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)


@contextmanager
def _opened(data: bytes, max_megapixels: float) -> Iterator[Image.Image]:
    plugin = _plugin_for(data)
    limit = f"over serve.images.max_megapixels={max_megapixels:g} and may be a decompression bomb; scale it down"
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=[plugin])
            if image.width * image.height > max_megapixels * 1e6:
                raise LuceError(f"the image has {image.width} x {image.height} pixels, which is {limit}")
            yield image
    except Image.DecompressionBombError as error:
        raise LuceError(f"the image has so many pixels that it is {limit}") from error
    except _DAMAGE as error:
        raise LuceError(f"the {plugin} image is truncated or damaged; send the whole file") from error


def _plugin_for(data: bytes) -> str:
    if not data:
        raise LuceError("the image is empty; send the whole file")
    Image.init()
    # Pillow's AVIF plug-in accepts the signature of any HEIF file, but decodes no HEIC.
    if data[4:8] == b"ftyp" and b"heic" in data[8:32]:
        raise LuceError(f"the image's format, HEIC, is not supported; {_ADVICE}")
    for plugin in _PLUGINS:
        _, accepts = Image.OPEN.get(plugin, (None, None))
        if accepts and accepts(data[:_SIGNATURE_BYTES]) is True:
            return plugin
    raise LuceError(f"the image's format is unknown; {_ADVICE}")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _with_8_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # Dropping the alpha channel would show the colours that it hides. transformers composites on white too.
    with_alpha = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(with_alpha, mask=with_alpha)
    return page


def _with_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which turns most of it white."""
    samples = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = (samples >> 8).astype(np.uint8)
    else:  # 32-bit integers and floats have no agreed white, so viewers stretch them to their range
        values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
        values -= values.min()
        grey = np.rint(values * (255 / (values.max() or 1))).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[samples == transparent] = 255
    return Image.fromarray(grey)
