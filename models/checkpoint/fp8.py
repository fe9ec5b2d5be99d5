"""Dequantizes the FP8 matrices of a checkpoint, such as Mistral publishes.

`name.weight` holds E4M3 values, and `name.weight_scale_inv` multiplies them all. `name.activation_scale` is only for
FP8 activations.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luce.models.checkpoint.names import WRAPPERS
from luce.models.modeling.family import Floats


@dataclass(frozen=True)
class Fp8Matrix:
    """Stands in for a safetensors slice of floats. Indexing it dequantizes those weights."""

    codes: NDArray[np.uint8]
    scale: np.float32

    def get_shape(self) -> list[int]:
        return list(self.codes.shape)

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Floats:
        import ml_dtypes  # It takes most of a second to import.

        values: Floats = self.codes[index].view(ml_dtypes.float8_e4m3fn).astype(np.float32) * self.scale
        return values


def with_fp8_dequantized(files: Sequence[Path], stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored tensors, with one Fp8Matrix in place of the parts of each FP8 matrix."""
    tensors = dict(stored)
    for module in [name.removesuffix(".weight_scale_inv") for name in stored if name.endswith(".weight_scale_inv")]:
        codes, scale = tensors[f"{module}.weight"], tensors.pop(f"{module}.weight_scale_inv")[...]
        if codes.get_dtype() != "F8_E4M3" or scale.size != 1:
            raise ValueError(f"{module} is no FP8 matrix with one scale")
        tensors.pop(f"{module}.activation_scale", None)
        stored_codes = stored_bytes(files, f"{module}.weight").reshape(codes.get_shape())
        tensors[f"{module}.weight"] = Fp8Matrix(stored_codes, np.float32(scale.item()))
    return tensors


def stored_bytes(files: Sequence[Path], name: str) -> NDArray[np.uint8]:
    """safetensors cannot give FP8 to NumPy. It has already validated the files."""
    for path in files:
        data = np.memmap(path, np.uint8, "r")
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        for stored_name, entry in json.loads(data[8:start].tobytes()).items():
            if WRAPPERS.sub("", stored_name) == name:
                first, end = entry["data_offsets"]
                return data[start + first : start + end]
    raise KeyError(name)
