"""Refuses at once a schema that would only run into `serve.schema_seconds`."""

from typing import Any

from luce.serve.chat.conversation import Json
from luce.serve.http.errors import ApiError

# llguidance's time grows with about the fourth power of their number. 200 take over a second.
MAX_PATTERN_PROPERTIES = 256


def check_schema_size(schema: Json, param: str) -> None:
    waiting: list[Any] = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, dict):
            waiting += part.values()
            if isinstance(patterns := part.get("patternProperties"), dict) and len(patterns) > MAX_PATTERN_PROPERTIES:
                message = f"{param}: an object of the schema has over {MAX_PATTERN_PROPERTIES} patternProperties"
                raise ApiError(f"{message}; merge them", param=param, code="limit_exceeded")
