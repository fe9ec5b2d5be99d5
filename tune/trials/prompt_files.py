"""Reads a file of prompts: text with one on each line, JSON with prompts or chat requests, or a CSV table."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from luce.bench.text_files import located_lines, read_text
from luce.errors import LuceError
from luce.json_lines import JsonLinesError, json_values
from luce.serve.http.errors import invalid_body
from luce.serve.openai.chat_request import ChatBody

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
MAX_BYTES = 2**28
# A prompt in plain text may start with a bracket too, but hardly with an object's key or with an array of strings.
_JSON_START = re.compile(r"""(\[\s*)*\{\s*(["'\u201c]|\w+\s*:)|\[\s*("|\]\s*$)""")
_PROMPT_COLUMNS = ("prompt", "text")
_MAX_TITLE_ROWS = 10
_FORMS = 'write each request as {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}'


@dataclass(frozen=True)
class LocatedRequest:
    """A workload's request, with its location in a file for error messages."""

    location: str
    body: ChatBody


def question(text: str) -> ChatBody:
    return ChatBody.model_validate({"messages": [{"role": "user", "content": text}]})


def read_prompts(path: Path) -> list[LocatedRequest]:
    if path.stat().st_size > MAX_BYTES:
        raise LuceError(f"{path} is over {MAX_BYTES // 2**20} MiB, far more than a trial can run; give a part of it")
    requests = []
    for location, record in _records(path):
        try:
            requests.append(LocatedRequest(location, _request(record)))
        except ValidationError as error:
            raise LuceError(f"{location}: {invalid_body(error)}; {_FORMS}") from error
        except (ValueError, RecursionError) as error:
            raise LuceError(f"{location}: {error}; {_FORMS}") from error
    if not requests:
        raise LuceError(f"{path}:1: the file holds no prompt; write one on each line")
    return requests


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    lines, suffix = located_lines(path), path.suffix.lower()  # this names the line of an encoding error
    if not lines:
        return iter(())
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    if suffix in JSON_SUFFIXES or _JSON_START.match("\n".join(line for _, line in lines[:3])):
        return _json_records(path, text)
    if suffix in TABLE_SUFFIXES or _delimiter_of(lines[0][1]):
        return _table_records(path, text)
    return iter(lines)


def _json_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """A file that is one array gives its items."""
    try:
        values = list(json_values(text))
    except JsonLinesError as error:
        raise LuceError(f"{path}:{error.line}: {error}; {_FORMS}") from error
    if len(values) == 1 and isinstance(items := values[0][1], list):
        return ((f"{path}, item {number}", item) for number, item in enumerate(items, 1))
    return ((f"{path}:{line}", value) for line, value in values)


def _table_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """The header is the first row that names a prompt column. Other columns are fields of the request."""
    lines = io.StringIO(text).readlines()
    headers = ((index, _delimiter_of(line)) for index, line in enumerate(lines[: _MAX_TITLE_ROWS + 1]))
    first, delimiter = next((header for header in headers if header[1]), (0, None))
    if not delimiter:
        raise LuceError(f"{path}:1: the table has no column named prompt; name it so in the first row")
    csv.field_size_limit(MAX_BYTES)
    rows = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    location = f"{path}:{first + 1}"
    names: list[str] = []
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            as_names = [cell.lower().replace(" ", "_") for cell in cells]
            names = names or as_names
            if any(cells[len(names) :]):
                raise csv.Error("the row has more cells than the header")
            if any(cells) and as_names != names:  # joined files repeat their header
                named = zip(names, cells, strict=False)
                yield location, {name: _cell_value(name, cell) for name, cell in named if cell}
            location = f"{path}:{first + rows.line_num + 1}"
    except csv.Error as error:
        raise LuceError(f'{location}: {error}; put each prompt in quotes, and write a quote in it as ""') from error


def _delimiter_of(line: str) -> str | None:
    """Returns the delimiter if the line is a table's header, and otherwise None."""
    # A table of one column has no delimiter, and a spreadsheet may leave the commas in its cells unquoted.
    for delimiter in ("\0", "\t", ";", ","):
        names = [name.strip().strip('"').strip().lower() for name in line.split(delimiter)]
        if any(name in _PROMPT_COLUMNS for name in names) and all(len(name.split()) <= 3 for name in names):
            return delimiter
    return None


def _cell_value(column: str, cell: str) -> Any:
    with suppress(ValueError, RecursionError):
        return cell if column in _PROMPT_COLUMNS else json.loads(cell)
    return cell


def _request(record: Any) -> ChatBody:
    match record:
        case {"messages": _}:
            return ChatBody.model_validate(record)
        case {"prompt": str(text), **rest} | {"text": str(text), **rest} if text.strip():
            return ChatBody.model_validate({**rest, "messages": question(text).messages})
        case str(text) if text.strip():
            return question(text)
    keys = f" (its keys are {ascii(list(record))[1:-1][:80]})" if isinstance(record, dict) and record else ""
    raise ValueError(f"this has no prompt or messages{keys}")
