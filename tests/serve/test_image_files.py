"""Image files as cameras and programs save them, and the ways in which clients encode them."""

import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile

from luce.errors import LuceError
from luce.serve.images.decoding import FORMATS, decode_image, image_size
from luce.serve.images.sources import ImageSource
from support.images import BLUE, GREEN, RED, WHITE, data_url, image_file

ORIENTATION = 0x0112
CORNERS = [RED, GREEN, BLUE, WHITE]


def quarters(colours=CORNERS, mode="RGB"):
    """A picture of 64 x 32, with a colour in each quarter."""
    image = Image.new(mode, (2, 2))
    image.putdata(colours)
    return image.resize((64, 32), Image.Resampling.NEAREST)


def assert_shows(data, colours=CORNERS, tolerance=0):
    image = decode_image(data, 1)
    assert (image.mode, image.size) == ("RGB", (64, 32))
    centres = np.asarray(image)[8::16, 16::32].reshape(4, 3).astype(int)
    assert np.abs(centres - colours).max() <= tolerance


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_is_read(kind):
    assert_shows(image_file(quarters(), kind), tolerance=8 if kind in ("JPEG", "WebP", "AVIF") else 0)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WebP", "TIFF"])
@pytest.mark.parametrize(("orientation", "stored"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (5, "TRANSPOSE")])
def test_a_photo_is_turned_upright(kind, orientation, stored):
    (exif := Image.Exif())[ORIENTATION] = orientation
    assert_shows(image_file(quarters().transpose(Image.Transpose[stored]), kind, exif=exif), tolerance=8)


def test_a_damaged_exif_block_is_ignored():
    assert_shows(image_file(quarters(), exif=b"Exif\0\0not a TIFF header"))


@pytest.mark.parametrize(("kind", "options"), [("PNG", {}), ("WebP", {"lossless": True, "exact": True}), ("TIFF", {})])
def test_transparency_is_composited_on_white(kind, options):
    image = quarters([(*RED, 255), (*GREEN, 0), (*BLUE, 128), (0, 0, 0, 0)], "RGBA")
    assert_shows(image_file(image, kind, **options), [RED, WHITE, (127, 127, 255), WHITE])


def test_grey_with_alpha_a_colour_key_and_one_bit():
    black = (0, 0, 0)
    assert_shows(image_file(quarters([(0, 255), (0, 0)] * 2, "LA")), [black, WHITE] * 2)
    assert_shows(image_file(quarters(), transparency=GREEN), [RED, WHITE, BLUE, WHITE])
    assert_shows(image_file(quarters([0, 255] * 2, "1")), [black, WHITE] * 2)


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_has_its_transparent_entry(kind):
    image = quarters([0, 1, 2, 0], "P")
    image.putpalette([*RED, *GREEN, *BLUE])
    assert_shows(image_file(image, kind, transparency=1), [RED, WHITE, BLUE, RED])


@pytest.mark.parametrize("options", [{}, {"icc_profile": b"damaged"}])
@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_keeps_its_colours(kind, options):
    assert_shows(image_file(quarters().convert("CMYK"), kind, **options), tolerance=8)


@pytest.mark.parametrize(
    ("kind", "dtype", "white"), [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "f4", 1), ("TIFF", "i4", 4095)]
)
def test_deep_grey_is_scaled_and_not_clipped(kind, dtype, white):
    samples = np.kron([[0, 0.2], [0.6, 1]], np.ones((16, 32))) * white
    assert_shows(image_file(Image.fromarray(samples.astype(dtype)), kind), [[grey] * 3 for grey in (0, 51, 153, 255)])


@pytest.mark.parametrize(("kind", "options"), [("GIF", {}), ("PNG", {}), ("WebP", {"lossless": True}), ("MPO", {})])
def test_an_animation_gives_its_first_frame(kind, options):
    later = [quarters([BLUE] * 4)]
    assert_shows(image_file(quarters(), kind, save_all=True, append_images=later, **options), tolerance=8)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_named(kind):
    noise = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)
    data = image_file(Image.fromarray(noise), kind)
    for length in (20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(LuceError, match=r"truncated or damaged"):
            decode_image(data[:length], 1)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_with_random_damage_is_read_or_refused(kind):
    rng, data = np.random.default_rng(0), np.frombuffer(image_file(quarters(), kind), np.uint8)
    outcomes = set()
    for _ in range(40):
        damaged = data.copy()
        damaged[rng.integers(min(len(data), 200), size=2)] = rng.integers(256, size=2)
        try:
            outcomes.add(decode_image(damaged.tobytes(), 1).mode)
        except LuceError:
            outcomes.add("refused")
    assert "refused" in outcomes and outcomes <= {"refused", "RGB"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "format is unknown; convert it to PNG, JPEG, WebP"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "format is unknown"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC, is not supported"),
        (b"", "empty"),
    ],
)
def test_another_format_is_named(data, cause):
    with pytest.raises(LuceError, match=cause):
        image_size(data, 1)


@pytest.mark.parametrize("side", [9000, 12000, 60000], ids=["below Pillow's limits", "it warns", "it raises"])
def test_a_decompression_bomb_is_refused_from_its_header(side, monkeypatch, recwarn):
    file = io.BytesIO(image_file())
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    file.seek(12)
    file.write(header + struct.pack(">I", zlib.crc32(header)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(LuceError, match=r"max_megapixels=65 and may be a decompression bomb"):
        decode_image(file.getvalue(), 65)
    assert not recwarn


def test_every_way_to_encode_a_file_gives_its_bytes():
    data = image_file(kind="JPEG").ljust(1000, b"\xfb")
    plain = base64.b64encode(data).decode()
    assert plain.endswith("=") and "+" in plain
    texts = [
        data_url(data, "image/gif"),
        data_url(data, "application/octet-stream;name=a.bin"),
        f" DATA:;BASE64,{plain}\n",
        plain,
        plain.rstrip("="),
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode(),
        f"data:image/jpeg;base64,{quote(plain, safe='')}",
        f"data:image/jpeg,{quote(data)}",
    ]
    assert [ImageSource(text).file() for text in texts] == [data] * len(texts)


@pytest.mark.parametrize("text", ["data:image/png;base64,AAAAA", "data:image/png;base64,AA*A", "data:;base64,é"])
def test_invalid_base64_is_named(text):
    with pytest.raises(LuceError, match="base64 is truncated or invalid"):
        ImageSource(text).file()
