"""Parses one GGUF file as untrusted input: every count, offset and shape is checked against a bound."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUF_MAGIC, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from luce.errors import LuceError

# These limits are far beyond any real model, and small enough that a corrupt count is rejected at once.
MAX_KEYS = 4096
MAX_TENSORS = 16384
MAX_ITEMS = 2**22
MAX_DIMENSIONS = 4
MAX_NESTING = 8
MAX_STRING_BYTES = 2**26
# The weight types of the ROCmFP forks of ggml. Lucebox publishes DeepSeek V4 and V4.1 in them.
ROCM_TYPES = {
    100: "Q4_0_ROCMFP4",
    101: "Q4_0_ROCMFP4_FAST",
    102: "Q6_0_ROCMFPX",
    103: "Q8_0_ROCMFPX",
    104: "Q3_0_ROCMFPX",
    105: "Q3_1_ROCMFP3_MIX",
    106: "Q2_1_ROCMFP2_MIX",
    107: "Q2_0_ROCMFP2",
}


class Truncated(LuceError):
    """A file ends before its header or its tensors do."""


def corrupt(path: Path | str, cause: object) -> LuceError:
    return LuceError(f"{str(path)!r} is corrupt ({cause}); download it again")


def open_gguf(path: Path, *, size: int | None = None, name: str | None = None) -> "Reader":
    """With `size`, the path holds only the start of a file of that size. Errors then call that file `name`."""
    shown = repr(name or str(path))
    try:
        if not path.is_file():
            raise LuceError(f"there is no file {shown}; check the path")
        with path.open("rb") as file:
            magic, version = file.read(4), file.read(4)
        if magic != struct.pack("<I", GGUF_MAGIC):
            raise LuceError(f"{shown} is not a GGUF file; give a .gguf file, a checkpoint folder or a hub id")
        if version in (struct.pack(">I", 2), struct.pack(">I", 3)):
            raise LuceError(f"{shown} is big-endian; convert it with gguf-convert-endian, or get the usual file")
        return Reader(path, size)
    except OSError as error:
        raise LuceError(f"cannot read {shown}: {error.strerror}; check the path and its permissions") from error
    except (EOFError, struct.error) as error:
        raise Truncated(f"{shown} ends too soon, so it is half-downloaded or corrupt; download it again") from error
    except (ValueError, KeyError, OverflowError) as error:
        raise corrupt(name or path, ascii(str(error))[1:-1][:120]) from error


class Reader(GGUFReader):
    """The gguf package's reader, with bounds checks, and with each metadata array read in one piece.

    The base class makes several NumPy objects for each array item, which takes many seconds for a large vocabulary.
    """

    def __init__(self, path: Path, size: int | None = None) -> None:
        """With `size`, the path holds only the start of a file of that size, and every tensor's data reads as zeros."""
        self._size, self._is_past_header = size, False
        self.metadata: dict[str, Any] = {}
        self._items_left = MAX_ITEMS
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        end = int(offset) + int(count) * np.dtype(dtype).itemsize
        if self._size is not None and self._is_past_header:
            if end > self._size:
                raise ValueError("a tensor lies beyond its end")
            return np.broadcast_to(np.zeros(1, dtype), int(count))
        if end > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_str(self, offset: int) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        _require_at_most(self._get(offset, np.uint64)[0], 1024, "bytes in a name")
        return super()._get_str(offset)

    def _build_fields(self, offs: int, count: int) -> int:
        _require_at_most(count, MAX_KEYS, "keys")
        for _ in range(count):
            [key], offs = self._values(offs, GGUFValueType.STRING, 1)
            [value], offs = self._values(offs + 4, GGUFValueType(self._get(offs, np.uint32)[0]), 1)
            if key in self.metadata:
                raise ValueError(f"it has the key {key} twice")
            self.metadata[key] = value
        self.alignment = self.metadata.get("general.alignment", self.alignment)
        if type(self.alignment) is not int or self.alignment <= 0 or self.alignment % 8:
            raise ValueError("its alignment is no multiple of 8")
        version = self.metadata.get("general.quantization_version")
        if type(version) is int and version > GGML_QUANT_VERSION:
            raise LuceError(f"the file has quantization version {version}; use one of version {GGML_QUANT_VERSION}")
        return offs

    def _values(self, offset: int, kind: GGUFValueType, count: int, depth: int = 0) -> tuple[list[Any], int]:
        """Returns `count` values and the offset after them. All arrays count towards one limit on items."""
        _require_at_most(count, self._items_left, "items in an array")
        self._items_left -= count
        if kind == GGUFValueType.ARRAY:
            return self._arrays(offset, count, depth + 1)
        if kind != GGUFValueType.STRING:
            numbers = self._get(offset, self.gguf_scalar_to_np[kind], count)
            return numbers.tolist(), offset + numbers.nbytes
        data, length_at, strings = self.data.data, struct.Struct("<Q").unpack_from, []
        limit = offset + MAX_STRING_BYTES
        for _ in range(count):
            start = offset + 8
            offset = start + length_at(data, offset)[0]
            if offset > limit:
                raise ValueError(f"it claims over {MAX_STRING_BYTES} bytes of text under one key")
            strings.append(str(data[start:offset], "utf-8", "replace"))
        if offset > len(data):
            raise EOFError
        return strings, offset

    def _arrays(self, offset: int, count: int, depth: int) -> tuple[list[Any], int]:
        _require_at_most(depth, MAX_NESTING, "levels of arrays")
        arrays = []
        for _ in range(count):
            kind, length = struct.unpack_from("<IQ", self.data.data, offset)
            items, offset = self._values(offset + 12, GGUFValueType(kind), length, depth)
            arrays.append(items)
        return arrays, offset

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        _require_at_most(count, MAX_TENSORS, "tensors")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        known_types = set(GGMLQuantizationType)
        for field in fields:
            *_, shape, [kind], [offset] = field.parts
            if not 1 <= len(shape) <= MAX_DIMENSIONS or not 0 < np.prod(shape, dtype=np.float64) < 2**40:
                raise ValueError(f"tensor {field.name} has an impossible shape")
            if kind in ROCM_TYPES:
                raise _rocm_type_error(field.name, kind)
            if kind not in known_types:
                raise LuceError(f"tensor {field.name!r} has the unknown quant type {kind}; use a file such as Q4_K_M")
            if int(offset) % self.alignment or offset >= 2**48:
                raise ValueError(f"tensor {field.name} has an impossible offset")
        self._is_past_header = True
        super()._build_tensors(start_offs, fields)
        end = 0
        for tensor in sorted(self.tensors, key=lambda tensor: tensor.data_offset):
            if tensor.data_offset < end:
                raise ValueError(f"tensor {tensor.name} overlaps another")
            end = tensor.data_offset + tensor.n_bytes


def _rocm_type_error(name: str, kind: int) -> LuceError:
    """A later shard names no architecture, so the remedy covers both cases."""
    return LuceError(
        f"tensor {name!r} has the type {ROCM_TYPES[kind]}, which only Lucebox and other ROCmFP forks read; use a file "
        "with llama.cpp's types, as model=deepseek-v4-flash and model=deepseek-v4.1-flash do for DeepSeek"
    )


def _require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it claims {count} {what}")
