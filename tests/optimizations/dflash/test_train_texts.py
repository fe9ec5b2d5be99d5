import json

import pytest

from luce.errors import LuceError
from luce.optimizations.dflash.train.texts import PASSAGE, read_entries

QUESTION, ANSWER = {"role": "user", "content": "Ça va?"}, {"role": "assistant", "content": "Oui,\nmerci."}
RECORDS = [
    {"text": "one\u2028line", "id": 1},
    "bare",
    {"prompt": "Ça va?"},
    {"prompt": "Ça va?", "completion": "Oui,\r\nmerci."},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Ça va?"}]}, ANSWER]},
    [QUESTION, ANSWER],
]
ENTRIES = ["one\u2028line", "bare", [QUESTION], *[[QUESTION, ANSWER]] * 3]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_entries([folder / name])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.JSONL", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n"),
        ("joined.ndjson", "".join(f"\ufeff{line}\n" for line in LINES)),
        ("indented.jsonl", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("list.json", json.dumps(RECORDS, indent=2)),
    ],
)
def test_records_are_the_same_however_they_are_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == ENTRIES


def test_text_is_cut_at_line_ends_and_loses_nothing(tmp_path):
    text = "a line of text\n" * 3000 + "x" * 2 * PASSAGE
    passages = read(tmp_path, "a.txt", "\ufeff" + text.replace("\n", "\r\n"))
    assert "".join(passages) == text
    assert passages[0].endswith("\n") and max(map(len, passages)) == PASSAGE


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "save it as UTF-8"),
        ("a.txt", "text".encode("utf-16"), "save it as UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "save it as UTF-8"),
        ("a.txt", " \n", "holds no text"),
        ("a.jsonl", '"a"\n{"text": "cut', "line 2: not JSON"),
        ("a.jsonl", '"a"\n\n{"body": "b"}', "line 3: a record has no text, prompt or messages .*'body'"),
        ("a.jsonl", '{"messages": [{"content": "b"}]}', "line 1: a message has no role"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": 3}]}', "content is not text"),
        pytest.param("a.json", "[" * 100_000, "line 1", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(LuceError, match=message):
        read(tmp_path, name, content)
