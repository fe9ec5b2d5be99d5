"""Tiny decoders that take images, and requests whose embeddings are random and follow from each image's digest."""

import hashlib

import numpy as np

from luce.engine.images.inputs import Image
from luce.engine.scheduling.requests import Request
from luce.errors import LuceError
from support.engine import SETTINGS
from support.tiny import SHAPES, tiny_model

PLACEHOLDER = 3
_WIDE_HEADS = {"attention.key_length_swa": 128, "attention.value_length_swa": 128, "rope.dimension_count_swa": 128}
DECODERS = {
    # The sections leave the last pairs to time alone.
    "qwen35": {"rope_sections": [9, 4, 3], "rope_base": 100.0},
    # On NVIDIA's cards, these heads take the transposed kernel.
    "gemma4": {"metadata": SHAPES["gemma4"].metadata | {"expert_count": 0} | _WIDE_HEADS},
    "gemma4-e": {},
}
_SHAPES = {"layers": 4, "hidden_size": 256, "ffn": 256, "heads": 4, "kv_heads": 2, "head_dim": 64, "vocab": 512}
_SHAPES |= {"key_heads": 2, "value_heads": 4, "ssm_head_dim": 64, "mtp": "false"}
_TOWER = {"layers": 2, "hidden_size": 128, "ffn": 128, "heads": 2}
# The settings of a tiny Qwen for a real server. With model.projector=synthetic it has a random encoder.
SEEING_QWEN = [
    *("model=qwen3.8-27b", "model.synthetic=true", "model.quant=Q8_0", "draft=none", "kv.context=65536", *SETTINGS),
    *(f"model.shapes.{key}={value}" for key, value in _SHAPES.items()),
    *(f"model.vision.{key}={value}" for key, value in _TOWER.items()),
]


def tiny_decoder(folder, name):
    return tiny_model(folder, name, vocab=288, ffn=256, **DECODERS[name])


class RandomEncoder:
    """Takes three steps for an image. `encoded` lists the names of those that it has finished."""

    def __init__(self, width=256):
        self.width, self.encoded = width, []

    def encode(self, image):
        yield
        yield
        name = image.pixels.tobytes().decode()
        if name == "too large":
            raise LuceError("out of memory")
        self.encoded.append(name)
        embeddings = np.random.default_rng(list(image.digest)).standard_normal((image.tokens, self.width), np.float32)
        return embeddings * np.float32("nan" if name == "not finite" else 0.5)


def image_request(*parts, max_tokens=8, **fields):
    """A part is a list of tokens, or an image as (name, rows, columns)."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, tuple):
            name, rows, columns = part
            pixels, digest = np.frombuffer(name.encode(), np.uint8), hashlib.sha256(name.encode()).digest()
            images.append(Image(len(prompt), rows * columns, digest, (rows, columns), pixels))
        prompt += [PLACEHOLDER] * images[-1].tokens if isinstance(part, tuple) else part
    return Request(prompt, max_tokens, images=tuple(images), **fields)


def replies(updates):
    """Returns the tokens and the log-probabilities, which on a CPU are the same to the bit however they are batched."""
    return [token for each in updates for token in each.tokens], [entry for each in updates for entry in each.logprobs]
