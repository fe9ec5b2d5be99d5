"""Reads the matrices of an FP8 checkpoint, such as Mistral and DeepSeek publish.

`name.weight` holds E4M3 values. Its scales are `name.weight_scale_inv` or `name.scale`: one for the whole matrix, or
one for each block of it. `name.activation_scale` is only for FP8 activations.
DeepSeek's experts have the same names, but hold MXFP4 codes as int8.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luce.models.checkpoint import mxfp4
from luce.models.checkpoint.names import WRAPPERS
from luce.models.modeling.family import Floats

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Fp8Matrix:
    """Stands in for a safetensors slice of floats. Indexing it dequantizes those weights."""

    codes: Bytes
    scales: Floats

    def get_shape(self) -> list[int]:
        return list(self.codes.shape)

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Floats:
        import ml_dtypes  # It takes most of a second to import.

        ranges = (*np.index_exp[index], slice(None))
        axes = zip(self.codes.shape, self.scales.shape, ranges, strict=False)
        scales = self.scales[np.ix_(*(np.arange(size)[own] // _block_size(size, count) for size, count, own in axes))]
        values: Floats = self.codes[index].view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales
        return values


def _block_size(size: int, blocks: int) -> int:
    """A block's side is a power of two, and the last block may be cut short."""
    return 1 << ((size - 1) // blocks).bit_length()


@dataclass(frozen=True)
class _ByteTensor:
    """Stands in for a safetensors slice of the type U8."""

    values: Bytes

    def get_shape(self) -> list[int]:
        return list(self.values.shape)

    def get_dtype(self) -> str:
        return "U8"

    def __getitem__(self, index: Any) -> Bytes:
        values: Bytes = self.values[index]
        return values


def with_scaled_matrices(files: Sequence[Path], stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored tensors, with an Fp8Matrix for each FP8 matrix, and MXFP4 under the names of mxfp4.py."""
    scale_names = [name for name in stored if name.endswith((".weight_scale_inv", ".scale"))]
    scaled = {name: matrix for name in scale_names if (matrix := f"{name.rpartition('.')[0]}.weight") in stored}
    tensors, raw = dict(stored), stored_bytes(files) if scaled else {}
    for scale_name, name in scaled.items():
        codes, scales = tensors.pop(name), tensors.pop(scale_name)
        tensors.pop(f"{name.removesuffix('.weight')}.activation_scale", None)
        shape, scale_shape = codes.get_shape(), scales.get_shape()
        has_exponents = scales.get_dtype() in ("F8_E8M0", "U8")
        if codes.get_dtype() in ("I8", "U8") and has_exponents:
            tensors[name + mxfp4.CODES_SUFFIX] = _ByteTensor(raw[name].reshape(*scale_shape, mxfp4.BLOCK // 2))
            tensors[name + mxfp4.SCALES_SUFFIX] = _ByteTensor(raw[scale_name].reshape(scale_shape))
            continue
        factors = np.exp2(raw[scale_name] - np.float32(127)) if has_exponents else scales[...].astype(np.float32)
        blocks = [1] * len(shape) if factors.size == 1 else scale_shape
        covered = [-(-size // _block_size(size, count)) for size, count in zip(shape, blocks, strict=False)]
        if codes.get_dtype() != "F8_E4M3" or len(blocks) != len(shape) or covered != blocks:
            raise ValueError(f"{name} is no FP8 matrix with a scale for each block")
        tensors[name] = Fp8Matrix(raw[name].reshape(shape), factors.reshape(blocks))
    return tensors


def stored_bytes(files: Sequence[Path]) -> dict[str, Bytes]:
    """Maps every tensor's bytes, since safetensors cannot give FP8 to NumPy. It has already validated the files."""
    tensors = {}
    for path in files:
        data = np.memmap(path, np.uint8, "r")
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        for name, entry in json.loads(data[8:start].tobytes()).items():
            if name != "__metadata__":
                first, end = entry["data_offsets"]
                tensors[WRAPPERS.sub("", name)] = data[start + first : start + end]
    return tensors
