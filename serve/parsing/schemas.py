"""Rewrites a JSON schema, as pydantic, zod and schemars write it, into one that llguidance compiles."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice, permutations
from typing import Any

from luce.serve.chat.conversation import Json
from luce.serve.parsing.calls import grammar_error, json_rule
from luce.serve.parsing.patterns import FORMAT_PATTERNS, JSON_FORMATS, split_lookaheads, without_lookarounds
from luce.serve.parsing.values import as_list, resolve_ref

DEFINITIONS = "$defs"
_SCHEMA_MAPS = ("properties", "patternProperties")
_SUBSCHEMAS = ("additionalProperties", "items", "additionalItems", "prefixItems", "anyOf", "oneOf", "allOf")
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_SIZES = tuple(end + what for what in ("Length", "Items", "Properties") for end in ("min", "max"))
# If keywords conflict, the earlier one is kept. Any keyword that is not listed here or below is an annotation.
_KEYWORDS = ("type", "$ref", "const", "enum", *_SCHEMA_MAPS, "required", *_SUBSCHEMAS, "format", "pattern", *_SIZES)
_KEYWORDS += (*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf")
_UNSUPPORTED = (
    *("not", "if", "contains", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
)
# zod gives a float the bounds of its type, for which llguidance can build no regex.
_MAX_BOUND = 2**64
# pydantic starts a Decimal's pattern with this lookahead, which asks for a digit.
_HAS_DIGIT = "^(?!^[-+.]*$)"
# A grammar can enforce `uniqueItems` only by listing every valid array. Five values make 326 arrays.
_MAX_UNIQUE_ARRAYS = 326
# This bounds the work that a schema with many such arrays adds to its compilation.
_MAX_UNIQUE_ARRAYS_IN_ALL = 2048


@dataclass(frozen=True)
class Enforceable:
    """Each `$ref` in `schema` points into its `$defs`."""

    schema: Json
    # The keywords that had to be left out, so that a reply may violate them.
    dropped: tuple[str, ...] = ()
    # The keywords that are enforced only in part, or whose violation does no harm.
    relaxed: tuple[str, ...] = ()


def schema_error(schema: Json) -> str:
    return grammar_error(json_rule("start", schema))


def enforceable(schema: Json) -> Enforceable:
    """A keyword that cannot be compiled is left out by itself, so that the rest of the schema is still enforced."""
    result = _Rewriter(schema, checks_each=False).run()
    if schema_error(result.schema):
        result = _Rewriter(schema, checks_each=True).run()
    # llguidance also resolves references by `$id` and `$anchor`.
    return Enforceable(schema) if result.dropped == ("$ref",) and not schema_error(schema) else result


class _Rewriter:
    """With `checks_each`, every subschema is compiled by itself, which finds the keywords that fail."""

    def __init__(self, root: Json, *, checks_each: bool) -> None:
        self._root, self._checks_each = root, checks_each
        self._referenced: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._dropped: set[str] = set()
        self._relaxed: set[str] = set()
        self._listed_arrays = 0

    def run(self) -> Enforceable:
        root = self._rewritten(self._root)
        # The list grows during this loop. A chain of references therefore needs no recursion.
        definitions = {str(number): self._rewritten(target) for number, target in enumerate(self._referenced)}
        schema = (root if isinstance(root, dict) else {"enum": []}) | {DEFINITIONS: definitions}
        return Enforceable(schema, tuple(sorted(self._dropped)), tuple(sorted(self._relaxed)))

    def _rewritten(self, given: Any) -> Json | bool:
        if given is False or (isinstance(given, dict) and given.get("not") in ({}, True)):  # zod's `never`
            return False
        if not isinstance(given, dict):
            return {}
        given = self._without_property_names(given)
        self._dropped.update(key for key in _UNSUPPORTED if given.get(key) not in (None, True, {}))
        if given.get("uniqueItems") and given.get("maxItems") not in (0, 1):
            if self._listed_arrays < _MAX_UNIQUE_ARRAYS_IN_ALL and (arrays := self._unique_arrays(given)):
                self._listed_arrays += len(arrays)
                given = given | {"enum": arrays, "items": None}  # intersecting each array with `items` is slow
            else:  # a client that parses a set drops duplicates
                self._relaxed.add("uniqueItems")
        schema = {key: given[key] for key in _KEYWORDS if key in given and _constrains(key, given[key])}
        if "$ref" in schema:
            self._rename_reference(schema)
        patterns = self._take_patterns(schema)
        if self._checks_each:
            schema = self._compilable(schema)
        schema = _map_subschemas(schema, self._rewritten)
        if patterns:
            schema["allOf"] = [*as_list(schema.get("allOf")), *({"pattern": pattern} for pattern in patterns)]
        return schema

    def _unique_arrays(self, schema: Json) -> list[list[str]]:
        """Lists the valid arrays of an enum's strings. Returns none if there are too many, or the items are others."""
        values = self._enum_strings(schema.get("items"))
        if not values or schema.get("type") != "array" or {"enum", "prefixItems"} & schema.keys():
            return []
        shortest, longest = schema.get("minItems", 0), schema.get("maxItems", len(values))
        if not (isinstance(shortest, int) and isinstance(longest, int)):
            return []
        lengths = range(max(shortest, 0), min(longest, len(values)) + 1)
        every = chain.from_iterable(permutations(values, length) for length in lengths)
        arrays = list(map(list, islice(every, _MAX_UNIQUE_ARRAYS + 1)))
        return arrays if len(arrays) <= _MAX_UNIQUE_ARRAYS else []

    def _enum_strings(self, schema: Any) -> list[str]:
        """Returns none unless the schema is only an enum of strings."""
        if _keywords_of(schema) == {"$ref"}:
            schema = resolve_ref(schema["$ref"], self._root)
        values = as_list(schema["enum"]) if _keywords_of(schema) - {"type"} == {"enum"} else []
        return list(dict.fromkeys(values)) if all(isinstance(value, str) for value in values) else []

    def _rename_reference(self, schema: Json) -> None:
        target = resolve_ref(schema.pop("$ref"), self._root)
        if not isinstance(target, dict | bool):
            self._dropped.add("$ref")
            return
        number = self._numbers.setdefault(id(target), len(self._referenced))
        if number == len(self._referenced):
            self._referenced.append(target)
        schema["$ref"] = f"#/{DEFINITIONS}/{number}"

    def _take_patterns(self, schema: Json) -> list[str]:
        """Replaces a format that llguidance lacks, and a pattern with lookarounds, by the patterns that it returns."""
        name, patterns = str(schema.get("format")), []
        if name not in JSON_FORMATS and schema.pop("format", None) and name in FORMAT_PATTERNS:
            patterns.append(FORMAT_PATTERNS[name])
        pattern = schema.get("pattern")
        if not isinstance(pattern, str) or without_lookarounds(pattern) == pattern:
            return patterns
        del schema["pattern"]
        if is_decimal := pattern.startswith(_HAS_DIGIT):
            pattern, patterns = "^" + pattern.removeprefix(_HAS_DIGIT), [*patterns, "[0-9]"]
        for exact in split_lookaheads(pattern):
            wider = without_lookarounds(exact)
            compiles = not schema_error({"pattern": wider})
            patterns += [wider] if compiles else []
            if wider != exact or not compiles:
                # zod's lookarounds only spell out a format, which is enforced too.
                (self._relaxed if name in FORMAT_PATTERNS or is_decimal else self._dropped).add("pattern")
        return patterns

    def _without_property_names(self, schema: Json) -> Json:
        """Turns `propertyNames`, which describes the keys of a map, into `properties` or `patternProperties`."""
        names = schema.get("propertyNames")
        if isinstance(names, dict) and isinstance(target := resolve_ref(names.get("$ref"), self._root), dict):
            names = target | {key: value for key, value in names.items() if key != "$ref"}
        if not isinstance(names, dict):
            return schema
        rest = {key: value for key, value in schema.items() if key != "propertyNames"}
        limits = {key: names[key] for key in (*_KEYWORDS, *_UNSUPPORTED) if key in names and key != "type"}
        if name_format := FORMAT_PATTERNS.get(str(limits.pop("format", None))):
            limits.setdefault("pattern", name_format)
        if not limits:
            return rest
        if any(schema.get(key) for key in _SCHEMA_MAPS):
            return schema
        values, closed = schema.get("additionalProperties", True), rest | {"additionalProperties": False}
        if limits.keys() in ({"enum"}, {"const"}):
            return closed | {"properties": dict.fromkeys(map(str, as_list(*limits.values())), values)}
        if limits.keys() <= {"minLength", "maxLength"}:
            limits = {"pattern": f"^.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$"}
        if limits.keys() == {"pattern"}:
            return closed | {"patternProperties": {str(limits["pattern"]): values}}
        return schema

    def _compilable(self, schema: Json) -> Json:
        def compiles(candidate: Json) -> bool:
            own = {key: value for key, value in candidate.items() if key != "$ref"}
            return not schema_error(_map_subschemas(own, lambda each: each is not False))

        if compiles(schema):
            return schema
        kept: Json = {}
        for key, value in schema.items():
            if compiles(kept | {key: value}):
                kept[key] = value
            else:
                self._dropped.add(key)
        if any(key in schema and key not in kept for key in _SCHEMA_MAPS):
            kept.pop("additionalProperties", None)  # it would apply to the keys that were left out
        return kept


def _keywords_of(schema: Any) -> set[str]:
    return schema.keys() & {*_KEYWORDS, *_UNSUPPORTED} if isinstance(schema, dict) else set()


def _constrains(key: str, value: Any) -> bool:
    if isinstance(value, int | float) and key in (*_LOWER_BOUNDS, *_UPPER_BOUNDS):
        return value >= -_MAX_BOUND if key in _LOWER_BOUNDS else value <= _MAX_BOUND
    return value is not None or key == "const"


def _map_subschemas(schema: Json, change: Callable[[Any], Any]) -> Json:
    changed = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            changed[key] = {name: change(each) for name, each in value.items()}
        elif key in _SUBSCHEMAS:
            changed[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return changed
