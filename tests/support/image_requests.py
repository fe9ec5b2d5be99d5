"""Requests with images for a decoder alone, whose embeddings are random and follow from each image's digest."""

import hashlib

import numpy as np

from luce.engine.images.inputs import Image
from luce.engine.scheduling.requests import Request
from luce.errors import LuceError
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
