"""Names things in the build cache by what they are made from."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from luce.storage import home

FORMAT_VERSION = 1

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:["<](?:[^">\n]*/)?([^">\n]+))?', re.MULTILINE)


def cache_path(kind: str, *inputs: object) -> Path:
    """Where the thing of this kind that is made from `inputs` lies. Their reprs must hold all that matters."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]
    return home() / "builds" / f"v{FORMAT_VERSION}" / kind / digest


def units_with_headers(files: Mapping[str, str]) -> dict[str, list[tuple[str, str]]]:
    """For each .cpp and .cu file, the path and text of every file that it may read.

    It errs towards too many: it ignores `#if`, matches by base name, and takes `#include MACRO` to mean all files.
    """
    by_name = defaultdict(list)
    for path in files:
        by_name[PurePosixPath(path).name].append(path)
    includes = {
        path: {other for name in _INCLUDE.findall(text) for other in (by_name[name] if name else files)}
        for path, text in files.items()
    }

    def read_by(unit: str) -> list[tuple[str, str]]:
        reached, fresh = set[str](), {unit}
        while fresh:
            reached |= fresh
            fresh = {other for path in fresh for other in includes[path]} - reached
        return [(path, files[path]) for path in sorted(reached)]

    return {path: read_by(path) for path in sorted(files) if path.endswith((".cpp", ".cu"))}
