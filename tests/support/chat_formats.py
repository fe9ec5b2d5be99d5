"""How each family's model writes a reply, spelled out here apart from luce's own formats."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

# This template behaves as Phi-4-mini's does. It takes the tools in the system message, and ignores `tool_calls`.
PHI4_MINI_LIKE = """
{%- for message in messages %}
    {%- set tools = "<|tool|>" ~ message.tools ~ "<|/tool|>" if message.role == "system" and message.tools %}
    {{- "<|" ~ message.role ~ "|>" ~ message.content ~ tools ~ "<|end|>" }}
{%- endfor %}
{{- "<|assistant|>" if add_generation_prompt else eos_token }}"""
NEXT = "<|start|>assistant"
DSML = "\uff5cDSML\uff5c"


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def untyped(value):
    return value if isinstance(value, str) else as_json(value)


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{untyped(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def json_call(name, **arguments):
    return f"<tool_call>\n{as_json({'name': name, 'arguments': arguments})}\n</tool_call>"


def llama_call(name, **arguments):
    return as_json({"name": name, "parameters": arguments})


def laguna_call(name, **arguments):
    pairs = (f"<arg_key>{key}</arg_key>\n<arg_value>{untyped(value)}</arg_value>\n" for key, value in arguments.items())
    return f"<tool_call>{name}\n{''.join(pairs)}</tool_call>"


def glm_call(name, **arguments):
    pairs = (f"<arg_key>{key}</arg_key><arg_value>{untyped(value)}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def harmony_call(name, **arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{as_json(arguments)}"


def glimmer_call(name, **arguments):
    pairs = (f'<atem:parameter name="{key}">{untyped(value)}</atem:parameter>\n' for key, value in arguments.items())
    invoke = f'<atem:invoke name="{name}">\n{"".join(pairs)}</atem:invoke>'
    return f" to={name}<|message|><atem:function_calls>\n{invoke}\n</atem:function_calls>"


def mistral_call(name, **arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{as_json(arguments)}"


def mistral_id_call(name, **arguments):
    return f"[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4E[ARGS]{as_json(arguments)}"


def json_item(name, **arguments):
    return as_json({"name": name, "arguments": arguments})


def mistral_item(name, **arguments):
    return as_json({"name": name, "arguments": arguments, "id": "a1b2c3d4E"})


def python_item(name, **arguments):
    pairs = (f"{key}={value if isinstance(value, bool) else as_json(value)}" for key, value in arguments.items())
    return f"{name}({', '.join(pairs)})"


def python_call(name, **arguments):
    return f"<|tool_call_start|>[{python_item(name, **arguments)}]<|tool_call_end|>"


def dsml_invoke(namespace, name, /, **arguments):
    parameters = "".join(
        f'<{namespace}parameter name="{key}" string="{as_json(isinstance(value, str))}">'
        f"{untyped(value)}</{namespace}parameter>\n"
        for key, value in arguments.items()
    )
    blank = "\n" * (namespace.endswith(" ") and not arguments)
    return f'<{namespace}invoke name="{name}">\n{parameters}{blank}</{namespace}invoke>'


def deepseek_token(name):
    return f"<\uff5c{name}\uff5c>".replace(" ", "\u2581")


@dataclass(frozen=True)
class ChatFormat:
    # The name in /props.
    name: str
    call: Callable
    # The vocabulary's control tokens besides ChatML's, and the one of them that ends a reply with calls.
    control: str = ""
    stop: str = "<|im_end|>"
    # The reasoning as it follows the prompt. It is empty for a model that does not reason.
    reasoning: str = ""
    separator: str = "\n"
    around_calls: str = "{}"
    # The answer, and text that comes before calls.
    answer: str = "{}"
    preamble: str = "{}"
    parallel: bool = True
    # This is set for a model whose prompts follow from its architecture, and not from a template.
    architecture: str = ""

    def calls(self, *calls):
        return self.around_calls.format(self.separator.join(self.call(name, **each) for name, each in calls))


_MISTRAL = (
    "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS] "
    "[CALL_ID] [TOOL_RESULTS] [TOOL_CONTENT] [/TOOL_RESULTS] [THINK] [/THINK]"
)
_GLM = "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>"
_GRANITE = "<|start_of_role|> <|end_of_role|> <|end_of_text|> <|tool_call|>"
_LFM2 = {
    "name": "lfm2-python",
    "call": python_item,
    "control": "<|tool_call_start|> <|tool_call_end|>",
    "separator": ", ",
    "around_calls": "<|tool_call_start|>[{}]<|tool_call_end|>",
}


def _deepseek(name, namespace, block, architecture=""):
    tokens = [*map(deepseek_token, ["begin of sentence", "end of sentence", "User", "Assistant", "System", "image"])]
    around_calls = f"\n\n<{namespace}{block}>\n{{}}\n</{namespace}{block}>"
    call, control = partial(dsml_invoke, namespace), " ".join([*tokens, DSML])
    return ChatFormat(name, call, control, tokens[1], "{}</think>", "\n", around_calls, architecture=architecture)


DEEPSEEK_V4, DEEPSEEK_V41, DEEPSEEK_JINJA = "deepseek-v4", "deepseek-v4.1", "deepseek-ai-DeepSeek-V4-Flash-0731"
GPT_OSS, GLIMMER, GLM = "openai-gpt-oss-120b", "muse-glimmer", "GLM-4.7-Flash"
MINISTRAL, DEVSTRAL = "mistralai-Ministral-3-14B-Reasoning-2512", "unsloth-mistral-Devstral-Small-2507"
MISTRAL_SMALL, MISTRAL_NEMO = "Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Mistral-Nemo-Instruct-2407"
NEMOTRON2, NEMOTRON3 = "NVIDIA-Nemotron-Nano-v2", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"
FIREFUNCTION = "fireworks-ai-llama-3-firefunction-v2"
# The keys are the names of llama.cpp's templates, but for Phi-4-mini's, which it lacks, and DeepSeek's encodings.
CHAT_FORMATS = {
    GPT_OSS: ChatFormat(
        "harmony",
        harmony_call,
        "<|start|> <|message|> <|channel|> <|constrain|> <|end|> <|return|> <|call|>",
        "<|call|>",
        f"<|channel|>analysis<|message|>{{}}<|end|>{NEXT}",
        answer="<|channel|>final<|message|>{}",
        preamble=f"<|channel|>commentary<|message|>{{}}<|end|>{NEXT}",
        parallel=False,
    ),
    GLIMMER: ChatFormat(
        "muse-glimmer",
        glimmer_call,
        "<|start|> <|message|> <|eom|> <|eot|>",
        "<|eot|>",
        f" to=self<|message|>{{}}<|eom|>{NEXT}",
        separator=f"<|eom|>{NEXT}",
        answer=" to=user<|message|>{}",
        preamble=f" to=user<|message|>{{}}<|eom|>{NEXT}",
    ),
    MINISTRAL: ChatFormat("mistral", mistral_call, _MISTRAL, reasoning="[THINK]{}[/THINK]", separator=""),
    DEVSTRAL: ChatFormat("mistral", mistral_call, _MISTRAL, separator=""),
    MISTRAL_SMALL: ChatFormat("mistral-ids", mistral_id_call, _MISTRAL, separator=""),
    MISTRAL_NEMO: ChatFormat("mistral-json", mistral_item, _MISTRAL, separator=", ", around_calls="[TOOL_CALLS][{}]"),
    NEMOTRON3: ChatFormat("qwen-xml", xml_call, reasoning="{}\n</think>\n"),
    NEMOTRON2: ChatFormat(
        "nemotron2-json",
        json_item,
        "<SPECIAL_10> <SPECIAL_11> <SPECIAL_12>",
        "<SPECIAL_12>",
        "{}\n</think>\n\n",
        separator=", ",
        around_calls="<TOOLCALL>[{}]</TOOLCALL>",
    ),
    GLM: ChatFormat("laguna", glm_call, _GLM, "<|observation|>", "{}</think>", separator=""),
    "GLM-4.6": ChatFormat("laguna", laguna_call, _GLM, "<|observation|>", "\n<think>{}</think>\n"),
    "LFM2.5-8B-A1B": ChatFormat(**_LFM2, reasoning="<think>{}</think>"),
    "LFM2.5-Instruct": ChatFormat(**_LFM2, reasoning="<think>{}\n</think>\n\n"),
    "LFM2-8B-A1B": ChatFormat(**_LFM2),
    "ibm-granite-granite-4.0": ChatFormat("hermes-json", json_call, _GRANITE, "<|end_of_text|>"),
    "ibm-granite-granite-4.1": ChatFormat("hermes-json", json_call, _GRANITE, "<|end_of_text|>"),
    "ibm-granite-granite-3.3-2B-Instruct": ChatFormat(
        "granite3-json", json_item, _GRANITE, "<|end_of_text|>", separator=", ", around_calls="<|tool_call|>[{}]"
    ),
    FIREFUNCTION: ChatFormat(
        "firefunction-json",
        json_item,
        "<|start_header_id|> <|end_header_id|> <|eot_id|>",
        "<|eot_id|>",
        separator=", ",
        around_calls=" functools[{}]",
    ),
    "phi4-mini-like": ChatFormat(
        "phi4-json",
        json_item,
        "<|system|> <|user|> <|assistant|> <|end|> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
        "<|end|>",
        separator=", ",
        around_calls="<|tool_call|>[{}]<|/tool_call|>",
    ),
    DEEPSEEK_V4: _deepseek("dsml-v4", DSML, "tool_calls", "deepseek4"),
    DEEPSEEK_V41: _deepseek("dsml-v4.1", f"{DSML} ", "calls", "deepseek41"),
    DEEPSEEK_JINJA: _deepseek("dsml-v4", DSML, "tool_calls"),
    "Qwen3-Coder": ChatFormat("qwen-xml", xml_call),
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": ChatFormat("hermes-json", json_call),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ChatFormat("hermes-json", json_call),
}
