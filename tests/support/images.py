"""Image files, each dialect's image parts, and scripted models that read images."""

import base64
import io
from dataclasses import replace

from PIL import Image

from luce.models.vision.families.gemma4v import GemmaProcessor
from luce.models.vision.families.qwen3vl import QwenProcessor
from luce.serve.model import Model
from support.dialects import MESSAGES, RESPONSES
from support.scripted import tokenizer_metadata_for
from support.tiny import tiny_header

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
# An image whose sides are multiples of 32 keeps its size, with a token for each 32 x 32 pixels.
QWEN = QwenProcessor(patch_size=16, merge_size=2, min_tokens=1, max_tokens=1024)
GEMMA = GemmaProcessor(patch_size=16, merge_size=3, max_tokens=2)


def image_file(image=RED, kind="PNG", size=(64, 32), **options):
    """`image` is a picture, or the colour of a plain one."""
    image = image if isinstance(image, Image.Image) else Image.new("RGB", size, image)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_part(dialect, image, **fields):
    """`image` is a file's bytes, or a URL."""
    if dialect is MESSAGES:
        if isinstance(image, str):
            return {"type": "image", "source": {"type": "url", "url": image}}
        data = base64.b64encode(image).decode()
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    url = image if isinstance(image, str) else data_url(image)
    if dialect is RESPONSES:
        return {"type": "input_image", "image_url": url, **fields}
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def content(dialect, *items):
    """A string is a text, and bytes are an image file."""
    kind = "input_text" if dialect is RESPONSES else "text"
    return [{"type": kind, "text": item} if isinstance(item, str) else image_part(dialect, item) for item in items]


def seeing_model(template_name, config, source=None):
    """As in some published files, the image's tokens are typed as text. `source` replaces the chat template."""
    processor = GEMMA if "gemma" in template_name else QWEN
    tags = processor.start_token, processor.row_token, processor.end_token
    metadata = tokenizer_metadata_for(template_name, further_tags=tags)
    metadata["tokenizer.chat_template"] = source or metadata["tokenizer.chat_template"]
    return Model(replace(tiny_header("llama"), metadata=metadata), config, image_processor=processor)


def install(api, model):
    api.service.model, api.engine.tokenizer = model, model.tokenizer
    return api


def colours(request):
    """Returns the colour of the first pixel of each image in an engine request."""
    return [tuple(image.pixels[0, 0].tolist()) for image in request.images]
