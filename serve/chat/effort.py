"""Turns a request's reasoning effort into a token budget, and into a value that the chat template accepts."""

from collections.abc import Sequence
from dataclasses import asdict

from luce.conf.schema.model import EffortConfig
from luce.serve.chat.conversation import Thinking

# The template variable that takes the effort.
EFFORT_VARIABLE = "reasoning_effort"
# These ascend.
EFFORTS = tuple(asdict(EffortConfig()))


def budget_of(requested: Thinking, budgets: EffortConfig) -> int | None:
    if requested.budget is None and requested.effort is not None:
        budget: int = getattr(budgets, _known(requested.effort))
        return budget
    return requested.budget


def template_effort(requested: Thinking, accepted: Sequence[str], budgets: EffortConfig) -> str | None:
    """Returns None if the template takes no effort, or if the request leaves the effort to the template."""
    if not accepted:
        return None
    if requested.effort is not None:
        wanted = EFFORTS.index(_known(requested.effort))
        # Of two that are equally near, the higher wins, so that `high` still differs from `medium`.
        return min(reversed(accepted), key=lambda effort: abs(EFFORTS.index(effort) - wanted))
    if requested.budget is not None:
        return next((each for each in reversed(accepted) if getattr(budgets, each) <= requested.budget), accepted[0])
    return None


def _known(effort: str) -> str:
    return name if (name := effort.replace("-", "")) in EFFORTS else "high"
