"""Dequantizes the NVFP4 matrices of a checkpoint from NVIDIA's ModelOpt.

`name.weight` has two E2M1 codes in each byte, the first in its low half. `name.weight_scale` has an E4M3 scale for each
16 weights, and `name.weight_scale_2` multiplies them all. `name.input_scale` is only for FP4 activations.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luce.models.checkpoint.fp8 import stored_bytes
from luce.models.checkpoint.tensors import weight_files
from luce.models.modeling.family import Floats

BLOCK = 16


@dataclass(frozen=True)
class Nvfp4Matrix:
    """Stands in for a safetensors slice of floats. Indexing it dequantizes a range of rows."""

    codes: Any
    scales: NDArray[np.uint8]
    global_scale: float

    def get_shape(self) -> list[int]:
        return [self.scales.shape[0], self.scales.shape[1] * BLOCK]

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, rows: slice) -> Floats:
        import ml_dtypes  # It takes most of a second to import.

        codes, scales = self.codes[rows], self.scales[rows].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        values = np.stack([codes & 15, codes >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        blocks: Floats = values.reshape(*scales.shape, BLOCK) * scales[..., None] * np.float32(self.global_scale)
        return blocks.reshape(len(codes), -1)


def with_nvfp4_dequantized(folder: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored tensors, with one Nvfp4Matrix in place of the parts of each NVFP4 matrix."""
    tensors = dict(stored)
    for module in [name.removesuffix(".weight_scale_2") for name in stored if name.endswith(".weight_scale_2")]:
        codes, scales = tensors[f"{module}.weight"], tensors.pop(f"{module}.weight_scale")
        rows, blocks = scales.get_shape()
        if (codes.get_dtype(), codes.get_shape(), scales.get_dtype()) != ("U8", [rows, blocks * BLOCK // 2], "F8_E4M3"):
            raise ValueError(f"{module} is no NVFP4 matrix")
        global_scale = tensors.pop(f"{module}.weight_scale_2")[...].item()
        tensors.pop(f"{module}.input_scale", None)
        scale_bytes = stored_bytes(weight_files(folder))[f"{module}.weight_scale"].reshape(rows, blocks)
        tensors[f"{module}.weight"] = Nvfp4Matrix(codes, scale_bytes, global_scale)
    return tensors
