"""API errors, in a form that each dialect can serialize in its own format."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from luce.engine.ipc.process import EngineDown
from luce.errors import LuceError

# pydantic names a union's branch in an error's location by its type, such as `list[Part]`.
_TYPE_NAME = re.compile(r"str|bool|float|constrained-str|Source|[A-Z]\w+Tool|.*\[.*")


class ApiError(LuceError):
    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers


class ContextOverflow(ApiError):
    """Agents recognise this wording and code, and respond by compacting their history."""

    def __init__(self, prompt_tokens: int, context: int) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens, which leaves no room for a reply to a prompt "
            f"of {prompt_tokens} tokens; shorten the prompt, or raise kv.context if the model allows it.",
            code="context_length_exceeded",
        )
        self.prompt_tokens, self.context = prompt_tokens, context

    def __reduce__(self) -> tuple[Any, ...]:
        return ContextOverflow, (self.prompt_tokens, self.context)


def unsupported(param: str, why: str = "luce does not support this; leave it out") -> ApiError:
    return ApiError(f"{param}: {why}", param=param, code="unsupported_parameter")


def busy(why: str) -> ApiError:
    return ApiError(f"{why}; try again shortly", status=429, code="rate_limit_exceeded", headers={"Retry-After": "2"})


def internal_error() -> ApiError:
    return ApiError("luce failed; the server's log has the traceback", status=500)


def as_api_error(error: LuceError) -> ApiError:
    """Clients retry a 5xx, so an error in the request must never produce a 5xx."""
    if isinstance(error, EngineDown):
        return ApiError(str(error), status=503, code="engine_unavailable", headers={"Retry-After": "2"})
    return error if isinstance(error, ApiError) else ApiError(str(error))


def invalid_body(error: ValidationError) -> ApiError:
    """Reports the most deeply nested error. Among a union's failed branches, that is the branch the client meant."""
    detail = max(error.errors(include_input=False), key=lambda detail: len(detail["loc"]))
    steps = [step for step in detail["loc"] if not _TYPE_NAME.fullmatch(str(step))]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    return ApiError(f"{param or 'request body'}: {detail['msg']}", param=param or None)
