"""A tiny hybrid model with Qwen's template and marks, and an agent that keeps it to replies that end."""

from dataclasses import replace
from functools import cache

from luce.models.gguf.file import ModelFile
from luce.models.sources.synthetic import write_synthetic
from support.scripted import tokenizer_metadata_for
from support.tiny import tiny_header

READ = {
    "type": "object",
    "properties": {"path": {"type": "string", "pattern": "^[a-z]{3,8}$"}, "line": {"enum": [1, 20]}},
    "required": ["path"],
}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads a file.", "parameters": READ}}]


@cache
def agent_weights(folder, template_name="preserving"):
    header = tiny_header("qwen35", types="Q8_0", context=2**17)
    path = folder / f"agent-{template_name}.gguf"
    write_synthetic(replace(header, metadata={**header.metadata, **tokenizer_metadata_for(template_name)}), path)
    return ModelFile(path)


class Agent:
    """Calls a tool in two turns of three, and answers in the third. It sends no reasoning back."""

    def __init__(self):
        self.messages = [{"role": "system", "content": "You are a careful agent. " * 20}]
        self.turns = 0

    def turn(self, http):
        if self.turns % 3 == 0:
            self.messages.append({"role": "user", "content": f"Now do step {self.turns} of the work, please."})
        body = {"messages": self.messages, "tools": TOOLS, "seed": self.turns, "thinking": {"budget_tokens": 12}}
        if self.turns % 3 == 2:
            body |= {"tool_choice": "none", "response_format": {"type": "json_schema", "schema": READ | _CLOSED}}
        else:
            body |= {"tool_choice": {"type": "function", "function": {"name": "read"}}}
        reply = http.post("/v1/chat/completions", json=body).json()
        assert "error" not in reply, reply
        message = reply["choices"][0]["message"]
        self.messages.append({key: value for key, value in message.items() if key != "reasoning_content"})
        for call in message.get("tool_calls", []):
            self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"Line {self.turns}.\n" * 9})
        self.turns += 1
        return reply

    def ask_for_a_title(self, http):
        messages = [{"role": "user", "content": f"Give a title to turn {self.turns}: {self.messages[-1]}"}]
        http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 5}).raise_for_status()


_CLOSED = {"additionalProperties": False}
