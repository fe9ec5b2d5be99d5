"""The official clients against the real server: conversations with a real model, and tool loops with a script."""

import json
import math

import anthropic
import openai
import pydantic
import pytest

from support.chat_formats import xml_call
from support.dialects import CHAT, GREP, MESSAGES, RESPONSES
from support.server import serving

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANOTHER = {"role": "user", "content": "And what is the capital of Italy?"}
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    is_capital: bool


def clients(url):
    settings = {"api_key": "secret", "max_retries": 0}
    return (
        openai.OpenAI(base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **settings),
        anthropic.Anthropic(base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **settings),
    )


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    settings = ["model=smollm2-135m", "hardware=cpu", "kv.context=512", "serve.api_key=secret"]
    # The adaptive budget may pause a drafter for whole requests, depending on the timings of this machine.
    drafting = ["draft=smollm2-135m-dflash", "ddtree.adaptive=false", "ddtree.budget=7"]
    with serving(tmp_path_factory.mktemp("server"), *settings, *drafting) as server:
        yield clients(server.url)


def chat(client, stream, **request):
    if stream:
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as frames:
            return frames.get_final_completion()
    return openai.types.chat.ChatCompletion.model_validate(client.chat.completions.create(**request).to_dict())


def respond(client, stream, **request):
    if stream:
        with client.responses.stream(**request) as frames:
            return frames.get_final_response()
    return openai.types.responses.Response.model_validate(client.responses.create(**request).to_dict())


def message(client, stream, **request):
    if stream:
        with client.messages.stream(max_tokens=300, **request) as frames:
            return frames.get_final_message()
    return anthropic.types.Message.model_validate(client.messages.create(max_tokens=300, **request).to_dict())


def test_a_conversation_in_chat_completions(real, stream):
    [model] = real[0].models.list()
    assert (model.id, model.context_length, model.synthetic_weights) == ("smollm2-135m", 512, False)
    first = chat(real[0], stream, messages=QUESTION, **GREEDY)
    [choice] = first.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    second = chat(real[0], stream, messages=[*QUESTION, choice.message, ANOTHER], **GREEDY)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_conversation_in_responses(real, stream):
    first = respond(real[0], stream, input=QUESTION, **GREEDY)
    assert "Paris" in first.output_text and first.status == "completed"
    assert "Rome" in respond(real[0], stream, input=[*QUESTION, *first.output, ANOTHER], **GREEDY).output_text


def test_a_conversation_in_messages(real, stream):
    first = message(real[1], stream, messages=QUESTION, **GREEDY)
    assert "Paris" in first.content[0].text and first.stop_reason == "end_turn"
    history = [*QUESTION, {"role": "assistant", "content": first.content}, ANOTHER]
    second, counted = message(real[1], stream, messages=history, **GREEDY), real[1].messages.count_tokens
    assert "Rome" in second.content[0].text and second.usage.cache_read_input_tokens > 0
    whole = second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert counted(model="any", messages=history).input_tokens == whole


def test_answers_parse_as_the_type_that_was_asked_for(real):
    found = real[0].chat.completions.parse(messages=QUESTION, response_format=City, **GREEDY)
    assert isinstance(city := found.choices[0].message.parsed, City) and found.timings["draft_n"] > 0
    assert real[0].responses.parse(input=QUESTION, text_format=City, **GREEDY).output_parsed == city


def test_the_logprobs_tokens_join_to_the_answer(real, stream):
    [choice] = chat(real[0], stream, messages=QUESTION, logprobs=True, top_logprobs=3, **GREEDY).choices
    logprobs = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in logprobs).decode() == choice.message.content
    for entry in logprobs:
        probabilities = [math.exp(other.logprob) for other in entry.top_logprobs]
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)
        assert (
            probabilities == sorted(probabilities, reverse=True)
            and len(probabilities) == 3
            and sum(probabilities) < 1.001
        )
    # The answer's first sentence is predictable. Whether it then goes on is a near tie.
    assert all(sum(math.exp(other.logprob) for other in entry.top_logprobs) > 0.3 for entry in logprobs[:7])
    response = respond(real[0], stream, input=QUESTION, include=["message.output_text.logprobs"], **GREEDY)
    assert [each.logprob for each in response.output[0].content[0].logprobs] == [each.logprob for each in logprobs]


def test_every_event_that_ends_a_text_has_its_logprobs(real):
    *_, text, part, item, last = real[0].responses.create(input=QUESTION, top_logprobs=1, stream=True, **GREEDY)
    [message] = last.response.output
    assert item.item == message and part.part == message.content[0]
    assert "".join(entry.token for entry in text.logprobs) == text.text != ""


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_completion_with_a_stop_string_or_logprobs(real):
    create, request = real[0].completions.create, {"prompt": "1, 2, 3, 4,", **GREEDY}
    assert create(**request, stop=", 7").choices[0].text == " 5, 6"
    assert "".join(chunk.choices[0].text for chunk in create(**request, stop=", 7", stream=True)) == " 5, 6"
    logprobs = create(**request, max_tokens=3, logprobs=1).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" ", "5", ","], [0, 1, 2])
    assert logprobs.top_logprobs == [
        {token: value} for token, value in zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    ]


def test_errors_are_the_sdks_own_types(real):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512 tokens"):
        chat(real[0], False, model="any", messages=QUESTION * 60)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        message(real[1], True, model="any", messages=QUESTION * 60)
    for client, sdk in zip(real, (openai, anthropic), strict=True):
        with pytest.raises(sdk.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


ARGUMENTS = [{"text": "  a\n", "limit": 3}, {"text": "12", "exact": True}]


@pytest.fixture
def scripted(api):
    calls = "\n".join(xml_call("grep", **arguments) for arguments in ARGUMENTS)
    api.engine.says(f"Two searches.\n</think>\n\nLooking.\n\n{calls}", "Enough.\n</think>\n\nFound both.")
    yield clients(api.url)
    assert "<tool_response>\nresult 0\n</tool_response>\n<tool_response>\nresult 1\n" in api.engine.prompts[1]
    assert api.engine.prompts[1].startswith(api.engine.prompts[0] + "Two searches.")


def test_a_tool_loop_in_chat_completions(scripted, stream):
    request = {"model": "any", "tools": [CHAT.tool("grep", GREP)]}
    [choice] = chat(scripted[0], stream, messages=QUESTION, **request).choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and [json.loads(call.function.arguments) for call in calls] == ARGUMENTS
    results = [{"role": "tool", "tool_call_id": call.id, "content": f"result {n}"} for n, call in enumerate(calls)]
    last = chat(scripted[0], stream, messages=[*QUESTION, choice.message, *results], **request).choices[0].message
    assert (last.content, last.reasoning_content) == ("Found both.", "Enough.")


def test_a_tool_loop_in_responses(scripted, stream):
    request = {"model": "any", "tools": [RESPONSES.tool("grep", GREP)]}
    _, _, *calls = output = respond(scripted[0], stream, input=QUESTION, **request).output
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    kind = {"type": "function_call_output"}
    results = [kind | {"call_id": call.call_id, "output": f"result {n}"} for n, call in enumerate(calls)]
    assert respond(scripted[0], stream, input=[*QUESTION, *output, *results], **request).output_text == "Found both."


def test_a_tool_loop_in_messages(scripted, stream):
    request = {"model": "any", "tools": [MESSAGES.tool("grep", GREP)], "extra_body": {"max_tokens": 900}}
    first = message(scripted[1], stream, messages=QUESTION, **request)
    thinking, _, *calls = first.content
    assert (first.stop_reason, thinking.thinking) == ("tool_use", "Two searches.")
    assert [call.input for call in calls] == ARGUMENTS
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": f"result {n}"} for n, call in enumerate(calls)
    ]
    history = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert message(scripted[1], stream, messages=history, **request).content[1].text == "Found both."


def test_an_echoed_prompt_has_the_logprobs_with_which_it_was_sampled(real):
    create, prompt = real[0].completions.create, "1, 2, 3,"
    [sampled] = create(model="any", prompt=prompt, max_tokens=4, logprobs=0, temperature=0).choices
    [echoed] = create(model="any", prompt=prompt + sampled.text, max_tokens=0, logprobs=0, echo=True).choices
    assert echoed.text == "".join(echoed.logprobs.tokens) == prompt + sampled.text
    assert echoed.logprobs.token_logprobs[-4:] == sampled.logprobs.token_logprobs
