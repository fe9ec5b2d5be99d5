"""The user's training data: plain text, or JSON records of texts, prompts and conversations."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from luce.errors import LuceError
from luce.json_lines import JsonLinesError, json_values

Conversation = list[dict[str, Any]]
Entry = str | Conversation

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_FILE_BYTES = 2**30
# A long text is cut into passages of about this many characters, so that a short run still samples all of it.
PASSAGE = 2**14
_FORMS = '{"text": ...}, {"prompt": ...} or {"messages": [{"role": ..., "content": ...}]}'


def read_entries(paths: Sequence[Path]) -> list[Entry]:
    entries: list[Entry] = []
    for path in paths:
        text = _read(path)
        found = _records(path, text) if path.suffix.lower() in JSON_SUFFIXES else [text]
        pieces = [piece for entry in found for piece in (_passages(entry) if isinstance(entry, str) else [entry])]
        if not pieces:
            raise LuceError(f"{str(path)!r} holds no text; take it out of train.data")
        entries += pieces
    return entries


def _read(path: Path) -> str:
    shown = repr(str(path))
    if not path.is_file():
        raise LuceError(f"there is no file {shown}; give train.data text or JSON Lines files, with commas between")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LuceError(f"{shown} is over 1 GiB, far more than a run can use; give a part of it")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LuceError(f"{shown} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise LuceError(f"{shown} is not UTF-8 text (it has zero bytes); save it as UTF-8")
    return text


def _passages(text: str) -> Iterator[str]:
    text, start = text.strip(), 0
    while start < len(text):
        end = start + PASSAGE
        if end < len(text):
            end = text.rfind("\n", start + PASSAGE // 2, end) + 1 or end
        yield text[start:end]
        start = end


def _records(path: Path, text: str) -> list[Entry]:
    """A list that is not of messages holds records."""
    entries: list[Entry] = []
    try:
        values = list(json_values(text))
    except JsonLinesError as error:
        remedy = "fix it, or name a file of plain text .txt"
        raise LuceError(f"{str(path)!r}, line {error.line}: {error}; {remedy}") from error
    for line, value in values:
        is_list = isinstance(value, list) and not any(map(_is_message, value))
        try:
            entries += map(_entry, value if is_list else [value])
        except (ValueError, RecursionError) as error:
            raise LuceError(f"{str(path)!r}, line {line}: {error}; write each record as {_FORMS}") from error
    return entries


def _entry(record: Any) -> Entry:
    match record:
        case {"messages": list(messages)} | list(messages) if messages:
            return [_message(message) for message in messages]
        case {"prompt": str(prompt), "completion": str(reply)} | {"prompt": str(prompt), "response": str(reply)}:
            return [_message({"role": "user", "content": prompt}), _message({"role": "assistant", "content": reply})]
        case {"prompt": str(prompt)}:
            return [_message({"role": "user", "content": prompt})]
        case {"text": str(text)} | str(text):
            return _unix_lines(text)
    has = f" (its keys are {ascii(list(record))[1:-1][:80]})" if isinstance(record, dict) and record else ""
    raise ValueError(f"a record has no text, prompt or messages{has}")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)


def _message(message: Any) -> dict[str, Any]:
    if not _is_message(message):
        raise ValueError("a message has no role")
    match message.get("content"):
        case str(content):
            pass
        case None if message.get("tool_calls"):
            content = ""
        case list(parts) if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            content = "".join(part["text"] for part in parts)
        case _:
            raise ValueError("a message's content is not text")
    return {**message, "role": message["role"].strip().lower(), "content": _unix_lines(content)}


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n")
