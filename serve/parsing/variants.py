"""Expands a schema's references and combinators, for the call formats whose values are not JSON."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from luce.errors import LuceError
from luce.serve.chat.content import log_once
from luce.serve.chat.conversation import Json
from luce.serve.chat.json_text import as_json
from luce.serve.parsing.calls import grammar_error
from luce.serve.parsing.patterns import ANY_TEXT, FORMAT_PATTERNS, lark_regex
from luce.serve.parsing.values import DEFINITION_KEYS, JSON_TYPES, as_list, resolve_ref

MAX_VARIANTS = 4096
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_EVERY_TYPE = ("string", "array", "object", "number", "boolean", "null")


class Variants:
    """A variant is a schema with one `type`, and with no reference or combinator at its top level.

    Its `const` has become an `enum`, and its `pattern` and `format` are in a list under `patterns`.
    """

    def __init__(self, root: Json) -> None:
        self._root = root
        # Each entry holds its schema, so that the id is not reused.
        self._known: dict[int, tuple[Any, list[Json]]] = {}

    def of(self, schema: Any) -> list[Json]:
        """Returns the variants whose union is the schema. There are none if no value satisfies it."""
        if not isinstance(schema, dict):
            return [] if schema is False else _own_variants({})
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, []  # a schema that is only a reference to itself allows nothing
            factors = [_own_variants(schema), *map(self.of, as_list(schema.get("allOf")))]
            factors += [self.of(resolve_ref(schema["$ref"], self._root))] if "$ref" in schema else []
            for key in schema.keys() & {"anyOf", "oneOf"}:
                factors.append([variant for branch in as_list(schema[key]) for variant in self.of(branch)])
            self._known[id(schema)] = schema, reduce(_intersection, factors)
        return self._known[id(schema)][1]

    def objects(self) -> list[Json]:
        """Returns the variants of the root that can be a call's arguments."""
        if objects := [variant for variant in self.of(self._root) if variant["type"] == "object"]:
            return objects
        raise LuceError("the schema allows no object")

    def definitions(self) -> Json:
        """Returns the root's definitions, which a part of the schema needs if it is compiled alone."""
        return {key: self._root[key] for key in DEFINITION_KEYS if key in self._root}

    def members(self, variant: Json) -> dict[str, Any]:
        """Returns the schemas of an object's declared and required keys, without those that no value satisfies."""
        required = {key: variant.get("additionalProperties") for key in variant.get("required", ())}
        declared = variant.get("properties", {})
        members = declared | {key: schema for key, schema in required.items() if key not in declared}
        return {key: schema for key, schema in members.items() if self.of(schema)}

    def free_keys(self, variant: Json, any_key: str) -> list[tuple[str, Any]]:
        """Returns the Lark terminal for each kind of key in a map, with the schema of its values."""
        patterns = variant.get("patternProperties", {})
        keys = [(f"{any_key} & {lark_regex(pattern)}", schema) for pattern, schema in patterns.items()]
        keys = keys or [(any_key, variant.get("additionalProperties"))]
        return [(key, schema) for key, schema in keys if self.of(schema)]


def is_map(variant: Json) -> bool:
    """Says whether an object may have keys that it does not declare."""
    return "properties" not in variant or variant.get("additionalProperties", False) is not False


def text_terminal(strings: Sequence[Json], *limits: str) -> str:
    """Returns a Lark terminal for the unquoted text of string variants. `limits` apply unless there is an `enum`."""
    return " | ".join(f"({_text_of(variant, limits)})" for variant in strings)


def _text_of(variant: Json, limits: Sequence[str]) -> str:
    if "enum" in variant:
        return " | ".join(map(as_json, variant["enum"]))
    regexes = [f"/{ANY_TEXT}/"]
    if variant.keys() & {"minLength", "maxLength"}:
        regexes = [f"/(?s:.{{{int(variant.get('minLength', 0))},{variant.get('maxLength', '')}}})/"]
    for pattern in variant.get("patterns", ()):
        if grammar_error(f"start: {lark_regex(pattern)}"):
            log_once("A tool's pattern {} is not enforced.", pattern)
        else:
            regexes.append(lark_regex(pattern))
    return " & ".join([*regexes, *limits])


def _own_variants(schema: Json) -> list[Json]:
    own = {key: value for key, value in schema.items() if key not in (*_COMBINATORS, "const", "pattern", "format")}
    own["patterns"] = list(filter(None, (schema.get("pattern"), FORMAT_PATTERNS.get(str(schema.get("format"))))))
    if isinstance(own.get("items"), list):  # this is draft 7's spelling of a tuple
        own["prefixItems"], own["items"] = own["items"], own.pop("additionalItems", {})
    variants = [own | {"type": kind} for kind in as_list(schema.get("type")) or _EVERY_TYPE]
    if (values := [schema["const"]] if "const" in schema else schema.get("enum")) is None:
        return variants
    by_type: dict[str, list[Any]] = {}
    for value in values:
        by_type.setdefault(JSON_TYPES[type(value)], []).append(value)
    return [variant | {"enum": by_type[kind]} for variant in variants if (kind := json_type(variant)) in by_type]


def json_type(variant: Json) -> str:
    return "number" if variant["type"] == "integer" else str(variant["type"])


def _intersection(first: list[Json], second: list[Json]) -> list[Json]:
    pairs = [(one, other) for one in first for other in second if json_type(one) == json_type(other)]
    if len(pairs) > MAX_VARIANTS:
        raise LuceError(f"a value has more than {MAX_VARIANTS} variants")
    return [merged for one, other in pairs if (merged := _merged(one, other)).get("enum") != []]


def _merged(one: Json, other: Json) -> Json:
    merged = other | one
    for key in one.keys() & other.keys():
        if key == "type":
            merged[key] = min(one[key], other[key])  # "integer" sorts before "number"
        elif key == "enum":
            merged[key] = [value for value in one[key] if value in other[key]]
        elif key in ("required", "patterns"):
            merged[key] = list(dict.fromkeys([*one[key], *other[key]]))
        elif key in ("properties", "patternProperties"):
            merged[key] = {name: _both(one[key].get(name), other[key].get(name)) for name in one[key] | other[key]}
        elif key in ("items", "additionalProperties"):
            merged[key] = _both(one[key], other[key])
        elif key.startswith(("min", "exclusiveMin")):
            merged[key] = max(one[key], other[key])
        elif key.startswith(("max", "exclusiveMax")):
            merged[key] = min(one[key], other[key])
    return merged


def _both(one: Any, other: Any) -> Any:
    return other if one is None or one is other else one if other is None else {"allOf": [one, other]}
