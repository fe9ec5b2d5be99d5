"""Several choices, echoed prompts, and the bytes of /v1/completions. A scripted token's logprob is minus its id."""

import json
import socket

import pytest

from support.chat_formats import xml_call
from support.dialects import CHAT, TOOLS, frames
from support.scripted import END_OF_TURN
from support.server import eventually

COMPLETE = "/v1/completions"
EURO = ["bytes:\\xe2", "bytes:\\x82", "bytes:\\xac"]


def complete(api, stream, **fields):
    """Returns each choice's text, logprobs and finish reason, and the usage."""
    response = api.post(COMPLETE, {"stream": stream, "stream_options": {"include_usage": True}} | fields)
    assert response.status_code == 200, response.text
    *chunks, done = frames(response) if stream else (response.json(), "[DONE]")
    assert done == "[DONE]"
    choices = {}
    for piece in (piece for chunk in chunks for piece in chunk["choices"]):
        choice = choices.setdefault(piece["index"], {"text": ""})
        assert not choice.get("finish_reason")
        choice |= {"text": choice["text"] + piece["text"], "finish_reason": piece["finish_reason"]}
        for key, values in (piece["logprobs"] or {}).items():
            choice[key] = choice.get(key, []) + values
    return [choices[index] for index in range(len(choices))], chunks[-1]["usage"]


@pytest.mark.parametrize("group", [1, 4])
def test_offsets_count_characters_and_control_tokens_have_no_width(api, stream, group):
    api.engine.says([*"1€".encode(), *api.tokenizer.encode("<|im_start|>"), 0xE2, *b"2"])
    api.engine.group = group
    [choice], _ = complete(api, stream, prompt="a", logprobs=0)
    assert choice["text"] == "1€\ufffd2"
    assert choice["tokens"] == ["1", *EURO, "<|im_start|>", EURO[0], "2", "<|im_end|>"]
    assert choice["text_offset"] == [0, 1, 1, 1, 2, 2, 3, 4] and choice["token_logprobs"][-1] == -END_OF_TURN


@pytest.mark.parametrize("group", [1, 9])
def test_a_stop_strings_tokens_have_no_logprobs(api, stream, group):
    api.engine.says(list("1€2€3!".encode()))
    api.engine.group = group
    [choice], _ = complete(api, stream, prompt="a", logprobs=0, stop="€3")
    assert (choice["text"], choice["tokens"]) == ("1€2", ["1", *EURO, "2"])


@pytest.mark.parametrize(("max_tokens", "reply"), [(0, ""), (1, "3")])
def test_echo_scores_the_prompt(api, stream, max_tokens, reply):
    api.engine.says("3")
    [choice], usage = complete(api, stream, prompt="1<|im_end|>€", echo=True, logprobs=1, max_tokens=max_tokens)
    assert (choice["text"], usage["completion_tokens"]) == ("1<|im_end|>€" + reply, max_tokens)
    assert choice["tokens"] == ["1", "<|im_end|>", *EURO, *reply]
    assert choice["text_offset"] == [0, 1, 11, 11, 11, 12][: 5 + max_tokens]
    assert choice["token_logprobs"][:3] == [None, -END_OF_TURN, -0xE2]
    assert choice["top_logprobs"][:2] == [None, {"<|im_end|>": -END_OF_TURN}]


def test_an_added_bos_is_scored_but_is_not_echoed(api):
    api.use("meta-llama-Llama-3.1-8B-Instruct")
    [choice], _ = complete(api, False, prompt="1!", echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["text_offset"], choice["tokens"][0]) == ("1!", [0, 0, 1], "<|begin_of_text|>")
    complete(api, False, prompt="1!", add_special_tokens=False)
    assert api.engine.prompts[-1] == "1!"


@pytest.mark.parametrize(("side", "kept"), [(None, "34"), ("right", "12")])
def test_a_prompt_is_truncated_on_request(api, side, kept):
    complete(api, False, prompt=list(b"1234"), truncate_prompt_tokens=2, truncation_side=side)
    assert api.engine.prompts == [kept]


def test_each_prompt_gets_n_choices_with_seeds_of_their_own(api, stream, monkeypatch):
    monkeypatch.setattr(api.config.serve, "max_running", 2)
    monkeypatch.setattr(api.config.serve, "max_waiting", 0)
    api.engine.says("1", "2!2", "3", "4", "5!", "6")
    choices, usage = complete(api, stream, prompt=["#", "$$"], n=3, seed=7, echo=True)
    assert [choice["text"] for choice in choices] == ["#1", "#2!2", "#3", "$$4", "$$5!", "$$6"]
    assert [request.sampling.seed for request in api.engine.requests] == [7, 8, 9] * 2
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (3, 15)
    eventually(lambda: not api.service.in_flight)


def test_each_chat_choice_numbers_its_own_calls(api):
    api.engine.says(xml_call("date"))
    *chunks, done = frames(api.post(CHAT.route, CHAT.body(stream=True, n=2, tools=TOOLS, enable_thinking=False)))
    for index in range(2):
        first, *rest, last = (each for chunk in chunks for each in chunk["choices"] if each["index"] == index)
        assert (first["delta"]["role"], last["finish_reason"], done) == ("assistant", "tool_calls", "[DONE]")
        assert {each["delta"]["tool_calls"][0]["index"] for each in rest} == {0}


def test_a_closed_connection_cancels_every_choice(api):
    api.engine.pause = 3600
    body = json.dumps({"prompt": "a", "n": 20})
    with socket.create_connection(("127.0.0.1", api.http.base_url.port)) as client:
        client.sendall(f"POST {COMPLETE} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: len(api.engine.listeners) == api.config.serve.max_running)
    eventually(lambda: not api.engine.listeners and not api.service.in_flight)
    assert len(api.engine.requests) == api.config.serve.max_running
