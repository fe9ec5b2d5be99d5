"""Memory-maps a model's GGUF file, or all of its shards."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luce.errors import LuceError
from luce.models.gguf.dialects import standardized
from luce.models.gguf.header import Header
from luce.models.gguf.reading import Reader, corrupt, open_gguf
from luce.models.tensor import Tensor

SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)


class ModelFile:
    """The constructor takes any shard of a split model. The attribute `path` is always the first shard."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        readers = [open_gguf(self.path)]
        if readers[0].metadata.get("split.count", 0) not in (0, 1):
            paths = _shard_paths(self.path, readers[0].metadata["split.count"])
            readers = [readers[0] if shard == self.path else open_gguf(shard) for shard in paths]
            self.path = paths[0]
            if [reader.metadata.get("split.no") for reader in readers] != list(range(len(paths))):
                raise LuceError(f"the shards of {str(self.path)!r} are misnumbered; name them as published")
        self.header = header_of(readers, self.path)
        self._data = {entry.name: entry.data.reshape(-1).view(np.uint8) for each in readers for entry in each.tensors}

    def data(self, name: str) -> NDArray[np.uint8]:
        """Returns the tensor's bytes as a flat, read-only view of the file."""
        return self._data[name]


def header_of(shards: Sequence[Reader], path: Path) -> Header:
    """Joins the tensor tables of a model's shards. Errors name `path`."""
    metadata = shards[0].metadata
    entries = [entry for shard in shards for entry in shard.tensors]
    # GGUF lists the dimensions innermost first, which is the reverse of NumPy's order.
    tensors = {
        entry.name: Tensor(entry.name, tuple(entry.shape.tolist()[::-1]), entry.tensor_type) for entry in entries
    }
    if not len(tensors) == len(entries) == metadata.get("split.tensors.count", len(entries)):
        raise LuceError(f"the shards of {str(path)!r} do not belong together; download them all again")
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise corrupt(path, "it names no architecture")
    return standardized(Header(architecture, metadata, tensors))


def shard_names(name: str) -> list[str]:
    """Given the name of any shard, returns the names of all shards. An unsplit model has only the one name."""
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
