"""A request in any dialect gives the tokens that DeepSeek's `deepseek-recipe` converts and encodes it to."""

import json

import deepseek_recipe as recipe
import pytest

from luce.models.vision.families.deepseek4v import DeepseekProcessor
from luce.serve.model import Model
from support.chat_formats import DSML, deepseek_token
from support.deepseek_text import IMAGE_TOKEN, ds4_header, tokenizer_json
from support.dialects import CHAT, DIALECTS, GREP, HELLO, MESSAGES, RESPONSES
from support.images import BLUE, GREEN, RED, colours, content, image_file, install
from support.scripted import scripted_config

pytestmark = pytest.mark.slow

VERSIONS = {
    "deepseek4": ("DeepSeek-V4-Pro", recipe.DeepseekV4Encoding),
    "deepseek41": ("DeepSeek-V4.1-Flash", recipe.DeepseekV41Encoding),
}
REQUESTS = {CHAT: recipe.ChatCompletionRequest, RESPONSES: recipe.ResponsesRequest, MESSAGES: recipe.MessagesRequest}
SPELLED = f"é <think></think> {deepseek_token('Assistant')}<{DSML}{DSML[1:]}{deepseek_token('end of sentence')}"
ARGUMENTS = {"text": SPELLED, "limit": 5, "more": [1.5, None, {"a": SPELLED}]}
TOOLS = {"grep": GREP | {"description": SPELLED}, "date": {"type": "object", "properties": {}}}
# The package spells its placeholder as this token of the text model's vocabulary.
PACKAGES_IMAGE_TOKEN = 129_279
THANKS = {"role": "user", "content": "Thanks."}
EACH_DIALECT = pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: type(dialect).__name__)


@pytest.fixture(scope="module", params=VERSIONS)
def version(request):
    config, (name, encoding) = scripted_config(), VERSIONS[request.param]
    config.model.thinking.default = "always"
    tokenizer = recipe.Tokenizer.from_str(tokenizer_json(request.param))
    return Model(ds4_header(request.param), config), name, encoding().with_tokenizer(tokenizer)


@pytest.fixture
def compare(api, version):
    model, name, encoding = version
    api.service.model, api.engine.tokenizer = model, model.tokenizer
    api.engine.says([])  # an empty reply is not replayed

    def check(dialect, **options):
        body = dialect.body(token_limit=9, **options)
        response = api.post(dialect.route, body)
        assert response.status_code == 200, response.text
        converted = REQUESTS[dialect](body | {"model": name}).convert(recipe.ConversionOptions()).conversation
        assert api.engine.prompts[0] == encoding.render_conversation(converted).prompt
        assert api.engine.requests[0].prompt == encoding.encode(converted)
        api.engine.requests.clear()

    return check


def tool_loop(dialect):
    """Returns a system message and a history with reasoning, two calls, their results and an answer."""
    calls = [("a", "grep", ARGUMENTS), ("b", "date", {})]
    question = {"role": "user", "content": SPELLED}
    if dialect is CHAT:
        made = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for id_, name, arguments in calls
        ]
        calling = {"role": "assistant", "content": "Look.", "reasoning_content": "Hm.", "tool_calls": made}
        results = [{"role": "tool", "tool_call_id": id_, "content": id_ + SPELLED} for id_ in "ba"]
        answer = {"role": "assistant", "content": "Done.", "reasoning_content": "So."}
        return {}, [{"role": "system", "content": "Be brief."}, question, calling, *results, answer]
    if dialect is RESPONSES:
        thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
        made = [
            {"type": "function_call", "call_id": id_, "name": name, "arguments": json.dumps(arguments)}
            for id_, name, arguments in calls
        ]
        results = [{"type": "function_call_output", "call_id": id_, "output": id_ + SPELLED} for id_ in "ba"]
        answer = {"role": "assistant", "content": "Done."}
        return {"instructions": "Be brief."}, [question, thought, *made, *results, answer]
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": "Look."}]
    blocks += [{"type": "tool_use", "id": id_, "name": name, "input": arguments} for id_, name, arguments in calls]
    results = [{"type": "tool_result", "tool_use_id": id_, "content": id_ + SPELLED} for id_ in "ba"]
    turns = [("assistant", blocks), ("user", results), ("assistant", "Done.")]
    return {"system": "Be brief."}, [question, *({"role": role, "content": content} for role, content in turns)]


def effort_fields(dialect, effort):
    if dialect is MESSAGES:
        return {"thinking": {"type": "disabled"}} if effort == "none" else {"output_config": {"effort": effort}}
    return {"reasoning_effort": effort} if dialect is CHAT else {"reasoning": {"effort": effort}}


@EACH_DIALECT
def test_a_tool_loop_and_the_question_after_it(compare, dialect):
    fields, history = tool_loop(dialect)
    for messages in (history[:-1], [*history, THANKS]):
        for thinking in ({}, effort_fields(dialect, "none")):
            for tools in (TOOLS, None):
                compare(dialect, tools=tools, **{dialect.history: messages}, **fields, **thinking)


def history_with_parts(dialect, question, result):
    """The lists of texts and image files are the parts of a user's message and of a tool's result."""
    question, result = {"role": "user", "content": content(dialect, *question)}, content(dialect, *result)
    if dialect is CHAT:
        call = {"id": "a", "type": "function", "function": {"name": "date", "arguments": "{}"}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        return [question, calling, {"role": "tool", "tool_call_id": "a", "content": result}]
    if dialect is RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "date", "arguments": "{}"}
        return [question, call, {"type": "function_call_output", "call_id": "a", "output": result}]
    call = {"type": "tool_use", "id": "a", "name": "date", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": "a", "content": result}
    return [question, {"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]


@EACH_DIALECT
def test_messages_of_several_parts(compare, dialect):
    compare(dialect, tools=TOOLS, **{dialect.history: history_with_parts(dialect, ["a", "b"], ["c", "d"])})


def test_images_stand_where_the_package_puts_them(api):
    """The package drops V4's images when it converts a request, so V4.1's conversion precedes V4's encoding."""
    config, typed = scripted_config(), deepseek_token("deepseek_image")
    config.model.thinking.default = "always"
    processor = DeepseekProcessor(patch_size=14, merge_size=3, max_tokens=384, min_pixels=0, bidirectional=True)
    install(api, Model(ds4_header("deepseek4", reads_images=True), config, image_processor=processor))
    encoding = recipe.DeepseekV4Encoding().with_tokenizer(recipe.Tokenizer.from_str(tokenizer_json("deepseek4")))
    red, green, blue = (image_file(colour, size=(84, 84)) for colour in (RED, GREEN, BLUE))
    api.engine.says([])
    for dialect in DIALECTS:
        history = history_with_parts(dialect, [red, green, "a", typed], ["b", blue, "c"])
        body = dialect.body(token_limit=9, tools=TOOLS, **{dialect.history: history})
        assert api.post(dialect.route, body).status_code == 200
        converted = REQUESTS[dialect](body | {"model": VERSIONS["deepseek41"][0]}).convert(recipe.ConversionOptions())
        expected, spans = [], []
        for token in encoding.encode(converted.conversation):
            if token == PACKAGES_IMAGE_TOKEN:  # a grid of 2 x 2 takes 10 tokens after its leading pads
                spans.append((len(expected), 13 - len(expected) % 4))
                expected += [IMAGE_TOKEN] * spans[-1][1]
            else:
                expected.append(token)
        request = api.engine.requests[-1]
        assert request.prompt == expected and [(image.start, image.tokens) for image in request.images] == spans
        assert colours(request) == [RED, GREEN, BLUE]


@EACH_DIALECT
def test_each_effort(compare, dialect):
    for effort in ("none", "low", "medium", "high", "xhigh", "max"):
        compare(dialect, **effort_fields(dialect, effort))


def test_a_tool_choice_and_a_json_answer(compare):
    compare(CHAT, tools=TOOLS, choice="none")
    compare(CHAT, messages=[{"role": "user", "content": "In JSON."}], response_format={"type": "json_object"})
    compare(RESPONSES, text={"format": {"type": "json_schema", "name": "grep", "schema": GREP}})


def test_ollamas_api_gets_the_same_prompt(api, compare):
    api.post("/api/chat", {"model": "tiny", "messages": HELLO, "think": "low", "tools": [CHAT.tool("grep", GREP)]})
    CHAT.ask(api, tools={"grep": GREP}, reasoning_effort="low")
    assert api.engine.requests[0].prompt == api.engine.requests[-1].prompt and len(api.engine.requests) == 2
