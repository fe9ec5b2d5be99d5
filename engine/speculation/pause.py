"""When a drafter that is slower than plain decoding is paused, and when it is tried again."""

import math

# A pause lasts this many steps times the drafter's relative loss, and one trial step follows it.
# That keeps the cost of the trials near 1% however poor the drafter is.
PAUSE_STEPS_PER_LOSS = 200
MAX_PAUSE_STEPS = 128
# During a pause, a CPU plans only one step in this many, unless the last one found something to verify.
# A pass evicts the interpreter from the CPU's caches, so planning and lookup cost 2% of a small model's step.
PLANNING_PERIOD = 8
# The limits and the first value of the savings, in plain steps.
MIN_SAVINGS, FIRST_SAVINGS, MAX_SAVINGS = -2.0, 4.0, 16.0
# Each paused step adds this to the savings, so it is the share of the time that a losing drafter may waste.
REFILL_PER_STEP = 0.0075
# A step's measured time leaves out its planning, and a plain step's includes the drafter's KV. This allows for both.
COST_MARGIN = 1.03


class DrafterPause:
    """A request's estimate rests on a few drafts, and is too high more often than not when it decides for another.

    So a CPU also rate-limits the drafter's losses with a token bucket, which all requests share. The bucket holds the
    time that drafts have really saved, and the drafter is paused while that is negative.
    """

    def __init__(self) -> None:
        # The steps that remain. At 0 the trial is due, and None means that the drafter is not paused.
        self.steps: int | None = None
        self._savings = FIRST_SAVINGS

    def start(self, loss: float) -> None:
        """`loss` is the drafter's estimated relative loss of throughput."""
        self.steps = min(int(PAUSE_STEPS_PER_LOSS * loss), MAX_PAUSE_STEPS)

    def shorten_for_new_request(self) -> None:
        """The drafter may suit a new request better, so the pause lasts only while the savings are negative."""
        self.steps = self._steps_to_refill()

    def count_step(self) -> None:
        assert self.steps
        self.steps -= 1
        self._savings = min(self._savings + REFILL_PER_STEP, MAX_SAVINGS)

    @property
    def may_skip_planning(self) -> bool:
        return bool(self.steps and self.steps % PLANNING_PERIOD)

    def observe_draft(self, tokens: float, cost: float) -> None:
        """A step with a draft gave each request `tokens` tokens on average, in the time of `cost` plain steps."""
        self._savings = min(max(self._savings + tokens - COST_MARGIN * cost, MIN_SAVINGS), MAX_SAVINGS)
        self.steps = self._steps_to_refill()

    def _steps_to_refill(self) -> int | None:
        return math.ceil(-self._savings / REFILL_PER_STEP) if self._savings < 0 else None
