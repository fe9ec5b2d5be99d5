"""A weight tensor as a model file declares it: a name, a shape and a type, with no data."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


@dataclass(frozen=True)
class Tensor:
    """One entry of a GGUF tensor table. The shape is in NumPy's order, so a matrix is (outputs, inputs).

    The matrices of a layer's experts are stacked as (experts, outputs, inputs).
    A GEMM treats a vector as a matrix with one output.
    """

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    # A factor for the whole matrix, or for each expert's, as NVFP4 has. The file keeps it as a tensor of its own.
    scale: "Tensor | None" = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    @property
    def outputs(self) -> int:
        return prod(self.shape[-2:-1])

    @property
    def matrices(self) -> int:
        return prod(self.shape[:-2])

    @property
    def nbytes(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.size // block * block_bytes


def with_scales(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """Lists the tensors, each followed by its scale if it has one."""
    return tuple(each for tensor in tensors for each in (tensor, tensor.scale) if each)
