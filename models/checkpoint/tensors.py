"""Reads a checkpoint's tensors piece by piece, in the order and the conventions of GGUF."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quantize
from numpy.typing import NDArray
from safetensors import safe_open

from luce.models.checkpoint import mxfp4
from luce.models.checkpoint.config import read_json
from luce.models.checkpoint.fp8 import with_scaled_matrices
from luce.models.checkpoint.names import EXPERT_BLOCKS, WRAPPERS, is_ignored, names_of
from luce.models.gguf.header import Header
from luce.models.gguf.quant_mix import FOLDED_VECTOR_ROLES, PER_HEAD_ROLES, role_of
from luce.models.modeling.family import Checkpoint, Floats, StoredPart
from luce.models.modeling.reader import unsupported
from luce.models.tensor import Tensor

INDEX = "model.safetensors.index.json"
# At most this many weights of a large table are converted at a time.
CHUNK_WEIGHTS = 2**22
FLOAT_TYPES = ("F32", "F16", "BF16")
INTEGER_TYPES = ("I32", "I64")


def weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    return sorted({folder / Path(name).name for name in read_json(folder / INDEX)["weight_map"].values()})


def stored_tensors(folder: Path) -> dict[str, Any]:
    """Opens each tensor as a safetensors slice, which reads nothing until it is indexed."""
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16; imported here since it takes most of a second)

    stored: dict[str, Any] = {}
    for path in weight_files(folder):
        file: Any = safe_open(path, "numpy")
        stored |= {WRAPPERS.sub("", name): file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return stored


def row_chunks(rows: int, size: int) -> list[slice]:
    """Divides the rows of a tensor of `size` weights into ranges that are small enough to hold as floats."""
    step = max(CHUNK_WEIGHTS * rows // size, 1)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


@dataclass(frozen=True)
class _Piece:
    """A part of a stored tensor, which must have this shape apart from axes of length 1."""

    name: str
    shape: tuple[int, ...]
    index: tuple[slice, ...] = (slice(None),)
    extract: Callable[[NDArray[Any]], NDArray[Any]] = lambda values: values


class CheckpointTensors:
    """`convert(role, values)` returns GGUF's values. The `computed` tensors do not come from the checkpoint's files."""

    def __init__(
        self,
        folder: Path,
        convert: Callable[[str, Floats], Floats],
        computed: Mapping[str, Floats],
        checkpoint: Checkpoint | None = None,
        find_part: Callable[[Tensor], StoredPart | None] = lambda tensor: None,
    ) -> None:
        self._find_part = find_part
        self._stored = with_scaled_matrices(weight_files(folder), stored_tensors(folder))
        self._convert, self._computed, self._checkpoint = convert, computed, checkpoint

    def check(self, header: Header) -> None:
        """Checks that the checkpoint holds the header's tensors, and nothing else that matters."""
        if unread := self._computed.keys() - header.tensors.keys():
            raise unsupported(f"RoPE frequency factors ({min(unread)})")
        for name, values in self._computed.items():
            if values.shape != header.tensors[name].shape:
                raise ValueError(f"config.json gives {values.size} values for {name}, not {header.tensors[name].size}")
        sought = (tensor for tensor in header.tensors.values() if tensor.name not in self._computed)
        wanted: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {}
        for tensor in sought:
            for piece in self._find(tensor):
                if tensor.type is GGMLQuantizationType.MXFP4:
                    wanted |= {name: (shape, ("U8",)) for name, shape in mxfp4.stored_shapes(piece.name, piece.shape)}
                else:
                    is_integer = tensor.type is GGMLQuantizationType.I32
                    wanted[piece.name] = piece.shape, INTEGER_TYPES if is_integer else FLOAT_TYPES
        for name, (implied, kinds) in wanted.items():
            shape, kind = self._stored[name].get_shape(), self._stored[name].get_dtype()
            if [size for size in shape if size != 1] != [size for size in implied if size != 1]:
                raise ValueError(f"{name} has shape {tuple(shape)} where config.json implies {implied}")
            if kind not in kinds:
                raise unsupported(f"{name} stored as {kind}")
        for name in self._stored:
            if name not in wanted and not is_ignored(name, self._checkpoint):
                raise unsupported(f"the tensor {name!r}")

    def pieces(self, tensor: Tensor) -> Iterator[NDArray[Any]]:
        if tensor.name in self._computed:
            yield self._computed[tensor.name]
            return
        for piece in self._find(tensor):
            if tensor.type is GGMLQuantizationType.MXFP4:
                stored = (self._stored[name][piece.index] for name, _ in mxfp4.stored_shapes(piece.name, piece.shape))
                yield mxfp4.gguf_blocks(*map(piece.extract, stored))
                continue
            if tensor.type is GGMLQuantizationType.I32:
                yield self._stored[piece.name][piece.index].astype(np.int32)
                continue
            values = piece.extract(self._stored[piece.name][piece.index]).astype(np.float32, order="C")
            rows = values.reshape(-1, *tensor.shape[1:][-1:])
            yield quantize(self._convert(role_of(tensor), rows), tensor.type)

    def _find(self, tensor: Tensor) -> list[_Piece]:
        role = role_of(tensor)
        layer = f"layers.{tensor.name.split('.')[1]}." if tensor.name.startswith("blk.") else ""
        if part := self._find_part(tensor):
            experts = [slice(expert, expert + 1) for expert in range(tensor.matrices)]
            indices = experts if role.endswith("_exps") else [slice(None)]
            return [_Piece(layer + part.name, part.shape, (index,), part.extract) for index in indices]
        if role.endswith("_exps"):
            return self._find_experts(layer, role.removeprefix("ffn_").removesuffix("_exps"), *tensor.shape)
        names = [layer + name for name in names_of(role, self._checkpoint)] or [tensor.name]
        name = next((name for name in names if name in self._stored), names[-1])
        # Only the tables with a row for each token are too large to hold as floats, and they keep their order.
        if role in ("token_embd", "per_layer_token_embd", "output"):
            return [_Piece(name, tensor.shape, (rows,)) for rows in row_chunks(tensor.shape[0], tensor.size)]
        if role in PER_HEAD_ROLES:  # A checkpoint stacks the heads' matrices into one.
            return [_Piece(name, (tensor.matrices * tensor.outputs, tensor.inputs))]
        return [_Piece(name, (tensor.size,) if role in FOLDED_VECTOR_ROLES else tensor.shape)]

    def _find_experts(self, layer: str, projection: str, experts: int, rows: int, columns: int) -> list[_Piece]:
        """`projection` is gate, up, gate_up or down."""
        for name in names_of(f"ffn_{projection}_exps", self._checkpoint):
            if {layer + name.format(0), layer + name.format(0) + mxfp4.CODES_SUFFIX} & self._stored.keys():
                return [_Piece(layer + name.format(expert), (rows, columns)) for expert in range(experts)]
        is_half, parts = projection in ("gate", "up"), projection.split("_")
        for block in EXPERT_BLOCKS:
            if (name := f"{layer}{block}.{'gate_up' if is_half else projection}_proj") in self._stored:
                shape = (experts, 2 * rows if is_half else rows, columns)
                own = slice(rows, 2 * rows) if projection == "up" else slice(0, rows)
                return [_Piece(name, shape, (slice(expert, expert + 1), own)) for expert in range(experts)]
        return [
            _Piece(f"{layer}{EXPERT_BLOCKS[-1]}.{expert}.{part}_proj.weight", (rows // len(parts), columns))
            for expert in range(experts)
            for part in parts
        ]
