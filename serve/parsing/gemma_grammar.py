"""The grammar of the tool calls that gemma_calls.py parses."""

import re
from typing import Any

from luce.serve.chat.conversation import Json
from luce.serve.chat.json_text import as_json
from luce.serve.parsing.calls import LarkRules
from luce.serve.parsing.patterns import ANY_TEXT
from luce.serve.parsing.values import NULLS
from luce.serve.parsing.variants import Variants, text_terminal

OPEN, CLOSE, CALL, QUOTE = "<|tool_call>", "<tool_call|>", "call:", '<|"|>'
_SCALAR_KEYWORDS = ("type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# The parser strips the white space around a key.
_ANY_KEY = r"/[^:,{}\[\]<\s]([^:,{}\[\]<\n]*[^:,{}\[\]<\s])?/"
_NO_QUOTE = f"~/{ANY_TEXT}{re.escape(QUOTE)}{ANY_TEXT}/"


def gemma_rules(rule: str, name: str, schema: Json | None) -> str:
    """An object's keys come in alphabetical order, as the template renders them."""
    values = _Values(rule, schema or {})
    arguments = " | ".join(map(values.of_variant, values.variants.objects()))
    return "\n".join([f"{rule}: {as_json(OPEN + CALL + name)} ({arguments}) {as_json(CLOSE)}", *values.rules.lines])


class _Values:
    """Compiles a JSON schema to Lark. Each method returns an expression, and appends the rules that it needs."""

    def __init__(self, prefix: str, root: Json) -> None:
        self._prefix, self.variants, self.rules = prefix, Variants(root), LarkRules(prefix)
        self._anything: Json = {}
        self._known: dict[int, str] = {}

    def of(self, schema: Any) -> str:
        schema = schema if schema and isinstance(schema, dict) else self._anything
        if id(schema) not in self._known:
            # The rule is named before it is compiled, because a schema may reference itself.
            name = self._known[id(schema)] = f"{self._prefix}_value{len(self._known)}"
            variants = self.variants.of(schema)
            choices = [self.of_variant(variant) for variant in variants if variant["type"] != "string"]
            if strings := [variant for variant in variants if variant["type"] == "string"]:
                choices.append(f"{as_json(QUOTE)} {self.rules.text(text_terminal(strings, _NO_QUOTE), QUOTE)}")
            self.rules.lines.append(f"{name}: {' | '.join(choices)}")
        return self._known[id(schema)]

    def of_variant(self, variant: Json) -> str:
        if variant["type"] == "null":
            return " | ".join(map(as_json, NULLS))
        if variant["type"] not in ("array", "object"):
            return self.rules.json({key: variant[key] for key in _SCALAR_KEYWORDS if key in variant})
        if "enum" in variant:
            return " | ".join(as_json(_literal(value)) for value in variant["enum"])
        if variant["type"] == "array":
            return f'"[" {self._items(variant)} "]"'
        return f'"{{" {self._members(variant)} "}}"'

    def _items(self, variant: Json) -> str:
        minimum, maximum = variant.get("minItems", 0), variant.get("maxItems")
        leading = variant.get("prefixItems", [])[:maximum]
        item = self.of(variant.get("items")) if self.variants.of(variant.get("items")) else None
        if not leading:
            return _separated(item, minimum, maximum)
        rest = _repeated(item, minimum - len(leading), None if maximum is None else maximum - len(leading))
        for index in reversed(range(len(leading))):
            comma = '","' if index else ""
            rest = self.rules.rule(f"({comma} {self.of(leading[index])} {rest}){'' if index < minimum else '?'}")
        return rest

    def _members(self, variant: Json) -> str:
        if not (members := self.variants.members(variant)):
            keys = self.variants.free_keys(variant, _ANY_KEY)
            member = " | ".join(f'{self.rules.terminal(key)} ":" {self.of(schema)}' for key, schema in keys)
            sizes = variant.get("minProperties", 0), variant.get("maxProperties")
            return _separated(self.rules.rule(member) if keys else None, *sizes)
        required, keys_in_order = variant.get("required", ()), sorted(members, key=str.lower)
        pairs = [(f"{as_json(key + ':')} {self.of(members[key])}", key in required) for key in keys_in_order]
        return self.rules.members(pairs, '","')


def _separated(item: str | None, minimum: int, maximum: int | None) -> str:
    if item is None or maximum == 0:
        return '""'
    rest = _repeated(item, minimum - 1, None if maximum is None else maximum - 1)
    return f"({item} {rest}){'' if minimum else '?'}"


def _repeated(item: str | None, minimum: int, maximum: int | None) -> str:
    """Each item has a comma before it."""
    return '""' if item is None or maximum == 0 else f'("," {item}){{{max(0, minimum)},{maximum or ""}}}'


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else as_json(value)
