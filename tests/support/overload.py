"""Requests and chat templates that exceed the server's limits."""

import json

# Each of these template fragments runs only for a message that is its name.
RUNAWAYS = {
    "loop": "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
    "double": "{% set ns = namespace(s='x') %}{% for _ in range(99) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
    "power": "{{ 9 ** (9 ** (9 * messages | length)) }}",
}
RUNAWAY_TEMPLATE = (
    "".join(f"{{% if messages[-1].content == '{name}' %}}{code}{{% endif %}}" for name, code in RUNAWAYS.items())
    + "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    + "<|im_start|>assistant\n"
)


def chained_schema(depth):
    def link(index):
        return {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{index + 1}"}}, "required": ["a"]}

    definitions = {f"d{index}": link(index) for index in range(depth)} | {f"d{depth}": {"type": "string"}}
    return link(-1) | {"$defs": definitions}


def patterned_schema(count):
    return {"type": "object", "patternProperties": {f"^k{index}_": {"type": "integer"} for index in range(count)}}


def slow_schema():
    """It is within every limit of size, but takes a minute to compile."""
    return {"type": "object", "properties": {f"a{index}": patterned_schema(250 - index) for index in range(30)}}


def chat_body(text="Hello", **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields


def with_format(schema):
    return chat_body(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


def with_strict_tool(schema):
    return chat_body(tools=[{"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}])


def raw_request(body, route="/v1/chat/completions"):
    data = json.dumps(body).encode()
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
