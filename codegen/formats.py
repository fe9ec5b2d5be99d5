"""The weight types that luce has templates for, and the activation encoding that each needs in a GEMM."""

from enum import StrEnum
from functools import cache
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from luce.errors import LuceError
from luce.models.tensor import Tensor

TEMPLATES = Path(__file__).parent / "templates"
# The bytes of a repacked block on a GPU and on a CPU, for the types where they differ from the file's.
# A GPU stores the eighth sign bit, which some types leave implicit. A CPU stores a codebook's levels, not its indices,
# except for routed experts. Both widen MXFP4's scale to bf16.
_PACKED_BYTES = {
    GGMLQuantizationType.IQ2_XXS: (70, 102),
    GGMLQuantizationType.IQ2_XS: (78, 106),
    GGMLQuantizationType.IQ2_S: (82, 106),
    GGMLQuantizationType.IQ3_XXS: (102, 134),
    GGMLQuantizationType.IQ3_S: (110, 134),
    GGMLQuantizationType.MXFP4: (18, 18),
}

TERNARY_TYPES = (GGMLQuantizationType.IQ1_S, GGMLQuantizationType.IQ1_M)


class Encoding(StrEnum):
    """How a GEMM's activations are quantized. Their block size is 32, unless the weights have super-blocks."""

    Q256 = "Q256"  # int8, a scale for every 256
    Q32 = "Q32"  # int8, a scale for every 32
    FLOAT = "FLOAT"  # fp16 on a GPU, fp32 on a CPU


def encoding_for(weights: GGMLQuantizationType) -> Encoding:
    block, _ = GGML_QUANT_SIZES[weights]
    return {256: Encoding.Q256, 64: Encoding.Q32, 32: Encoding.Q32, 1: Encoding.FLOAT}[block]


def packed_block_bytes(kind: GGMLQuantizationType, *, on_cpu: bool) -> int:
    return _PACKED_BYTES[kind][on_cpu] if kind in _PACKED_BYTES else GGML_QUANT_SIZES[kind][1]


@cache
def codebook_of(kind: GGMLQuantizationType) -> tuple[int, ...]:
    """Returns a type's codebook as 32-bit words, laid out as its header describes. It is empty for most types."""
    traits = getattr(quants, kind.name, None)
    if traits is None or traits.grid_hex is None:
        return ()
    traits.init_grid()
    values = traits.grid.reshape(traits.grid_shape)
    if kind in TERNARY_TYPES:
        values = (values[:, :4] + 1) + 16 * (values[:, 4:] + 1)
    return tuple(values.astype(np.uint8).reshape(-1).view("<u4").tolist())


@cache
def supported_types() -> tuple[GGMLQuantizationType, ...]:
    weight_types = (kind for kind in GGMLQuantizationType if kind is not GGMLQuantizationType.I32)
    return tuple(kind for kind in weight_types if (TEMPLATES / header_of(kind)).exists())


def header_of(kind: GGMLQuantizationType) -> str:
    """Returns the path of the header that describes a type, in a struct with the type's name."""
    return f"quants/{kind.name.lower()}.h"


def require_supported(tensor: Tensor, *, packed: bool) -> None:
    """A tensor that is not packed is converted to floats as it is loaded. llama-quantize quantizes any that is 2-D."""

    def can_convert(kind: GGMLQuantizationType) -> bool:
        return encoding_for(kind) is Encoding.FLOAT or (tensor.outputs > 1 and not codebook_of(kind))

    allowed = [kind for kind in supported_types() if packed or can_convert(kind)]
    if tensor.type not in allowed:
        names = ", ".join(kind.name for kind in allowed)
        raise LuceError(
            f"tensor {tensor.name!r} has quant type {tensor.type.name}; use a file where it is one of {names}"
        )
