"""`luce bench quality` against luce's own server with a scripted engine, and against mocks of other servers."""

import json
import re
import signal
import socket

import pytest

from luce.bench.quality.areas import load_cases
from luce.bench.quality.store import find_run, stored_runs
from luce.bench.remote.address import base_url
from luce.bench.remote.dialects import Anthropic, OpenAi
from luce.bench.remote.exchange import Usage
from luce.conf.schema.bench import BenchConfig
from luce.serve.clients.discovery import endpoint_of, record
from support.chat_formats import xml_call

APIS = ("openai", "anthropic")


def smoke(server, *words):
    return ("quality", f"bench.url={server.url}", "bench.areas=smoke", "bench.cases=2", *words)


def rows_of(area="smoke"):
    return stored_runs()[-1].run.areas[area].rows


def right_reply(case):
    if case.expected.kind == "words":
        return f"It is {case.expected.present[0]}."
    return "\n".join(xml_call(call.name, **call.arguments) for call in case.expected.calls)


@pytest.mark.parametrize("api", APIS)
def test_right_answers_pass_every_offline_area_and_an_empty_phrase_none(served, luce_bench, api):
    words = ("quality", f"bench.url={served.url}", f"bench.api={api}", "bench.lengths=256")
    areas, settings = ("smoke", "long-context", "tools", "agent"), BenchConfig(cases=7, lengths=[256])
    served.engine.says("No.", *(right_reply(case) for area in areas for case in load_cases(area, settings)[1]))
    scores = luce_bench.scores(*words, "bench.cases=7")
    assert [(score["area"], score["passed"], score["errors"]) for score in scores] == [(area, 7, 0) for area in areas]
    last_turn = served.engine.prompts[-3]
    assert (last_turn.count("<tool_response>"), last_turn.count("<function=set_value>")) == (4, 1)

    served.engine.says("I see.")
    assert [score["passed"] for score in luce_bench.scores(*words, "bench.cases=2", "bench.parallel=2")] == [0] * 4


def test_a_long_text_holds_its_answer_at_the_stated_depth():
    for case in load_cases("long-context", BenchConfig(cases=14, lengths=[1024, 4096]))[1]:
        text, (length, depth) = case.messages[0].text, map(int, re.findall(r"(\d+)(?: tokens|%)", case.id))
        place = re.search(r"code of the (\w+)\?", text)[1]
        found = text.index(f"code of the {place} is {case.expected.present[0]}.")
        assert found / len(text) == pytest.approx(depth / 100, abs=0.04)
        assert len(re.findall(r"\w+|\.", text)) == pytest.approx(length, rel=0.06)
        assert all(code in text for code in case.expected.absent)


@pytest.mark.parametrize("api", APIS)
def test_a_result_keeps_the_raw_reply_the_grader_and_the_host(served, luce_bench, api):
    served.engine.says("Let me see.\n</think>\n\nParis,\u2028bien sûr.")
    [score] = luce_bench.scores(*smoke(served, f"bench.api={api}", "bench.thinking=on", "bench.name=first"))
    run = find_run("first").run
    reply = run.areas["smoke"].rows[0].reply
    assert (reply.reasoning.strip(), reply.text) == ("Let me see.", "Paris,\u2028bien sûr.")
    assert reply.usage.prompt == len(served.engine.requests[1].prompt)
    assert reply.usage.reply == reply.timings["predicted_n"]
    assert (score["passed"], score["defied_thinking"], score["grader"]) == (1, 0, 1)
    assert (run.version, run.complete, run.subject.model, run.subject.host.source) == (1, True, "tiny", "props")


def test_with_no_url_the_running_server_is_graded(served, luce_bench):
    assert "no `luce serve` is running" in luce_bench.fault("quality")
    record(endpoint_of(served.config, "127.0.0.1", int(served.url.rpartition(":")[2]), 4096))
    assert served.url in luce_bench("quality", "bench.areas=smoke", "bench.cases=1")


@pytest.mark.parametrize("api", APIS)
def test_the_key_comes_from_the_named_variable_and_is_kept_nowhere(served, luce_bench, monkeypatch, api):
    monkeypatch.setattr(served.config.serve, "api_key", "s3cret")
    words = smoke(served, f"bench.api={api}")
    assert "bench.key_variable" in luce_bench.fault(*words)
    assert "s3cret" not in luce_bench.fault(*words, "bench.key_variable=s3cret")
    monkeypatch.setenv("MY_KEY", "s3cret\r\n")
    assert "s3cret" not in luce_bench(*words, "bench.key_variable=MY_KEY") + stored_runs()[0].path.read_text()


def test_a_key_that_the_server_repeats_is_not_shown(foreign, luce_bench, monkeypatch):
    monkeypatch.setenv("MY_KEY", "s3cret")
    foreign.answer = lambda body: (401, "s3cret is\nwrong\x1b[2J")
    assert "401 (KEY is wrong?[2J)" in luce_bench.fault(*smoke(foreign, "bench.key_variable=MY_KEY"))


def test_thinking_control_goes_in_all_shapes_or_else_in_the_apis_own(foreign, luce_bench):
    luce_bench(*smoke(foreign))
    shapes = {"chat_template_kwargs": {"enable_thinking": False}, "thinking": {"type": "disabled"}}
    assert foreign.bodies[-1].items() >= (shapes | {"reasoning_effort": "none"}).items()

    foreign.answer = lambda body: (400, "unknown field") if body.keys() & {*shapes, "max_tokens"} else "Paris"
    assert luce_bench.scores(*smoke(foreign))[0]["passed"] == 1
    assert foreign.bodies[-1]["reasoning_effort"] == "none"

    foreign.answer = lambda body: (400, "unknown field") if "reasoning_effort" in body else "Paris"
    assert "bench.thinking=default" in luce_bench.fault(*smoke(foreign))
    assert luce_bench.scores(*smoke(foreign, "bench.thinking=default"))[0]["passed"] == 1


def test_a_server_that_refuses_the_older_name_of_max_tokens_gets_the_newer(foreign, luce_bench):
    foreign.answer = lambda body: (400, "use max_completion_tokens") if "max_tokens" in body else "Paris"
    assert luce_bench.scores(*smoke(foreign, "bench.thinking=default"))[0]["passed"] == 1


def test_anthropics_last_frame_may_leave_counts_out_and_blame_the_context():
    dialect, counts = Anthropic(), {"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 5}
    dialect.read({"message": {"usage": counts}})
    last = {"input_tokens": 5, "cache_read_input_tokens": None, "output_tokens": 7}
    dialect.read({"delta": {"stop_reason": "model_context_window_exceeded"}, "usage": last})
    assert dialect.reply.usage == Usage(prompt=100, cached=90, reply=7) and dialect.reply.cut_off


def test_a_refusal_is_kept_as_the_reply():
    dialect = OpenAi()
    dialect.read({"choices": [{"delta": {"content": None, "refusal": "I cannot."}}]})
    assert dialect.reply.text == "I cannot."


@pytest.mark.parametrize(
    ("words", "defied"),
    [
        (["bench.model=Qwen/Qwen3-8B"], 0),
        (["bench.model=qwen3.6-27b"], 2),
        (["bench.model=mine", "bench.thinking_switch=/no_think"], 0),
    ],
)
def test_a_server_that_ignores_the_fields_gets_the_familys_switch_or_is_reported(foreign, luce_bench, words, defied):
    def answer(body):
        return f"<think>\n{'' if body['messages'][-1]['content'].endswith('/no_think') else 'Tokyo?'}\n</think>Paris"

    foreign.answer = answer
    [score] = luce_bench.scores(*smoke(foreign, *words))
    assert (score["passed"], score["defied_thinking"]) == (1, defied)
    assert ("2 of 2 replies did not obey" in luce_bench("report")) == bool(defied)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((400, "the prompt is too long"), "400 (the prompt is too long)"),
        (b'data: {"choices": [{"delta": {"content": "Tokyo"}}]}\n\n', "not a stream that ends"),
        (b'data: {"error": {"message": "engine down"}}\n\n', "engine down"),
        (b'data: {"choices": [7]}\n\n', "not of this API"),
        (b"<html>", "not a stream"),
    ],
)
def test_a_case_with_no_whole_reply_fails_alone(foreign, luce_bench, answer, cause):
    foreign.answer = lambda body: answer if "Japan" in str(body) else "Paris"
    [score] = luce_bench.scores(*smoke(foreign))
    assert (score["passed"], score["cases"], score["errors"]) == (1, 2, 1)
    assert cause in score["first_error"]


def test_half_a_character_in_a_reply_does_not_lose_the_run(foreign, luce_bench):
    foreign.answer = lambda _: (
        b'data: {"choices": [{"delta": {"content": "Paris \\ud83d"}, "finish_reason": "stop"}]}\n'
    )
    luce_bench(*smoke(foreign))
    assert rows_of()[0].reply.text == "Paris ?"


def test_a_busy_server_is_asked_again(foreign, luce_bench):
    foreign.answer = lambda body: (429, "later") if len(foreign.bodies) % 3 else "Paris"
    [score] = luce_bench.scores(*smoke(foreign))
    assert (score["passed"], score["errors"], len(foreign.bodies)) == (1, 0, 9)


@pytest.mark.parametrize(("stop", "status"), [("server", 1), ("Ctrl-C", 130)])
def test_a_stopped_run_keeps_what_was_answered(foreign, luce_bench, stop, status):
    def answer(body):
        if "Japan" in str(body) and stop == "Ctrl-C" and len(foreign.bodies) == 3:
            signal.raise_signal(signal.SIGINT)
        return (503, "gone") if "Japan" in str(body) else "Paris"

    foreign.answer = answer
    luce_bench(*smoke(foreign), status=status)
    assert [row.reply.text for row in rows_of()] == ["Paris"]
    assert "STOPPED EARLY" in luce_bench("report")


@pytest.mark.parametrize(
    ("api", "given", "path"),
    [
        ("openai", "/", "/v1"),
        ("openai", "/api/v1/chat/completions", "/api/v1"),
        ("openai", "/v1beta/openai/", "/v1beta/openai"),
        ("anthropic", "/gateway", "/gateway/v1"),
        ("anthropic", "/v1/messages", "/v1"),
    ],
)
def test_a_url_may_be_the_root_the_base_or_the_route(api, given, path):
    assert base_url(BenchConfig(url=f"http://[::1]:80{given}", api=api)) == f"http://[::1]{path}"


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("bench.url=localhost:8000", "needs http://"),
        ("bench.url=http://me:word@127.0.0.1:{closed}", "takes no password"),
        ("bench.url=http://127.0.0.1:{closed}", "cannot reach"),
        ("bench.url={url}/elsewhere", "lists no model"),
        ("bench.areas=gsm8", "did you mean 'gsm8k'"),
        ("bench.cases=0", "bench.cases"),
        ("bench.files.smoke=a.jsonl", "choose from"),
        ("bench.files.gsm8k=a.jsonl", "add gsm8k to bench.areas"),
        ("bench.name=../up", "cannot name a run"),
        ("bench.baseline=absent", "is not a run"),
        ("url={url}", "did you mean 'bench.url'"),
        ("kv.type=f16", "luce serve"),
    ],
)
def test_a_fault_is_one_line_and_nothing_is_asked(foreign, luce_bench, luce_home, word, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert cause in luce_bench.fault(*smoke(foreign, word.format(url=foreign.url, closed=closed.getsockname()[1])))
    assert not foreign.bodies
    assert not list(luce_home.glob("bench/**/*.json"))


def test_one_of_many_models_must_be_chosen(foreign, luce_bench):
    foreign.pages["/v1/models"] = {"data": [{"id": "a"}, {"id": "b"}]}
    assert "bench.model=a" in luce_bench.fault(*smoke(foreign))
    assert json.loads(luce_bench(*smoke(foreign, "bench.model=b", "--json")))["runs"][0]["subject"]["model"] == "b"
