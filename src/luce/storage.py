"""Locates LUCE_HOME, writes files atomically, and guards cached files with a checksum."""

import errno
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The system reports these errors from `write` and `close`, so Python cannot name the file.
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CHECKSUM_BYTES = 4


def home() -> Path:
    """Returns the folder that holds builds, profiles, studies, imported models and the user's configs."""
    return Path(os.environ.get("LUCE_HOME") or "~/.luce").expanduser().absolute()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes a failed write in the block name `path`, in place of no file or of a temporary file beside it."""
    try:
        yield
    except OSError as error:
        is_temporary = str(error.filename).startswith(str(path.parent / ".partial-"))
        if error.errno not in _DISK_ERRORS and not is_temporary:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that is renamed to `path` when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        temporary = Path(folder) / path.name
        yield temporary
        temporary.replace(path)


def checksum(data: bytes) -> bytes:
    """The CRC starts from a value other than 0, so that a file of zeros does not pass."""
    return zlib.crc32(data, len(data) + 1).to_bytes(_CHECKSUM_BYTES)


def write_checked(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data + checksum(data))


def read_checked(path: Path) -> bytes | None:
    """Returns the data that `write_checked` stored, or None if the file is missing, unreadable or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    data = stored[:-_CHECKSUM_BYTES]
    return data if stored[-_CHECKSUM_BYTES:] == checksum(data) else None
