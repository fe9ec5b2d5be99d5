"""Derives the content-addressed paths of the build cache."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from luce.storage import home

FORMAT_VERSION = 2

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:["<](?:[^">\n]*/)?([^">\n]+))?', re.MULTILINE)


def cache_path(kind: str, *inputs: object) -> Path:
    """Returns the path of the cache entry for `inputs`, whose reprs must cover everything that affects the entry."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]
    return home() / "builds" / f"v{FORMAT_VERSION}" / kind / digest


def units_with_headers(files: Mapping[str, str]) -> dict[str, list[tuple[str, str]]]:
    """Maps each translation unit (.cpp or .cu) to the path and text of every file that it may include.

    The scan is conservative: it ignores `#if`, matches by base name, and takes `#include MACRO` to mean all files.
    """
    by_name = defaultdict(list)
    for path in files:
        by_name[PurePosixPath(path).name].append(path)
    includes = {
        path: {other for name in _INCLUDE.findall(text) for other in (by_name[name] if name else files)}
        for path, text in files.items()
    }

    def transitive_includes(unit: str) -> list[tuple[str, str]]:
        reached, frontier = set[str](), {unit}
        while frontier:
            reached |= frontier
            frontier = {other for path in frontier for other in includes[path]} - reached
        return [(path, files[path]) for path in sorted(reached)]

    return {path: transitive_includes(path) for path in sorted(files) if path.endswith((".cpp", ".cu"))}
