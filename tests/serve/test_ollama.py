"""Ollama's API, as its Python client and LangChain's ChatOllama use it."""

import json
from datetime import UTC, datetime

import ollama
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama
from pydantic import BaseModel

from luce.engine.ipc.process import EngineDown
from luce.serve.ollama.chat_request import ChatBody
from support.chat_formats import xml_call
from support.dialects import CHAT, HELLO, TOOLS
from support.scripted import scripted_config, scripted_server
from support.server import eventually

FUNCTIONS = [CHAT.tool(*item) for item in TOOLS.items()]
THOUGHT = "Hm.\n</think>\n\n"


class City(BaseModel):
    name: str


def client_of(server):
    return ollama.Client(host=server.url, trust_env=False)


def langchain(server, **options):
    return ChatOllama(model="tiny", base_url=server.url, client_kwargs={"trust_env": False}, **options)


@pytest.fixture
def client(api):
    with client_of(api) as client:
        yield client


def chat(client, stream, **fields):
    """Returns the last chunk, with the message that all the chunks add up to."""
    reply = client.chat("tiny", **{"messages": HELLO} | fields, stream=stream)
    *earlier, last = chunks = list(reply) if stream else [reply]
    assert last.done and not any(chunk.done for chunk in earlier)
    texts = {
        key: "".join(chunk.message[key] or "" for chunk in chunks if key in chunk.message)
        for key in ("content", "thinking")
    }
    calls = [call for chunk in chunks for call in chunk.message.tool_calls or []]
    last.logprobs = [entry for chunk in chunks for entry in chunk.logprobs or []]
    last.message = ollama.Message(role=last.message.role, tool_calls=calls, **texts)
    return last


def test_a_reply_streams_by_default_as_one_json_object_a_line(api):
    api.engine.says("a\u2028é")
    response = api.post("/api/chat", {"model": "tiny", "messages": HELLO, "stream": None})
    *chunks, last = map(json.loads, response.text.splitlines())
    assert response.headers["content-type"] == "application/x-ndjson"
    assert "".join(chunk["message"]["content"] for chunk in chunks) == "a\u2028é"
    assert (last["model"], last["done"], last["done_reason"]) == ("tiny", True, "stop")
    assert (last["prompt_eval_duration"], last["eval_duration"]) == (10**7, 2 * 10**7)
    assert last["total_duration"] == last["load_duration"] + 3 * 10**7
    assert last["prompt_eval_count"] == len(api.engine.requests[0].prompt)
    assert last["eval_count"] == len(api.tokenizer.encode("a\u2028é")) + 1


def test_a_conversation_gives_the_prompt_that_chat_completions_gives(api, client):
    calls = [
        {"function": {"name": "grep", "arguments": {"text": "é"}}},
        {"function": {"name": "date", "arguments": {}}},
    ]
    results = [{"role": "tool", "content": "found"}, {"role": "tool", "content": "today"}]
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "tool_calls": calls},
        *results,
    ]
    client.chat("tiny", messages, tools=FUNCTIONS)
    CHAT.ask(api, messages=messages, tools=TOOLS)
    assert api.engine.prompts[0] == api.engine.prompts[1] and "today" in api.engine.prompts[0]


def test_a_tool_loop_resumes_from_the_tokens_of_the_reply(api, client, stream):
    def grep(text: str, limit: int) -> str:
        """Searches the files."""

    api.engine.says(said := f"{THOUGHT}Look.\n\n{xml_call('grep', text='é', limit=3)}", THOUGHT + "Done.")
    first = chat(client, stream, tools=[grep])
    [call] = first.message.tool_calls
    assert (first.message.content, first.message.thinking, first.done_reason) == ("Look.", "Hm.", "stop")
    assert (call.function.name, call.function.arguments) == ("grep", {"text": "é", "limit": 3})
    result = {"role": "tool", "tool_name": "grep", "content": "found"}
    assert chat(client, stream, tools=[grep], messages=[*HELLO, first.message, result]).message.content == "Done."
    assert api.engine.prompts[1].startswith(api.engine.prompts[0] + said)


def test_a_call_that_the_token_limit_cuts_off_is_left_out(api, client, stream):
    api.engine.says(xml_call("grep", text="x" * 200))
    reply = chat(client, stream, tools=FUNCTIONS, think=False, options={"num_predict": 80})
    assert (reply.message.tool_calls, reply.done_reason, reply.eval_count) == ([], "length", 80)


@pytest.mark.parametrize(("think", "budget"), [(True, None), ("low", 4096), (False, 0), (None, 0)])
def test_think_switches_reasoning_and_sets_its_budget(api, think, budget):
    body = ChatBody.model_validate({"messages": HELLO, "think": think})
    assert body.prompt(api.service.model).reasoning_budget == budget


def test_options_reach_the_sampler(api, client, stream):
    api.engine.says("one. two")
    sampler = {"temperature": 0.25, "top_k": 7, "top_p": 0.5, "min_p": 0.125, "seed": 3, "presence_penalty": 1.0}
    options = sampler | {"repeat_penalty": 1.5, "stop": ["."], "num_predict": -1, "num_ctx": 16, "mirostat": 0}
    assert chat(client, stream, options=options).message.content == "one"
    [request] = api.engine.requests
    assert {name: getattr(request.sampling, name) for name in sampler} == sampler
    assert (request.sampling.repetition_penalty, request.max_tokens) == (1.5, api.config.generate.max_tokens)


def test_logprobs_cover_the_answer(api, client, stream):
    entries = chat(client, stream, logprobs=True).logprobs
    assert [entry.logprob for entry in entries] == [-token for token in api.tokenizer.encode("Hello.")]


@pytest.mark.parametrize(("given", "marker"), [("json", '"object"'), (City.model_json_schema(), '"name"'), ("", None)])
def test_format_becomes_a_grammar(api, client, given, marker):
    client.chat("tiny", HELLO, format=given)
    client.generate("tiny", "Hello", format=given, raw=True)
    grammars = [request.grammar for request in api.engine.requests]
    assert all(marker in grammar.lark for grammar in grammars) if marker else grammars == [None, None]


def test_a_last_message_of_the_assistants_is_continued(api, client):
    client.chat("tiny", [*HELLO, {"role": "assistant", "content": "Well,"}])
    assert api.engine.prompts[0].endswith("Well,")


def test_generate_renders_the_template_unless_it_is_raw(api, client):
    api.engine.says(THOUGHT + "Hi.", "Hi.")
    chunks = list(client.generate("tiny", "Hello", system="Be brief.", think=True, stream=True))
    assert ["".join(getattr(chunk, key) or "" for chunk in chunks) for key in ("thinking", "response")] == [
        "Hm.",
        "Hi.",
    ]
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>" in api.engine.prompts[0]
    assert client.generate("tiny", "<|im_start|>a", raw=True).context is None
    client.generate("tiny", "b", template="{{ .Prompt }}")
    assert api.engine.prompts[1:] == ["<|im_start|>a", "b"]


def test_the_context_of_generate_continues_the_conversation(api, client):
    first = client.generate("tiny", "Héllo", system="Be brief.")
    client.generate("tiny", "More", context=first.context)
    assert api.engine.prompts[1].startswith(f"{api.engine.prompts[0]}Hello.<|im_end|>\n<|im_start|>user\nMore")


def test_an_image_is_refused_in_the_question_but_not_in_the_history(api, client):
    with_image = {"role": "user", "content": "What is this?", "images": [b"\x89PNG"]}
    with pytest.raises(ollama.ResponseError, match=r"messages\[0\].images: the model reads only text"):
        client.chat("tiny", [with_image])
    client.chat("tiny", [with_image, {"role": "assistant", "content": "No idea."}, *HELLO])
    assert "[image left out" in api.engine.prompts[0]


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("chat", {"options": {"temperature": -1}}, "temperature"),
        ("chat", {"options": [1]}, "`options` must be an object"),
        ("chat", {"format": "yaml"}, "format"),
        ("chat", {"keep_alive": "soon"}, "keep_alive"),
        ("chat", {"keep_alive": "nan"}, "keep_alive"),
        ("chat", {"messages": [{"role": "narrator"}]}, "messages[0].role"),
        ("generate", {"images": ["AAAA"]}, "images: the model reads only text"),
        ("generate", {"suffix": "}"}, "no fill-in-the-middle tokens"),
        ("generate", {"template": "[INST] {{ .Prompt }}"}, "template"),
        ("generate", {"context": [151644, 8948]}, "context"),
        ("generate", {"context": [1, 300]}, "context"),
        ("embed", {}, "no embeddings"),
        ("delete", {}, "luce models"),
    ],
)
def test_a_bad_request_gets_ollamas_error_with_the_cause(api, route, fields, cause):
    response = api.post(f"/api/{route}", {"model": "tiny", "messages": HELLO, "prompt": "Hello"} | fields)
    assert response.status_code == 400 and cause in response.json()["error"] and not api.engine.requests


def test_a_stream_has_heartbeats_and_ends_with_its_error(api, client, monkeypatch):
    monkeypatch.setattr(api.config.serve, "heartbeat_seconds", 0.01)
    api.engine.delay, api.engine.failure, texts = 0.1, EngineDown("the engine died"), []
    with pytest.raises(ollama.ResponseError, match="the engine died"):
        for chunk in client.chat("tiny", HELLO, stream=True):
            texts.append(chunk.message.content)
    assert texts[0] == "" and "".join(texts) == "Hello."


def test_the_api_key_guards_ollamas_routes(api, monkeypatch):
    monkeypatch.setattr(api.config.serve, "api_key", "secret")
    assert isinstance(api.http.get("/api/tags").json()["error"], str)
    with ollama.Client(host=api.url, trust_env=False, headers={"Authorization": "Bearer secret"}) as client:
        assert client.list().models


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(300, 300), ("300s", 300), ("1h30m", 5400), (".5m", 30), ("250ms", 0.25), ("0", 0), ("-1m", -60), (1e300, -1)],
)
def test_keep_alive_takes_seconds_or_a_go_duration(given, seconds):
    assert ChatBody.model_validate({"keep_alive": given}).options().keep_alive == seconds


def test_show_has_what_editors_read(api, client):
    shown, context = client.show("tiny:latest"), api.config.kv.context
    assert shown.capabilities == ["completion", "tools", "thinking"] and ".Suffix" not in shown.template
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == context
    assert (
        dict(map(str.split, shown.parameters.splitlines())).items() >= {"num_ctx": str(context), "top_k": "20"}.items()
    )
    assert (shown.details.family, shown.details.quantization_level) == ("llama", "F16")
    assert "tokenizer.ggml.tokens" not in shown.modelinfo
    version = api.http.get("/v1/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)


def test_models_are_listed_loaded_and_unloaded():
    with scripted_server(further=[("plain", scripted_config("coder:7b"))]) as server, client_of(server) as client:

        def loaded():
            return {model.model: (model.expires_at - datetime.now(UTC)).total_seconds() for model in client.ps().models}

        assert [model.model for model in client.list().models] == ["tiny:latest", "coder:7b"]
        assert server.post("/api/show", {"name": "coder:7b"}).json()["capabilities"] == ["completion"]
        assert client.pull("coder:7b").status == "success"
        assert list(loaded()) == ["tiny:latest"] and loaded()["tiny:latest"] > 1e9

        assert client.generate("coder:7b", keep_alive="10m").done_reason == "load"
        assert 0 < loaded()["coder:7b"] <= 600
        assert [chunk.done_reason for chunk in client.chat("coder:7b", keep_alive=0, stream=True)] == ["unload"]
        assert "coder:7b" not in loaded()

        assert client.chat("coder:7b", HELLO, keep_alive=0).model == "coder:7b"
        eventually(lambda: "coder:7b" not in loaded())
        for call in (client.pull, lambda name: client.generate(name, keep_alive=0)):
            with pytest.raises(ollama.ResponseError, match=r"did you mean 'coder:7b'.*404"):
                call("coder:8b")
        assert "tiny:latest" in loaded() and len(server.engines["coder:7b"].requests) == 1


def test_langchain_runs_a_tool_loop(api):
    @tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    api.engine.says(f"{THOUGHT}{xml_call('add', a=1, b=2)}\n{xml_call('add', a=30, b=40)}", THOUGHT + "3 and 70.")
    model = langchain(api, reasoning=True, validate_model_on_init=True).bind_tools([add])
    calling = model.invoke(history := [HumanMessage("Add.")])
    assert calling.additional_kwargs["reasoning_content"] == "Hm."
    answer = model.invoke([*history, calling, *map(add.invoke, calling.tool_calls)])
    assert "<tool_response>\n3\n</tool_response>\n<tool_response>\n70\n" in api.engine.prompts[1]
    assert (answer.content, answer.usage_metadata["input_tokens"]) == ("3 and 70.", len(api.engine.requests[1].prompt))


def test_langchain_gets_structured_output(api):
    api.engine.says('{"name": "Oslo"}')
    assert langchain(api).with_structured_output(City).invoke("Name a city.") == City(name="Oslo")
    assert api.engine.requests[0].grammar
