"""The prompts of DeepSeek V4 and V4.1, which are published as code and not as a chat template.

DeepSeek's `deepseek-recipe` package renders them. A built-in template of a few lines calls it, so that the rest of
luce probes and renders these models as it does any other.
"""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from luce.models.text.special_tokens import DEEPSEEK_IMAGE, DSML
from luce.models.text.tokenizer import SURROGATES

ASSISTANT = "<\uff5cAssistant\uff5c>"
# It stands between the parts of a message, be they texts or images.
PART_SEPARATOR = "\n\n"
# The package's class for each architecture.
_ENCODINGS = {"deepseek4": "DeepseekV4Encoding", "deepseek41": "DeepseekV41Encoding"}
_EFFORTS = ("low", "high", "xhigh", "max")
_ANY_OBJECT = {"type": "object"}
# The package's version is in the source, because saved replays are keyed by the source.
_TEMPLATE = """{{#- deepseek-recipe {version} -#}}
{{%- set thinks = enable_thinking is not false %}}
{{{{- deepseek_history("{architecture}", messages, tools or [], thinks, reasoning_effort or none, response_format) }}}}
{{%- if add_generation_prompt %}}{assistant}{{{{ "<think>" if thinks else "</think>" }}}}{{% endif %}}"""

Json = Mapping[str, Any]


def deepseek_template(architecture: str, metadata: Json) -> str | None:
    """Returns None for other models, and for random weights, whose dummy tokenizer lacks DeepSeek's tokens."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not (architecture in _ENCODINGS and isinstance(tokens, list) and DSML in tokens):
        return None
    return _TEMPLATE.format(version=version("deepseek-recipe"), architecture=architecture, assistant=ASSISTANT)


def deepseek_history(
    architecture: str,
    messages: Sequence[Json],
    tools: Sequence[Json],
    thinks: bool,
    effort: Any,
    response_format: Any,
) -> str:
    """Returns the prompt without the header of the reply. `response_format` is the answer's JSON schema, if any."""
    import deepseek_recipe as recipe  # it loads OpenCV's libraries, which no other model should wait for

    if effort not in (None, *_EFFORTS):
        raise ValueError(f"reasoning_effort must be one of {', '.join(_EFFORTS)}")
    coding = _SurrogateCoding()
    schema = response_format if isinstance(response_format, Mapping) else None
    messages, functions, schema = coding.encode([messages, [tool["function"] for tool in tools], schema])
    conversation = recipe.Conversation(
        [_message(message, thinks=thinks) for message in messages],
        thinking_mode=thinks,
        tools=[recipe.ToolDefinition(each["name"], each["description"], each["parameters"]) for each in functions],
        reasoning_effort=effort,
        response_format="json_object" if schema == _ANY_OBJECT else "text",
        response_schema=None if schema == _ANY_OBJECT else schema,
    )
    prompt = getattr(recipe, _ENCODINGS[architecture])().render_conversation(conversation).prompt
    return coding.decode(prompt.rpartition(ASSISTANT)[0])


def _message(message: Json, *, thinks: bool) -> Any:
    """Calls and results get no ids, since the results are already in the order of their calls."""
    import deepseek_recipe as recipe

    content = message["content"] or ""
    if not isinstance(content, str):
        parts = (DEEPSEEK_IMAGE if part["type"] == "image" else part.get("text", "") for part in content)
        content = PART_SEPARATOR.join(parts)
    if message["role"] != "assistant":
        kinds = {"system": recipe.SystemMessage, "user": recipe.UserMessage, "tool": recipe.ToolMessage}
        return kinds[message["role"]](content)
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [recipe.ToolCall("", each["name"], json.dumps(each["arguments"])) for each in functions]
    # The package also drops earlier reasoning when it converts a request that has thinking off.
    return recipe.AssistantMessage(content, message.get("reasoning_content") if thinks else None, calls or None)


class _SurrogateCoding:
    """Carries lone surrogates through Rust, whose strings cannot hold them. `Tokenizer.escape` marks text with one."""

    def __init__(self) -> None:
        self._prefix = uuid.uuid4().hex

    def encode(self, value: Any) -> Any:
        text = json.dumps(value, ensure_ascii=False)
        return json.loads(SURROGATES.sub(lambda found: f"{self._prefix}{ord(found[0]):x}", text), parse_int=_integer)

    def decode(self, text: str) -> str:
        return re.sub(f"{self._prefix}(.{{4}})", lambda found: chr(int(found[1], 16)), text)


def _integer(digits: str) -> int | float:
    """The package's JSON has 64-bit integers, and its own parser makes a larger one a float."""
    return value if -(2**63) <= (value := int(digits)) < 2**64 else float(digits)
