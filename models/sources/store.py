"""The cache of the GGUF files that luce generates: imported checkpoints and random weights."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.progress import notice
from luce.storage import home

# This is part of every cached file's name. Increment it when the same inputs would give different contents.
FORMAT_VERSION = 2


def checkpoint_fingerprint(folder: Path) -> object:
    """Returns a value that changes whenever the checkpoint in the folder does."""
    if not (folder / "config.json").exists():
        raise LuceError(f"{str(folder)!r} has no config.json; give a checkpoint's folder, or the .gguf file itself")
    files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".safetensors"))
    return [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.exists()]


def cached_gguf(kind: str, inputs: object, write: Callable[[Path], None]) -> ModelFile:
    """Returns the file for `inputs`. On a cache miss, one process calls `write` and any others wait for it."""
    digest = hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]
    path = home() / "models" / f"{kind}-v{FORMAT_VERSION}-{digest}" / "model.gguf"
    if file := _open_if_intact(path):
        return file
    try:
        path.parent.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent.with_suffix(".lock")):
            if file := _open_if_intact(path):
                return file
            if path.exists():
                notice(f"The stored model {str(path)!r} is damaged, so it is made again.")
            _write_afresh(path, write)
    except OSError as error:
        raise LuceError(f"cannot write {str(path)!r}: {error.strerror}; set LUCE_HOME to another folder") from error
    return ModelFile(path)


def _open_if_intact(path: Path) -> ModelFile | None:
    with suppress(LuceError):
        return ModelFile(path)
    return None


def _write_afresh(path: Path, write: Callable[[Path], None]) -> None:
    shutil.rmtree(path.parent, ignore_errors=True)  # a killed process may have left a partial file
    try:
        write(path)
    except BaseException:
        shutil.rmtree(path.parent, ignore_errors=True)
        raise
