"""A chat template gets the effort, the schemas, the names and the turns that it reads."""

import json
from typing import Literal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from luce.errors import LuceError
from luce.serve.chat.conversation import Call, Conversation, Message, Thinking, Tool
from luce.serve.chat.flat_schemas import flattened
from support.chat_formats import CHAT_FORMATS, MISTRAL_NEMO
from support.dialects import CHAT, GREP, HELLO, MESSAGES, TOOLS, Said, frames
from support.scripted import gemma_call, scripted_config, scripted_model, template

GEMMA = "google-gemma-4-31B-it"
# Llama 3 has no place for text beside a call. gpt-oss's template drops it with the reasoning of a finished turn.
WITHOUT_TEXT_BESIDE_CALLS = ("meta-llama", "gpt-oss")
CALL = {"id": "c", "function": {"name": "grep", "arguments": '{"text": "a"}'}}
STEP = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c", "content": "found"}]


def text_of(model, conversation):
    return model.tokenizer.decode(model.chat_prompt(conversation).tokens, control=True)


@pytest.fixture(scope="module")
def gemma():
    return scripted_model(GEMMA, scripted_config())


def test_the_template_gets_the_nearest_effort_that_it_accepts(api):
    api.use("three-efforts")
    api.engine.says("</think>Yes.")
    told = {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "x-high": "xhigh", "max": "xhigh"}
    cases = [(CHAT, {"reasoning_effort": asked}, effort) for asked, effort in told.items()]
    cases += [
        (MESSAGES, {"output_config": {"effort": "low"}, "thinking": {"type": "adaptive"}}, "low"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 20000}}, "medium"),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, "xhigh"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "minimal"}}, "low"),
    ]
    for dialect, fields, effort in cases:
        dialect.ask(api, **fields)
        assert api.engine.prompts[-1].startswith(f"Effort: {effort}."), fields
    CHAT.ask(api, reasoning_effort="none")
    assert "Effort" not in api.engine.prompts[-1]


def test_reasoning_that_the_template_opens_after_a_result_is_not_the_answer(api, stream):
    api.use("gemma-opens-thought")
    api.engine.says(f"<|channel>thought\nSearch.\n<channel|>{gemma_call('grep', text='a')}", "Hm.\n<channel|>Done.")
    CHAT.ask(api, tools=TOOLS)
    for question in ("Hello", "One with no remembered tokens"):
        history = [{"role": "user", "content": question}, *STEP]
        assert CHAT.ask(api, tools=TOOLS, messages=history, stream=stream) == Said("Done.", "Hm.")
        assert api.engine.prompts[-1].endswith("<tool_response|><|channel>thought\n")


def test_with_thinking_off_an_empty_thought_is_left_alone_and_a_real_one_is_closed(api):
    api.use(GEMMA)
    body = CHAT.body(tools=TOOLS, messages=[*HELLO, *STEP], reasoning_effort="none")
    api.engine.says("<|channel>thought\n<channel|>Done.")
    response = api.post(CHAT.route, body)
    assert CHAT.read(response.json()) == Said("Done.") and "reasoning_cut" not in response.text
    assert len(api.engine.requests) == 1
    api.engine.says("<|channel>thought\n" + "so " * 50, "Done.")
    said = CHAT.read(api.post(CHAT.route, body).json())
    assert said.text == "Done." and "so so" not in said.reasoning


def test_text_beside_a_call_stays_before_it_and_leaves_the_models_turn_open(gemma):
    history, expected = [Message("user", "Hello")], ""
    for text in ("First <turn|>.", "", "Third."):
        history += [Message("assistant", text, calls=[Call("c", "grep", {})]), Message("tool", "found", call_id="c")]
        expected += text + '<|tool_call>call:grep{}<tool_call|><|tool_response>response:grep{value:<|"|>found<|"|>}'
        expected += "<tool_response|>"
    conversation = Conversation(history, [Tool("grep", "", GREP)])
    assert text_of(gemma, conversation).endswith("<|turn>model\n" + expected)
    assert gemma.chat_prompt(conversation).tokens.count(gemma.tokenizer.encode("<turn|>")[0]) == 2


@pytest.mark.parametrize("ids", [("a", "b"), ("", ""), ("a", "a")])
def test_each_result_is_shown_under_its_tools_name(api, ids):
    api.use(GEMMA)
    calls = [{"id": id_, "function": {"name": name}} for id_, name in zip(ids, ("grep", "date"), strict=True)]
    results = [{"role": "tool", "name": name, "content": f"from {name}"} for name in ("date", "grep", "other")]
    CHAT.ask(api, tools=TOOLS, messages=[*HELLO, {"role": "assistant", "tool_calls": calls}, *results])
    shown = [f'response:{name}{{value:<|"|>from {name}<|"|>}}' for name in ("grep", "date", "other")]
    assert "<tool_response|><|tool_response>".join(shown) in api.engine.prompts[0]


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Literal[7, 9]


class Dog(BaseModel):
    kind: Literal["dog"]
    puppies: "list[Dog]"


class Visit(BaseModel):
    cat: Cat = Field(description="The first.")
    pet: Cat | Dog
    unit: Literal["kg", "lb"] | None = None
    room: int | str = 0


def test_gemma_sees_what_lies_behind_references_and_unions(gemma):
    conversation = Conversation([Message("user", "Hello")], [Tool("visit", "", Visit.model_json_schema())])
    text = text_of(gemma, conversation).replace('<|"|>', "'")
    assert "cat:{description:'The first.',properties:{kind:{enum:['cat'],type:'STRING'}," in text
    assert "lives:{description:'One of: [7, 9]',type:'INTEGER'}" in text
    assert "kind:{enum:['cat','dog'],type:'STRING'}" in text and "puppies:{items:{type:'OBJECT'}" in text
    assert "unit:{enum:['kg','lb'],nullable:true,type:'STRING'}" in text
    assert "room:{type:'INTEGER OR STRING'}" in text and "type:''" not in text


def test_references_cannot_multiply_a_schema():
    definitions = {
        f"d{n}": {"type": "object", "properties": {name: {"$ref": f"#/$defs/d{n + 1}"} for name in "abcdefgh"}}
        for n in range(50)
    }
    assert len(json.dumps(flattened({"$ref": "#/$defs/d0", "$defs": definitions}))) < 200_000


KEYWORDS = ["type", "properties", "items", "anyOf", "allOf", "$ref", "enum", "const", "required", "description"]


@given(
    st.recursive(
        st.sampled_from([None, True, 1, "#", "#/properties", "object", "string", "null"]),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
    )
)
@settings(max_examples=150)
def test_a_malformed_schema_is_still_flattened(schema):
    assert "a" in flattened({"type": "object", "properties": {"a": schema}})["properties"]


@pytest.mark.parametrize(
    "name",
    [
        GEMMA,
        "google-gemma-2-2b-it",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "meta-llama-Llama-3.1-8B-Instruct",
        "Qwen3.5-4B",
        "Qwen-Qwen2.5-7B-Instruct",
        "poolside-Laguna-XS-2.1",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "smollm3-like",
        *(pytest.param(name, marks=pytest.mark.slow) for name in CHAT_FORMATS if name != MISTRAL_NEMO),
    ],
)
def test_any_history_renders_with_all_its_text(name):
    model = scripted_model(name, scripted_config())

    @given(st.lists(st.sampled_from(["system", "user", "assistant", "tool", "call", "calls"]), min_size=1, max_size=6))
    @settings(max_examples=60)
    @example(["call", "tool", "tool"])
    @example(["user", "call", "tool", "user", "assistant", "calls", "tool", "assistant"])
    def check(kinds):
        check_history(name, model, kinds)

    check()


def check_history(name, model, kinds):
    messages, expected = [], []
    for index, kind in enumerate(kinds):
        count = {"call": 1, "calls": 2}.get(kind, 0)
        calls = [Call(f"c{n}", "grep", {"text": f"argument-{index}-{n}"}) for n in range(count)]
        messages.append(Message("assistant" if calls else kind, f"text-{index}", calls=calls))
        is_dropped = calls and any(family in name for family in WITHOUT_TEXT_BESIDE_CALLS)
        expected += [call.arguments["text"] for call in calls] + [messages[-1].text] * (not is_dropped)
    tools = [Tool("grep", "", GREP)] if model.capabilities.call_format else []
    text = text_of(model, Conversation(messages, tools, thinking=Thinking(enabled=False)))
    assert [piece for piece in expected if piece not in text] == []


def test_two_user_turns_become_one_only_where_the_template_requires_it():
    conversation = Conversation([Message("system", "Be brief."), Message("user", "One."), Message("user", "Two.")])
    strict, lenient = (scripted_model(name, scripted_config()) for name in ("google-gemma-2-2b-it", "plain"))
    assert "user\nBe brief.\n\nOne.\n\nTwo.<end_of_turn>" in text_of(strict, conversation)
    assert "One.<|im_end|>\n<|im_start|>user\nTwo." in text_of(lenient, conversation)


def model_with_template(path, data):
    path.write_bytes(data)
    config = scripted_config()
    config.model.chat_template = str(path)
    return scripted_model("plain", config)


@pytest.mark.parametrize("form", ["plain", "windows", "json"])
def test_a_file_replaces_the_models_template(tmp_path, form):
    source = template("Qwen3.5-4B")
    saved = {"windows": "\ufeff" + source.replace("\n", "\r\n"), "json": json.dumps({"chat_template": source})}
    model = model_with_template(tmp_path / "template", saved.get(form, source).encode())
    conversation = Conversation([Message("user", "Hello")], [Tool("grep", "", GREP)])
    assert text_of(model, conversation) == text_of(scripted_model("Qwen3.5-4B", scripted_config()), conversation)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"{{ messages }}\n{% if %}", ":2: "),
        (b"<html>A download page</html>", ": this is not a chat template"),
        (b'{"eos_token": "a"}', ": this JSON file has no `chat_template`"),
        ("{{ messages }}".encode("utf-16"), " is not UTF-8"),
    ],
)
def test_a_bad_template_file_is_named(tmp_path, data, cause):
    with pytest.raises(LuceError, match=rf"model\.chat_template: .*mine\.jinja{cause}"):
        model_with_template(tmp_path / "mine.jinja", data)


def test_tokens_that_were_remembered_under_another_template_are_not_replayed(tmp_path):
    models = [model_with_template(tmp_path / name, (name + template("plain")).encode()) for name in ("old", "new")]
    question, answer = Message("user", "Hello"), Message("assistant", "Hi.")
    prompt = models[0].chat_prompt(Conversation([question]))
    prompt.record_reply(answer, prompt.tokens + models[0].tokenizer.encode("Hi."))
    models[0].replays.save(tmp_path / "replays.npz")
    models[1].replays.load(tmp_path / "replays.npz")
    assert text_of(models[1], Conversation([question, answer, question])).startswith("new")


def test_claude_code_is_answered_under_the_model_name_that_it_asked_for(api, stream):
    def name_in_reply(**fields):
        response = api.post(MESSAGES.route, MESSAGES.body(model="other", stream=stream, **fields))
        return (frames(response)[0]["message"] if stream else response.json())["model"]

    assert name_in_reply(context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}) == "other"
    assert name_in_reply() == "tiny"
