"""The weight types that luce has templates for, and how each wants a product's inputs rounded."""

from enum import StrEnum
from functools import cache
from pathlib import Path

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from luce.errors import LuceError
from luce.models.ops import Tensor

TEMPLATES = Path(__file__).parent / "templates"


class Encoding(StrEnum):
    """The inputs of a product share a scale over as many values as the weights do."""

    Q256 = "Q256"  # int8, a scale for every 256
    Q32 = "Q32"  # int8, a scale for every 32
    FLOAT = "FLOAT"  # halves on a GPU, floats on a CPU


def encoding_for(weights: GGMLQuantizationType) -> Encoding:
    block, _ = GGML_QUANT_SIZES[weights]
    return {256: Encoding.Q256, 32: Encoding.Q32, 1: Encoding.FLOAT}[block]


@cache
def supported_types() -> tuple[GGMLQuantizationType, ...]:
    return tuple(kind for kind in GGMLQuantizationType if (TEMPLATES / header_of(kind)).exists())


def header_of(kind: GGMLQuantizationType) -> str:
    """The template that describes a type, as a struct with the type's name."""
    return f"quants/{kind.name.lower()}.h"


def require_supported(tensor: Tensor, *, packed: bool) -> None:
    allowed = [kind for kind in supported_types() if packed or encoding_for(kind) is Encoding.FLOAT]
    if tensor.type not in allowed:
        names = ", ".join(kind.name for kind in allowed)
        raise LuceError(
            f"tensor {tensor.name!r} has quant type {tensor.type.name}; use a file where it is one of {names}"
        )
