"""Validates responses and frames against the official clients' types. The clients do not validate them."""

import anthropic
import openai
import pytest
from pydantic import TypeAdapter

from luce.engine.ipc.process import EngineDown
from luce.engine.scheduling.requests import Finish, Update
from luce.serve.openai.completion_reply import CompletionWriter
from luce.serve.output.events import End, FinishReason, Timings, TokenLogprob, Usage
from support.chat_formats import xml_call
from support.dialects import CHAT, GREP, MESSAGES, RESPONSES, TOOLS, frames

RESPONSE_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
TYPES = {
    CHAT: (openai.types.chat.ChatCompletion, TypeAdapter(openai.types.chat.ChatCompletionChunk)),
    RESPONSES: (openai.types.responses.Response, RESPONSE_EVENT),
    MESSAGES: (anthropic.types.Message, TypeAdapter(anthropic.types.RawMessageStreamEvent)),
}
REPLY = f"Hm.\n</think>\n\nLooking.\n\n{xml_call('grep', text='a')}"


@pytest.mark.parametrize("token_limit", [999, 50], ids=["whole", "truncated"])
def test_every_frame_and_reply_has_the_clients_type(api, dialect, token_limit):
    api.engine.says(REPLY)
    whole, event = TYPES[dialect]
    body = dialect.body(tools=TOOLS, token_limit=token_limit, stream_options={"include_usage": True})
    reply = api.post(dialect.route, body).json()
    whole.model_validate(reply)
    assert dialect.read(reply).finish_reason == ("tool_calls" if token_limit == 999 else "length")
    for frame in frames(api.post(dialect.route, body | {"stream": True})):
        assert frame == "[DONE]" or event.validate_python(frame)


def test_the_list_of_models_has_both_clients_types(api):
    page = api.http.get("/v1/models").json()
    [model] = page["data"]
    assert openai.types.Model.model_validate(model).id == page["first_id"] == page["last_id"]
    assert anthropic.types.ModelInfo.model_validate(model).max_input_tokens == api.config.kv.context


def test_chat_has_the_fields_that_are_null_rather_than_missing(api):
    assert api.post(CHAT.route, CHAT.body()).json()["choices"][0]["message"]["refusal"] is None
    *chunks, last, _ = frames(api.post(CHAT.route, CHAT.body(stream=True, stream_options={"include_usage": True})))
    assert {chunk["usage"] for chunk in chunks} == {None} and last["usage"]["total_tokens"]


def test_a_completions_top_logprobs_include_the_sampled_token(api):
    sampled = TokenLogprob(b"c", -3.0, (TokenLogprob(b"a", -1.0), TokenLogprob(b"b", -2.0)))
    end = End(FinishReason.TURN, (), Usage(1, 0, 1, 0), Timings(), logprobs=(sampled,))
    [choice] = CompletionWriter(api.service.model, streams_usage=False).response_body(end)["choices"]
    assert list(choice["logprobs"]["top_logprobs"][0].items()) == [("a", -1), ("b", -2), ("c", -3)]


def test_a_response_repeats_its_settings_and_the_tools_that_the_model_saw(api):
    patcher = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
    grep = RESPONSES.tool("grep", GREP) | {"strict": False}
    tools = [patcher, grep, {"type": "namespace", "name": "files", "description": "Files.", "tools": [grep]}]
    given = {"instructions": "Be brief.", "metadata": {"a": "b"}, "temperature": 0.5, "top_p": None, "tools": tools}
    reply = api.post(RESPONSES.route, RESPONSES.body() | given | {"tools": [*tools, {"type": "web_search"}]}).json()
    assert {key: reply[key] for key in given} == given
    assert openai.types.responses.Response.model_validate(reply).completed_at >= reply["created_at"]


def test_text_that_max_tokens_ends_is_an_incomplete_item(api, stream):
    response = api.post(RESPONSES.route, RESPONSES.body(stream=stream, token_limit=2))
    [item] = (RESPONSES.fold(frames(response)) if stream else response.json())["output"]
    assert item["status"] == "incomplete"


def test_a_heartbeat_of_responses_holds_all_that_was_sent(api, monkeypatch):
    monkeypatch.setattr(api.config.serve, "heartbeat_seconds", 0.01)
    api.engine.says(REPLY)
    api.engine.group, api.engine.pause = 8, 0.03
    sent, most = [], 0
    for frame in frames(api.post(RESPONSES.route, RESPONSES.body(stream=True, tools=TOOLS))):
        sent += [""] * (frame["type"] == "response.output_item.added")
        if "delta" in frame:
            sent[-1] += frame["delta"]
        elif frame["type"] == "response.in_progress":
            output = RESPONSE_EVENT.validate_python(frame).response.output
            assert [item.arguments if item.type == "function_call" else item.content[0].text for item in output] == sent
            most = len(output)
    assert most > 0


@pytest.mark.parametrize(
    ("failure", "code"),
    [(EngineDown("it broke"), "server_error"), (Update(0, [], Finish.BROKEN, 0, 0), "invalid_prompt")],
)
def test_a_failed_response_has_a_code_and_keeps_its_text(api, failure, code):
    api.engine.failure = failure
    failed = RESPONSE_EVENT.validate_python(frames(api.post(RESPONSES.route, RESPONSES.body(stream=True)))[-1]).response
    assert (failed.error.code, failed.output_text, failed.output[0].status) == (code, "Hello.", "incomplete")


@pytest.mark.parametrize(
    ("token_limit", "reason"), [(1, "max_tokens"), (2, "max_tokens"), (3, "model_context_window_exceeded")]
)
def test_messages_tell_max_tokens_from_a_full_context(api, token_limit, reason, monkeypatch):
    size = api.post("/v1/messages/count_tokens", MESSAGES.body()).json()["input_tokens"]
    monkeypatch.setattr(api.config.kv, "context", size + 2)
    assert api.post(MESSAGES.route, MESSAGES.body(token_limit=token_limit)).json()["stop_reason"] == reason


def test_a_request_may_only_warm_the_cache(api):
    message = api.post(MESSAGES.route, MESSAGES.body(tools=TOOLS, max_tokens=0)).json()
    assert (message["content"], message["stop_reason"], message["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    response = api.post(RESPONSES.route, RESPONSES.body(tools=TOOLS, prompt_cache_options={"prewarm": True})).json()
    assert (response["output"], response["status"], response["usage"]["output_tokens"]) == ([], "completed", 0)
    MESSAGES.ask(api, tools=TOOLS)
    *warming, real = api.engine.requests
    assert [(request.prompt, request.max_tokens) for request in warming] == [(real.prompt, 1)] * 2
