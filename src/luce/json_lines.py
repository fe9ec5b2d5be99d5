"""Reads JSON values that follow one another, as in JSON Lines, where a value may also span several lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

# Concatenated files have a byte order mark where each one begins.
_VALUE_START = re.compile(r"[^\s\ufeff]")


class JsonLinesError(ValueError):
    """`line` is where the unreadable value begins."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Yields each value with the number of the line on which it begins."""
    decoder, line, previous, end = json.JSONDecoder(), 1, 0, 0
    while found := _VALUE_START.search(text, end):
        line, previous = line + text.count("\n", previous, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            where = f"at line {error.lineno}, column {error.colno}"
            raise JsonLinesError(line, f"not JSON ({error.msg.removesuffix(' at')} {where})") from error
        except (ValueError, RecursionError) as error:
            raise JsonLinesError(line, str(error)) from error
        yield line, value
