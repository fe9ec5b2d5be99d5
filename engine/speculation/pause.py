"""When a drafter that is slower than plain decoding rests, and when it is tried again."""

from luce.engine.speculation.budget import AcceptanceEstimate

# A pause lasts this many steps times the drafter's relative loss, and one trial step follows it.
# That keeps the cost of the trials near 1% however poor the drafter is.
PAUSE_STEPS_PER_LOSS = 200
MAX_PAUSE_STEPS = 128
# During a pause, a CPU plans only one step in this many, unless the last one found something to verify.
# A pass evicts the interpreter from the CPU's caches, so planning and lookup cost 2% of a small model's step.
PLANNING_PERIOD = 8
# The limits and the first value of the savings, in plain steps. They bound what a run of poor drafts can lose.
MIN_SAVINGS, FIRST_SAVINGS, MAX_SAVINGS = -8.0, 4.0, 12.0
# A step's measured time leaves out its planning, and a plain step's includes the drafter's KV. This allows for both.
COST_MARGIN = 1.05
# A drafter without savings must promise this many times the throughput of a step without it.
MIN_SPEEDUP_AT_A_LOSS = 1.1


class DrafterPause:
    """A request's estimate rests on a few drafts, and is too high more often than not when it decides for another.

    So a CPU also counts the time that drafts have really saved, over all requests. Once that is spent, the drafter
    must promise more, and a new request gets a single trial in place of an optimistic prior.
    """

    def __init__(self) -> None:
        # The steps that remain. At 0 the trial is due, and None means that the drafter is not paused.
        self.steps: int | None = None
        self._savings = FIRST_SAVINGS
        self._estimate: AcceptanceEstimate | None = None

    @property
    def min_speedup(self) -> float:
        return 1.0 if self._savings > 0 else MIN_SPEEDUP_AT_A_LOSS

    def start(self, loss: float, estimate: AcceptanceEstimate) -> None:
        """`loss` is the drafter's relative loss of throughput, according to `estimate`."""
        self.steps, self._estimate = min(int(PAUSE_STEPS_PER_LOSS * loss), MAX_PAUSE_STEPS), estimate

    def end_for_new_request(self) -> AcceptanceEstimate | None:
        """The drafter may suit a new request better. Returns the request's first estimate, unless that is the prior."""
        if self.steps is None or self._savings > 0 or not self._estimate:
            self.steps = None
            return None
        self.steps = 0
        return self._estimate.for_new_request()

    def skip_planning(self) -> bool:
        """Returns whether the next step may go without a plan, and if so counts that step."""
        if not (self.steps and self.steps % PLANNING_PERIOD):
            return False
        self.steps -= 1
        return True

    def observe_draft(self, tokens: float, cost: float) -> None:
        """A step with a draft gave each request `tokens` tokens on average, in the time of `cost` plain steps."""
        self._savings = min(max(self._savings + tokens - COST_MARGIN * cost, MIN_SAVINGS), MAX_SAVINGS)
