"""The grammar of the tool calls that xml_calls.py parses."""

import re
from collections.abc import Iterable

from luce.serve.chat.conversation import Json
from luce.serve.chat.json_text import as_json
from luce.serve.parsing.calls import FORBIDDEN_IN_NAMES, LarkRules, lark_literal
from luce.serve.parsing.patterns import ANY_TEXT, quoted_regex
from luce.serve.parsing.tags import Tags
from luce.serve.parsing.values import NULLS, parameter_types
from luce.serve.parsing.variants import Variants, is_map, json_type, text_terminal

_ANY_KEY = r'/[^<>"\\\n]+/'
# The parser gives text that starts in one of these ways the other type, if the parameter may have that type.
_LOOKS_LIKE = {
    "number": r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?(?:\s*|[\n<](?s:.*))",
    "boolean": r"(?:[tT]rue|[fF]alse)(?:\s*|[\n<](?s:.*))",
    "array": r'\[[\s"\[\]{0-9tfn-](?s:.*)',
    "object": r'\{[\s"}](?s:.*)',
}


def xml_rules(tags: Tags, rule: str, name: str, schema: Json | None) -> str:
    return XmlParameters(tags, rule, schema or {}).call_rules(name)


class XmlParameters:
    """Compiles a JSON schema to Lark. Each method returns an expression, and appends the rules that it needs."""

    def __init__(self, tags: Tags, rule: str, root: Json) -> None:
        self.tags, self._root, self.variants = tags, root, Variants(root)
        self._rule, self.rules = rule, LarkRules(rule)
        # The parser ends a value at its closing tag if markup follows, so a string must not contain that.
        markup = "|".join(map(re.escape, tags.after_a_value))
        self._no_markup = "~" + quoted_regex(rf"{ANY_TEXT}{re.escape(tags.value_ends[-1])}\s*(?:{markup}){ANY_TEXT}")

    def call_rules(self, name: str) -> str:
        """Returns all the rules for a call of the named tool."""
        bodies = " | ".join(self.sequence(each) for each in self.variants.objects())
        return "\n".join([f"{self._rule}: {self.literal(self.tags.head(name))} ({bodies})", *self.rules.lines])

    def literal(self, markup: str) -> str:
        return lark_literal(markup, self.tags.control_tags)

    def json(self, schema: object, types: Iterable[str]) -> str:
        """Matches the schema's values of these types, as JSON."""
        return self.rules.json(self.variants.definitions() | {"type": sorted(types), "allOf": [schema or {}]})

    def sequence(self, variant: Json) -> str:
        """Required parameters come in the schema's order, and optional ones anywhere among them."""
        tags, mandatory, optional = self.tags, list[str](), list[str]()
        for key, schema in self.variants.members(variant).items():
            if not set(key) & set(FORBIDDEN_IN_NAMES):
                value = self.value(schema, parameter_types(self._root, key))
                parameter = f"{self.literal(tags.parameter(key))} {value}"
                (mandatory if key in variant.get("required", ()) else optional).append(parameter)
        if not mandatory and not optional and is_map(variant):
            before, after = self.literal(tags.before_key), self.literal(tags.after_key + tags.before_value)
            for key, schema in self.variants.free_keys(variant, _ANY_KEY):
                value = self.value(schema, parameter_types(self._root, ""))
                optional.append(f"{before} {self.rules.terminal(key)} {after} {value}")
        gap = f" {self.rules.rule(' | '.join(optional))}* " if optional else " "
        return gap.join(['""', *mandatory, self.literal(tags.last + tags.closer)])

    def value(self, schema: object, parsed_types: frozenset[str]) -> str:
        """A string is written without quotes, and any other value as JSON."""
        variants, end = self.variants.of(schema), self.tags.after_value
        strings = [variant for variant in variants if variant["type"] == "string"]
        others = {json_type(variant) for variant in variants} - {"string"}
        if not parsed_types:  # the schema allows any value
            others = set()
        choices = []
        if strings:
            lookalikes = [f"~/\\s*{regex}/" for kind, regex in _LOOKS_LIKE.items() if kind in parsed_types]
            texts = [text_terminal(strings, self._no_markup, *lookalikes), *map(as_json, NULLS * ("null" in others))]
            choices.append(self.rules.text(" | ".join(texts), end))
            others.discard("null")
        if others or not strings:
            choices.append(f"{self.json(schema, others or ['null'])} {as_json(end)}")
        return f"({' | '.join(choices)})"
