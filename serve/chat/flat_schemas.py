"""Flattens a tool's schema for a template that prints only each property's type, description and string enum.

Gemma 4's and gpt-oss's templates are such. They would show a property behind `$ref` or `anyOf` with no type.
The result is only for the model to read: parsing and grammars use the client's schema.
"""

from collections.abc import Iterable
from typing import Any

from luce.serve.chat.conversation import Json
from luce.serve.chat.json_text import as_json
from luce.serve.parsing.values import DEFINITION_KEYS, as_list, resolve_ref

# A few references can describe a huge tree. Beyond these limits, and inside itself, a reference shows only its type.
_MAX_DEPTH, _MAX_NODES = 16, 2000
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def flattened(schema: Json) -> Json:
    return {"type": "object"} | _Flattener(schema).flatten(schema, ())


class _Flattener:
    def __init__(self, root: Json) -> None:
        self._root, self._nodes = root, 0

    def flatten(self, schema: Any, enclosing: tuple[int, ...]) -> Json:
        """`enclosing` holds the ids of the schemas that this one lies in."""
        if not isinstance(schema, dict):
            return {}
        self._nodes += 1
        inside = (*enclosing, id(schema))
        parts = [self.flatten(part, inside) for part in as_list(schema.get("allOf"))]
        if isinstance(target := resolve_ref(schema.get("$ref"), self._root), dict):
            is_cut = id(target) in inside or len(inside) > _MAX_DEPTH or self._nodes > _MAX_NODES
            parts.append({"type": target.get("type", "object")} if is_cut else self.flatten(target, inside))
        own = self._own_keywords(schema, inside)
        if isinstance(types := own.get("type"), list):
            parts.append(_union([{"type": kind} for kind in own.pop("type")] if types else [{}]))
        if branches := as_list(schema.get("anyOf")) or as_list(schema.get("oneOf")):
            parts.append(_union([self.flatten(branch, inside) for branch in branches]))
        flat = _intersection([own, *parts]) if parts else own
        if flat.get("enum") and not isinstance(flat.get("default", ""), str):
            return flat | {"default": as_json(flat["default"])}  # gpt-oss's template concatenates an enum's default
        return flat

    def _own_keywords(self, schema: Json, inside: tuple[int, ...]) -> Json:
        own = {key: value for key, value in schema.items() if key not in (*_COMBINERS, *DEFINITION_KEYS)}
        if isinstance(properties := own.pop("properties", None), dict):
            own["properties"] = {name: self.flatten(value, inside) for name, value in properties.items()}
        elif "object" in as_list(own.get("type")):
            own["properties"] = {}  # otherwise Gemma's template lists the schema's keywords as properties
        if isinstance(own.get("items"), dict):
            own["items"] = self.flatten(own["items"], inside)
        if isinstance(values := own.get("additionalProperties"), dict) and values:
            own["additionalProperties"] = self.flatten(values, inside)
            own = _described(own, f"Each value: {as_json(own['additionalProperties'])}")
        if "const" in own:
            own["enum"] = [own.pop("const")]
        if choices := as_list(own.get("enum")):
            if None in choices:
                own |= {"enum": [choice for choice in choices if choice is not None], "nullable": True}
            own.setdefault("type", _TYPES.get(type(next(iter(as_list(own["enum"])), None)), "null"))
            if not all(isinstance(choice, str) for choice in as_list(own["enum"])):
                own = _described(own, f"One of: {as_json(choices)}")
        return own


def _intersection(parts: list[Json]) -> Json:
    """An earlier part's keyword wins, except that descriptions, properties and required names are all kept."""
    result = {key: value for part in reversed(parts) for key, value in part.items()}
    if descriptions := _unique(part["description"] for part in parts if part.get("description")):
        result["description"] = " ".join(map(str, descriptions))
    if "properties" in result:
        result["properties"] = {
            name: _intersection(each) if each[1:] else each[0] for name, each in _by_property(parts).items()
        }
    if "required" in result:
        result["required"] = _unique(name for part in parts for name in as_list(part.get("required")))
    return result


def _union(branches: list[Json]) -> Json:
    present = _unique(branch for branch in branches if branch.get("type") != "null") or branches[:1]
    nullable = any(branch.get("type") == "null" or branch.get("nullable") for branch in branches)
    types = _unique(branch.get("type", "any") for branch in present)
    result: Json = {"type": " or ".join(map(str, types))}
    if len(present) == 1:
        result = present[0]
    elif types == ["string"] and all("enum" in branch for branch in present):
        result["enum"] = _unique(choice for branch in present for choice in as_list(branch["enum"]))
        notes = (f"{as_json(each['enum'])}: {each['description']}" for each in present if each.get("description"))
        result = _described(result, " ".join(notes))
    elif types == ["object"]:
        required = [as_list(branch.get("required")) for branch in present]
        result["properties"] = {name: _union(each) for name, each in _by_property(present).items()}
        result["required"] = [name for name in required[0] if all(name in names for names in required)]
        shapes = [list(branch.get("properties", ())) for branch in present]
        result = _described(result, f"It has one of these sets of properties: {as_json(shapes)}")
    elif any(branch.keys() - {"type"} for branch in present):
        result = _described(result, f"One of: {as_json(present)}")
    return result | {"nullable": True} if nullable else result


def _by_property(schemas: Iterable[Json]) -> dict[str, list[Json]]:
    found: dict[str, list[Json]] = {}
    for schema in schemas:
        for name, value in schema.get("properties", {}).items():
            found.setdefault(name, []).append(value)
    return found


def _described(schema: Json, note: str) -> Json:
    return schema | {"description": f"{schema.get('description', '')} {note}".strip()} if note else schema


def _unique(values: Iterable[Any]) -> list[Any]:
    return list({as_json(value): value for value in values}.values())
