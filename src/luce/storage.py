"""Where luce keeps things, and how it writes them without leaving half a file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def home() -> Path:
    """The folder of builds, profiles, studies, imported models and the user's own configs."""
    return Path(os.environ.get("LUCE_HOME") or "~/.luce").expanduser().absolute()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        temporary = Path(folder) / path.name
        yield temporary
        temporary.replace(path)
