"""Writes a GGUF file atomically. Tensors are streamed in pieces, so the model never has to fit in memory."""

import shutil
import struct
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFValueType, GGUFWriter
from numpy.typing import NDArray

from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.tensor import Tensor
from luce.storage import replacing

Pieces = Callable[[Tensor], Iterable[NDArray[Any]]]
Advance = Callable[[int], object]
# llama.cpp requires a signed number under these keys.
SIGNED_KEYS = (".candidate_source_layer",)
# It requires 64-bit items in these lists. Any other list of whole numbers gets 32 bits.
UINT64_LISTS = (".ple.layer_multipliers", ".ple.head_vocab_sizes", ".ple.head_offsets", ".engram.multipliers")


def write_gguf(header: Header, path: Path, pieces: Pieces, advance: Advance | None = None) -> None:
    """`pieces(tensor)` yields the tensor's bytes in order. `advance` is called with the size of each piece."""
    try:
        with replacing(path) as temporary:
            _require_room(header, path)
            try:
                alignment = _write_header(header, temporary)
            except (ValueError, OverflowError, struct.error) as error:
                raise LuceError(f"the model has a setting that GGUF cannot hold ({error}); correct it") from error
            with temporary.open("ab") as file:
                file.write(bytes(-file.tell() % alignment))
                for tensor in header.tensors.values():
                    for piece in pieces(tensor):
                        written = file.write(np.ascontiguousarray(piece).data)
                        if advance:
                            advance(written)
                    file.write(bytes(-file.tell() % alignment))
    except OSError as error:
        raise LuceError(f"cannot write {str(path)!r}: {error.strerror}; set LUCE_HOME to another folder") from error


def _require_room(header: Header, path: Path) -> None:
    free = shutil.disk_usage(path.parent).free
    if header.nbytes > free:
        raise LuceError(
            f"the model needs {header.nbytes / 1e9:.1f} GB in {str(path.parent)!r}, which has {free / 1e9:.1f} GB "
            "free; make room, or set LUCE_HOME to a larger disk"
        )


def _write_header(header: Header, path: Path) -> int:
    """Writes the metadata and the tensor table. Returns the alignment that the tensor data needs."""
    with closing(GGUFWriter(path, header.architecture)) as writer:
        writer.data_alignment = header.metadata.get("general.alignment", writer.data_alignment)
        # GGUF requires this key in a file with quantized tensors.
        for key, value in {"general.quantization_version": GGML_QUANT_VERSION, **header.metadata}.items():
            if value != []:
                kind = GGUFValueType.INT32 if key.endswith(SIGNED_KEYS) else _type_of(value)
                writer.add_key_value(key, value, kind, GGUFValueType.UINT64 if key.endswith(UINT64_LISTS) else None)
        for tensor in header.tensors.values():
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return int(writer.data_alignment)


def _type_of(value: object) -> GGUFValueType:
    if type(value) is int and value >= 0:  # llama.cpp requires counts and token ids to be unsigned
        return GGUFValueType.UINT32 if value < 2**32 else GGUFValueType.UINT64
    return GGUFValueType.get_type(value)
