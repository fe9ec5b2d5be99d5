"""The grammar of the tool calls that xml_calls.py parses."""

import re

from luce.serve.chat.conversation import Json
from luce.serve.chat.json_text import as_json
from luce.serve.parsing.calls import FORBIDDEN_IN_NAMES, LarkRules
from luce.serve.parsing.patterns import ANY_TEXT, quoted_regex
from luce.serve.parsing.tags import Tags
from luce.serve.parsing.values import NULLS, parameter_types
from luce.serve.parsing.variants import Variants, json_type, text_terminal

_ANY_KEY = r'/[^<>"\\\n]+/'
_DEFINITIONS = ("$defs", "definitions")
# The parser gives text that starts in one of these ways the other type, if the parameter may have that type.
_LOOKS_LIKE = {
    "number": r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?(?:\s*|[\n<](?s:.*))",
    "boolean": r"(?:[tT]rue|[fF]alse)(?:\s*|[\n<](?s:.*))",
    "array": r'\[[\s"\[\]{0-9tfn-](?s:.*)',
    "object": r'\{[\s"}](?s:.*)',
}


def xml_rules(tags: Tags, rule: str, name: str, schema: Json | None) -> str:
    parameters = _Parameters(tags, rule, schema or {})
    bodies = " | ".join(parameters.sequence(each) for each in parameters.objects)
    return "\n".join([f"{rule}: {as_json(tags.head(name))} ({bodies})", *parameters.rules.lines])


class _Parameters:
    """Compiles a JSON schema to Lark. Each method returns an expression, and appends the rules that it needs."""

    def __init__(self, tags: Tags, prefix: str, root: Json) -> None:
        self._tags, self._root, self._variants = tags, root, Variants(root)
        self.objects = self._variants.objects()
        self.rules = LarkRules(prefix)
        # The parser ends a value at its closing tag if markup follows, so a string must not contain that.
        markup = "|".join(map(re.escape, tags.after_a_value))
        self._no_markup = "~" + quoted_regex(rf"{ANY_TEXT}{re.escape(tags.value_ends[-1])}\s*(?:{markup}){ANY_TEXT}")

    def sequence(self, variant: Json) -> str:
        """Required parameters come in the schema's order, and optional ones anywhere among them."""
        tags, mandatory, optional = self._tags, list[str](), list[str]()
        for key, schema in self._variants.members(variant).items():
            if not set(key) & set(FORBIDDEN_IN_NAMES):
                parameter = f"{as_json(tags.parameter(key))} {self._value(schema, parameter_types(self._root, key))}"
                (mandatory if key in variant.get("required", ()) else optional).append(parameter)
        is_map = "properties" not in variant or variant.get("additionalProperties", False) is not False
        if not mandatory and not optional and is_map:
            before, after = as_json(tags.before_key), as_json(tags.after_key + tags.before_value)
            for key, schema in self._variants.free_keys(variant, _ANY_KEY):
                value = self._value(schema, parameter_types(self._root, ""))
                optional.append(f"{before} {self.rules.terminal(key)} {after} {value}")
        gap = f" {self.rules.rule(' | '.join(optional))}* " if optional else " "
        return gap.join(['""', *mandatory, as_json(tags.last + tags.closer)])

    def _value(self, schema: object, parsed_types: frozenset[str]) -> str:
        """A string is written without quotes, and any other value as JSON."""
        variants, end = self._variants.of(schema), self._tags.after_value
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
            shared = {name: self._root[name] for name in _DEFINITIONS if name in self._root}
            typed = shared | {"type": sorted(others or {"null"}), "allOf": [schema or {}]}
            choices.append(f"{self.rules.json(typed)} {as_json(end)}")
        return f"({' | '.join(choices)})"
