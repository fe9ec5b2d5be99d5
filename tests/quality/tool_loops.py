"""Checks that a real model completes a tool loop through each API, with the vendors' SDKs and thinking on and off.

    luce serve model=smollm3-3b &
    python tests/quality/tool_loops.py http://127.0.0.1:8000

A loop passes if the model calls the tool, and its answer then has the number that the tool returned.
The exit status is 1 if any loop fails.
"""

import json
import sys

import anthropic
import openai

QUESTION = {"role": "user", "content": "What is the temperature in Oslo? Use the tool."}
TOOL = {"name": "get_temperature", "description": "Returns a city's temperature."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESULT = '{"celsius": 17}'
OPTIONS = {"model": "any", "extra_body": {"temperature": 0}}
MAX_TOKENS = 700


def chat_loop(url, thinks):
    """Each loop returns the calls' arguments, the reasoning before them, and the answer."""
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    options = OPTIONS | {"tools": tools, "max_tokens": MAX_TOKENS, "reasoning_effort": "low" if thinks else "none"}
    first = create(messages=[QUESTION], **options).choices[0].message
    calls = first.tool_calls or []
    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]
    last = create(messages=[QUESTION, first, *results], **options).choices[0].message if calls else first
    return (
        [json.loads(call.function.arguments) for call in calls],
        getattr(first, "reasoning_content", ""),
        last.content,
    )


def responses_loop(url, thinks):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="none").responses
    tools, effort = [{"type": "function", "parameters": SCHEMA} | TOOL], "low" if thinks else "none"
    options = OPTIONS | {"tools": tools, "max_output_tokens": MAX_TOKENS, "reasoning": {"effort": effort}}
    first = responses.create(input=[QUESTION], **options)
    calls = [item for item in first.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]
    last = responses.create(input=[QUESTION, *first.output, *results], **options) if calls else first
    reasoning = "".join(part.text for item in first.output if item.type == "reasoning" for part in item.content)
    return [json.loads(call.arguments) for call in calls], reasoning, last.output_text


def messages_loop(url, thinks):
    messages = anthropic.Anthropic(base_url=url, api_key="none").messages
    thinking = {"type": "adaptive" if thinks else "disabled"}
    options = OPTIONS | {"tools": [TOOL | {"input_schema": SCHEMA}], "max_tokens": MAX_TOKENS, "thinking": thinking}

    def streamed(*history):
        with messages.stream(messages=list(history), **options) as stream:
            return stream.get_final_message().content

    first = streamed(QUESTION)
    calls = [block for block in first if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
    history = [QUESTION, {"role": "assistant", "content": first}, {"role": "user", "content": results}]
    last = streamed(*history) if calls else first
    reasoning = "".join(block.thinking for block in first if block.type == "thinking")
    return [call.input for call in calls], reasoning, "".join(block.text for block in last if block.type == "text")


def main(url):
    failures = 0
    for thinks in (False, True):
        for loop in (chat_loop, responses_loop, messages_loop):
            arguments, reasoning, answer = loop(url, thinks)
            passed = arguments == [{"city": "Oslo"}] and "17" in (answer or "") and bool(reasoning) == thinks
            print(f"{loop.__name__}, thinking {thinks}: passed {passed}; {arguments}, then {answer!r}")
            failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
