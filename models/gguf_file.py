"""A model's GGUF file, or its shards, mapped into memory."""

import os
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUF_MAGIC, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from luce.errors import LuceError
from luce.models.header import Header
from luce.models.ops import Tensor

SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)

# Far beyond any real model, and small enough that a corrupt count is refused at once.
MOST_KEYS = 4096
MOST_TENSORS = 16384
MOST_ITEMS = 2**22
MOST_DIMENSIONS = 4
MOST_STRING_BYTES = 2**26


class ModelFile:
    """`path` may name any shard of a split model; `.path` is then the first."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        readers = [_open(self.path)]
        if readers[0].metadata.get("split.count", 0) not in (0, 1):
            paths = _shard_paths(self.path, readers[0].metadata["split.count"])
            readers = [readers[0] if shard == self.path else _open(shard) for shard in paths]
            self.path = paths[0]
            if [reader.metadata.get("split.no") for reader in readers] != list(range(len(paths))):
                raise LuceError(f"the shards of {str(self.path)!r} are misnumbered; name them as published")
        metadata = readers[0].metadata
        entries = [entry for reader in readers for entry in reader.tensors]
        self._data = {entry.name: entry.data.reshape(-1).view(np.uint8) for entry in entries}
        if not len(self._data) == len(entries) == metadata.get("split.tensors.count", len(entries)):
            raise LuceError(f"the shards of {str(self.path)!r} do not belong together; download them all again")
        architecture = metadata.get("general.architecture")
        if not isinstance(architecture, str):
            raise _corrupt(self.path, "it names no architecture")
        tensors = {e.name: Tensor(e.name, tuple(e.shape.tolist()[::-1]), e.tensor_type) for e in entries}
        self.header = Header(architecture, metadata, tensors)

    def data(self, name: str) -> NDArray[np.uint8]:
        """The tensor's bytes, flat and read-only."""
        return self._data[name]


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that a file of this name is part of."""
    match = SHARD_NAME.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    return [f"{match['stem']}-{index + 1:05}-of-{match['count']}.gguf" for index in range(int(match["count"]))]


def _shard_paths(path: Path, count: Any) -> list[Path]:
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise LuceError(f"{str(path)!r} is one shard of several; name them as published, like *-00001-of-00002.gguf")
    for shard in paths:
        if not shard.exists():
            raise LuceError(f"the shard {str(shard)!r} is missing; download it into the same folder")
    return paths


def _corrupt(path: Path, cause: object) -> LuceError:
    return LuceError(f"{str(path)!r} is corrupt ({cause}); download it again")


def _open(path: Path) -> "_Reader":
    shown = repr(str(path))
    try:
        if not path.is_file():
            raise LuceError(f"there is no file {shown}; check the path")
        with path.open("rb") as file:
            magic, version = file.read(4), file.read(4)
        if magic != struct.pack("<I", GGUF_MAGIC):
            raise LuceError(f"{shown} is not a GGUF file; give a .gguf file, a checkpoint folder or a hub id")
        if version in (struct.pack(">I", 2), struct.pack(">I", 3)):
            raise LuceError(f"{shown} is big-endian; convert it with gguf-convert-endian, or get the usual file")
        return _Reader(path)
    except OSError as error:
        raise LuceError(f"cannot read {shown}: {error.strerror}; check the path and its permissions") from error
    except (EOFError, struct.error) as error:
        raise LuceError(f"{shown} ends too soon, so it is half-downloaded or corrupt; download it again") from error
    except (ValueError, KeyError, OverflowError) as error:
        raise _corrupt(path, ascii(str(error))[1:-1][:120]) from error


class _Reader(GGUFReader):
    """The stock reader, with bounds on what a file may claim, and with arrays read whole.

    The stock one makes several NumPy objects for each item of an array: many seconds for a large vocabulary.
    """

    def __init__(self, path: Path) -> None:
        self.metadata: dict[str, Any] = {}
        self._items_left = MOST_ITEMS
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_str(self, offset: int) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        _at_most(self._get(offset, np.uint64)[0], 1024, "bytes in a name")
        return super()._get_str(offset)

    def _build_fields(self, offs: int, count: int) -> int:
        _at_most(count, MOST_KEYS, "keys")
        for _ in range(count):
            start = offs
            [key], offs = self._values(offs, GGUFValueType.STRING, 1)
            kind = GGUFValueType(self._get(offs, np.uint32)[0])
            if kind == GGUFValueType.ARRAY:
                item_kind, length = struct.unpack_from("<IQ", self.data.data, offs + 4)
                value, offs = self._values(offs + 16, GGUFValueType(item_kind), length)
            else:
                [value], offs = self._values(offs + 4, kind, 1)
            if key in self.metadata:
                raise ValueError(f"it has the key {key} twice")
            self.metadata[key] = value
            if key == "general.alignment":  # the one field that the stock reader looks up
                self._push_field(ReaderField(start, key, [np.array([value], object)], [0], [kind]), skip_sum=True)
        return offs

    def _values(self, offset: int, kind: GGUFValueType, count: int) -> tuple[list[Any], int]:
        """`count` values, and the offset that follows them."""
        _at_most(count, self._items_left, "items in an array")
        self._items_left -= count
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        if kind != GGUFValueType.STRING:
            numbers = self._get(offset, self.gguf_scalar_to_np[kind], count)
            return numbers.tolist(), offset + numbers.nbytes
        data, length_at, strings = self.data.data, struct.Struct("<Q").unpack_from, []
        limit = offset + MOST_STRING_BYTES
        for _ in range(count):
            start = offset + 8
            offset = start + length_at(data, offset)[0]
            if offset > limit:
                raise ValueError(f"it claims over {MOST_STRING_BYTES} bytes of text under one key")
            strings.append(str(data[start:offset], "utf-8", "replace"))
        if offset > len(data):
            raise EOFError
        return strings, offset

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        _at_most(count, MOST_TENSORS, "tensors")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        known_types = set(GGMLQuantizationType)
        for field in fields:
            *_, shape, [kind], [offset] = field.parts
            if not 1 <= len(shape) <= MOST_DIMENSIONS or not 0 < np.prod(shape, dtype=np.float64) < 2**40:
                raise ValueError(f"tensor {field.name} has an impossible shape")
            if kind not in known_types:
                raise LuceError(f"tensor {field.name!r} has the unknown quant type {kind}; use a file such as Q4_K_M")
            if int(offset) % self.alignment or offset >= 2**48:
                raise ValueError(f"tensor {field.name} has an impossible offset")
        super()._build_tensors(start_offs, fields)
        end = 0
        for tensor in sorted(self.tensors, key=lambda tensor: tensor.data_offset):
            if tensor.data_offset < end:
                raise ValueError(f"tensor {tensor.name} overlaps another")
            end = tensor.data_offset + tensor.n_bytes


def _at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"it claims {count} {what}")
