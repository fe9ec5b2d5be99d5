"""The names by which requests choose a model."""

from contextlib import suppress

from pydantic import BaseModel, ValidationError

from luce.serve.http.transport import repair_json


class _Named(BaseModel):
    model: str | None = None


def name_key(name: str) -> str:
    """Two names with the same key refer to the same model."""
    return name.strip().lower().removesuffix(":latest")


def requested_name(_: object = None, *, data: bytes) -> str | None:
    """Returns a request's `model`. A malformed body has none, and its dialect reports what is wrong with it.

    The first parameter lets a worker run this function as a job.
    """
    with suppress(ValidationError):
        return _Named.model_validate_json(repair_json(data)).model
    return None
