"""The named workloads, and files of prompts as people save them."""

import json

import pytest

from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.serve.model import Model
from luce.tune.trials.kernel_trial import workload_context_for
from luce.tune.trials.prompt_files import question, read_prompts
from luce.tune.trials.workloads import Workload, load_workload, typical_context
from support.tiny import tiny_model

PROMPTS = ["Où est le café ?", "2 + 2 = {x}"]
LINES = {
    "prompts.txt": PROMPTS,
    "prompts.jsonl": [json.dumps({"prompt": text}, ensure_ascii=False) for text in PROMPTS],
    "spaced.txt": [f'{{ "prompt": "{text}" }}' for text in PROMPTS],
    "array.txt": [f'[{{"prompt": "{PROMPTS[0]}"}},', f'"{PROMPTS[1]}"]'],
    "indented.json": [json.dumps({"prompt": text}, indent=2) for text in PROMPTS],
    "chats.txt": [json.dumps({"messages": [{"role": "user", "content": text}]}) for text in PROMPTS],
}


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    header = tiny_model(tmp_path_factory.mktemp("model"), "llama", layers=1).header

    def load(*words, context=8192):
        config = load_config(["hardware=cpu", *words])
        return load_workload(config, Model(header, config), context)

    return load


@pytest.mark.parametrize("name", ["chat", "code", "agent", "long-context"])
def test_a_named_workload_has_as_many_different_requests_as_are_asked_for(workload, name):
    requests = workload(f"tune.workload={name}", "tune.requests=3").requests
    assert len({body.model_dump_json() for body in requests}) == 3


@pytest.mark.parametrize(
    ("words", "longest_prompt", "expected"),
    [
        (["tune.workload=agent"], 16000, 65536),
        (["tune.workload=long-context", "tune.long_tokens=30000"], 30000, 30000),
        (["tune.workload=agent", "hardware=cpu"], 2000, 2048),
        (["tune.workload=agent", "tune.workload_context=0"], 16000, 0),
        (["tune.workload=chat"], 60, 0),
        (["tune.workload=chat", "tune.workload_context=100000"], 60, 100000),
        (["tune.workload=mine.jsonl"], 40000, 40000),
        (["tune.workload=mine.jsonl"], 500000, 131072 - 512),
    ],
)
def test_kernels_are_timed_at_the_context_that_the_workload_has(words, longest_prompt, expected):
    config = load_config(["hardware=rtx3090", *words])
    typical = typical_context(config, Workload("any", [], longest_prompt), 131072)
    assert workload_context_for(config, typical, 131072) == expected


def test_a_workload_knows_its_longest_prompt(workload):
    assert workload("tune.workload=chat").longest_tokens < 1024
    assert 3000 <= workload("tune.workload=long-context", "tune.long_tokens=3000").longest_tokens < 3500


def test_each_turn_of_the_agent_continues_the_one_before(workload):
    first, second = workload("tune.workload=agent", "tune.requests=2").requests
    assert second.messages[: len(first.messages)] == first.messages


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize("shape", ["{}\n{}\n", "\ufeff{}\r\n\r\n  {} ", "\n{}\r\ufeff{}\r \r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, shape):
    shape = shape.replace("\r\ufeff", "\r") if name == "array.txt" else shape  # one value cannot be two joined files
    (tmp_path / name).write_bytes(shape.format(*LINES[name]).encode())
    assert [ask.body for ask in read_prompts(tmp_path / name)] == list(map(question, PROMPTS))


@pytest.mark.parametrize("name", ["prompts.csv", "prompts.txt"])
@pytest.mark.parametrize(
    "table",
    [
        'id,prompt,max_tokens\n1,"Say ""a, b""\nand c.",\n\n2,"1, 2; 3",\n',
        '\ufeffPrompt ;id\r\n"Say ""a, b""\r\nand c.";1\r\n"1, 2; 3";2\r\n;\r\n',
        'id\ttext\n1\t"Say ""a, b""\nand c."\n2\t1, 2; 3',
        '"prompt"\n"Say ""a, b""\nand c."\n1, 2; 3\n',
    ],
)
def test_a_table_gives_its_prompt_column(tmp_path, name, table):
    (tmp_path / name).write_bytes(table.encode())
    requests = read_prompts(tmp_path / name)
    assert [each.body.messages for each in requests] == [
        question(t).messages for t in ('Say "a, b"\nand c.', "1, 2; 3")
    ]


def test_a_table_may_have_a_title_and_the_fields_of_a_request(tmp_path):
    (tmp_path / "a.csv").write_text("My prompts,\n\nprompt,Max Tokens\n42,7\n")
    [request] = read_prompts(tmp_path / "a.csv")
    assert (request.body.messages, request.body.options().max_tokens) == (question("42").messages, 7)


@pytest.mark.parametrize(
    "line", ["[Task 1] Add two numbers.", "{x} + 1", "[1, 2] is a list.", "Fix it, text, and go on with it"]
)
def test_a_line_that_only_resembles_another_format_is_a_prompt(tmp_path, line):
    (tmp_path / "a.txt").write_text(line)
    assert [each.body for each in read_prompts(tmp_path / "a.txt")] == [question(line)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,question\n1,Why?", ":1: .*no column named prompt"),
        ("a.csv", "id,prompt\n1,a\n2,b, c", ":3: .*more cells"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', ":2: .*quotes"),
        ("a.csv", "id,prompt\n", ":1: .*no prompt"),
        ("a.txt", "{'prompt': 'a'}", ":1: .*not JSON"),
        ("a.txt", '[\n{"prompt": "a"},\n{"input": "a"}\n]', ", item 2: .*no prompt"),
        ("a.json", "[]", ":1: .*no prompt"),
    ],
)
def test_a_file_is_refused_rather_than_misread(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(LuceError, match=name + message):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a",}', "not JSON"),
        (b'{"input": "a"}', "no prompt or messages"),
        (b'{"messages": [{"content": "a"}]}', "role"),
        ('{"prompt": "café"}'.encode("cp1252"), "not UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "not UTF-8"),
        (json.dumps({"prompt": "long " * 100}).encode(), "context"),
    ],
)
def test_a_fault_names_the_file_and_line(workload, tmp_path, line, cause):
    (tmp_path / "mine.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(LuceError, match=rf"mine\.jsonl:3: .*{cause}"):
        workload(f"tune.workload={tmp_path / 'mine.jsonl'}", context=200)


def test_an_unknown_workload_lists_the_known_ones(workload):
    with pytest.raises(LuceError, match="chat, code, agent, long-context"):
        workload("tune.workload=chats")
