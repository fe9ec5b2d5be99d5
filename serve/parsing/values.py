"""Converts an untyped argument to the type in its tool's JSON schema. A client's schema may be malformed."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

from luce.serve.chat.conversation import Json
from luce.serve.chat.json_text import as_json

NULLS = ("null", "None")
# The keys under which a schema keeps the targets of its references.
DEFINITION_KEYS = ("$defs", "definitions")
# Templates print past calls with Python's str(), so models have learnt Python's literals.
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}
JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def parameter_types(schema: Json, name: str) -> frozenset[str]:
    """Returns the JSON types that a parameter may have, or no types if unknown. "integer" counts as "number"."""
    objects = list(_branches([schema], schema))
    described = [found for part in objects if (found := _as_dict(part.get("properties")).get(name)) is not None]
    if not described:
        described = [part.get("additionalProperties") for part in objects]
        described += [value for part in objects for value in _as_dict(part.get("patternProperties")).values()]
    types: set[str] = set()
    for part in _branches(described, schema):
        declared = as_list(part.get("type"))
        types.update("number" if kind == "integer" else kind for kind in declared if isinstance(kind, str))
        examples = [*as_list(part.get("enum")), *([part["const"]] if "const" in part else [])]
        types.update(JSON_TYPES[type(example)] for example in examples)
        if part.get("nullable") is True:
            types.add("null")
    return frozenset(types)


def typed_json(text: str, types: frozenset[str]) -> str:
    """Returns the value as JSON. A value that fits no other allowed type stays a string, for the client to validate."""
    literal = _FROM_PYTHON.get(text.strip(), text.strip())
    try:
        kind = JSON_TYPES[type(from_json(literal, allow_inf_nan=False))]
    except ValueError:
        return as_json(text)
    return literal if kind != "string" and (kind in types or "string" not in types) else as_json(text)


def _branches(schemas: list[Any], root: Json) -> Iterator[Json]:
    """Yields the schemas and every schema that they combine or reference. Each is yielded once, even in a cycle."""
    waiting, seen = list(schemas), set()
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting.append(resolve_ref(schema.get("$ref"), root))
            waiting += [branch for key in ("anyOf", "oneOf", "allOf") for branch in as_list(schema.get(key))]


def resolve_ref(reference: object, root: Json) -> Any:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = found[int(step)] if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(found) else None
        else:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}
