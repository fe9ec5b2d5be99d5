"""The forms in which commands print: JSON, YAML and tables."""

import json
from collections.abc import Iterable, Mapping, Sequence

import yaml


def print_json(result: Mapping[str, object]) -> None:
    """Paths become strings."""
    print(json.dumps(result, indent=2, default=str))


def print_yaml(result: Mapping[str, object]) -> None:
    print(yaml.safe_dump(result, sort_keys=False, allow_unicode=True, width=float("inf")), end="")


def table(rows: Iterable[Sequence[str]]) -> str:
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def disk_size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
