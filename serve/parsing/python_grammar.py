"""The grammar of the tool calls that python_calls.py parses. Values are JSON, or Python's True, False and None."""

from typing import Any

from luce.serve.chat.conversation import Json
from luce.serve.chat.json_text import as_json
from luce.serve.parsing.calls import LarkRules
from luce.serve.parsing.variants import Variants, is_map

# The name of a tool or of a parameter cannot contain these.
DELIMITERS = "()[],= "
_ANY_KEY = r"/[A-Za-z_][0-9A-Za-z_.-]*/"
_SEPARATOR = '", "'
_CONSTANTS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}


def python_rules(rule: str, name: str, schema: Json | None) -> str:
    """Arguments come in the schema's order."""
    variants, rules = Variants(schema or {}), LarkRules(rule)

    def value(of: Any) -> str:
        constants = [each for variant in variants.of(of) for each in _constants(variant)]
        choices = [rules.json(variants.definitions() | {"allOf": [of or {}]}), *(f'"{each}"' for each in constants)]
        return f"({' | '.join(choices)})"

    def arguments(variant: Json) -> str:
        members = [
            (f"{as_json(key + '=')} {value(of)}", key in variant.get("required", ()))
            for key, of in variants.members(variant).items()
            if key and not set(key) & set(f'{DELIMITERS}"')
        ]
        if members or not is_map(variant) or not (keys := variants.free_keys(variant, _ANY_KEY)):
            return rules.members(members, _SEPARATOR)
        member = rules.rule(" | ".join(f'{rules.terminal(key)} "=" {value(of)}' for key, of in keys))
        return f"({member} ({_SEPARATOR} {member})*)?"

    choices = " | ".join(map(arguments, variants.objects()))
    return "\n".join([f'{rule}: {as_json(name + "(")} ({choices}) ")"', *rules.lines])


def _constants(variant: Json) -> list[bool | None]:
    return [each for each in _CONSTANTS.get(variant["type"], ()) if each in variant.get("enum", [each])]
