"""The calls that xml_calls.py reads, as a grammar."""

import re
from typing import Any

from luce.serve.conversation import Json
from luce.serve.parsing.calls import CLOSE, NOT_IN_NAMES, OPEN, as_json, json_rule
from luce.serve.parsing.values import parameter_types

_END = as_json("\n</parameter>\n")
_ANY_TEXT = "/(?s:.*)/"
_DEFINITIONS = ("$defs", "definitions")


def xml_rules(rule: str, name: str, schema: Json | None) -> str:
    """Required parameters come in the schema's order, and optional ones anywhere among them."""
    head, tail = as_json(f"{OPEN}\n<function={name}>\n"), as_json(f"</function>\n{CLOSE}")
    properties, required = (schema or {}).get("properties"), (schema or {}).get("required")
    if not schema or not isinstance(properties, dict) or any(set(key) & set(NOT_IN_NAMES) for key in properties):
        parameter = rf'"<parameter=" /[^<>"\\\n]+/ ">\n" {rule}_text'
        return f"{rule}: {head} ({parameter})* {tail}\n{rule}_text[suffix={_END}]: {_ANY_TEXT}"
    rules: list[str] = []
    needed: list[str] = []
    optional: list[str] = []
    for index, key in enumerate(properties):
        opening, value = as_json(f"<parameter={key}>\n"), f"{rule}_{index}"
        (needed if isinstance(required, list) and key in required else optional).append(f"{opening} {value}")
        rules.append(_value_rule(value, key, schema))
    gap = f" {rule}_optional* " if optional else " "
    rules += [f"{rule}_optional: {' | '.join(optional)}"] if optional else []
    return "\n".join([f"{rule}: {gap.join([head, *needed, tail])}", *rules])


def _value_rule(rule: str, key: str, schema: Json) -> str:
    """A string stands bare, and any other value as JSON."""
    own, types = schema["properties"][key], parameter_types(schema, key)
    if types and "string" not in types and isinstance(own, dict):
        shared = {name: schema[name] for name in _DEFINITIONS if name in schema}
        return f"{rule}: {rule}_json {_END}\n{json_rule(f'{rule}_json', shared | own)}"
    return f"{rule}[suffix={_END}]: {_text(own) if isinstance(own, dict) else _ANY_TEXT}"


def _text(schema: Json) -> str:
    choices: Any = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices and isinstance(choices, list):
        return " | ".join(as_json(choice if isinstance(choice, str) else as_json(choice)) for choice in choices)
    least, most = (limit if type(limit := schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    limits = [f"/(?s:.{{{least or 0},{most}}})/"]
    if isinstance(pattern := schema.get("pattern"), str):
        before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        bare = pattern.removeprefix("^").removesuffix("$")
        escaped = re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), bare)
        limits.append(f"/{before}(?:{escaped}){after}/")
    return " & ".join(limits)
