"""The state of one request inside the scheduler."""

from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from luce.engine.images.layout import PromptImages
from luce.engine.runtime.sampling import BANNED
from luce.engine.scheduling.constraints import Constraint
from luce.engine.scheduling.decoding import DecodeState
from luce.engine.scheduling.requests import Finish, Logprobs, Request
from luce.progress import notice


@dataclass(eq=False, slots=True, kw_only=True)
class Job(DecodeState):
    key: int
    request: Request
    arrival: int  # a continuation has the arrival number of the request that it replaces
    images: PromptImages = field(default_factory=PromptImages)
    in_layered_pass: bool = False  # whether an auxiliary job is prefilling one of its images
    compiling: Future[Constraint] | None = None
    decoding: bool = False  # whether its prefill has ended
    is_finished: bool = False  # a finished job remains only if its request keeps its slot
    inherits_slot: bool = False
    cached: int = 0  # the prompt tokens that came from a cache
    prefill_tokens: int = 0  # the tokens that it had to prefill when it was last admitted
    snapshots: list[int] = field(default_factory=list)  # the lengths at which its sequence is still to be cached
    prompt_seconds: float = 0.0
    first_token_at: float | None = None  # on the decode clock, which stands still during prefill
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # they are kept until its first update

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs is not None and self.first_token_at is None

    @property
    def cache_key(self) -> list[int]:
        """Its tokens as the prefix cache may match them. A position whose logits are still needed matches nothing."""
        scored = len(self.prompt_logprobs)
        return self.tokens[:scored] + [-1] * (len(self.tokens) - scored) if self.scores_prompt else self.tokens

    @property
    def min_length(self) -> int:
        """The length before which no stop token may be sampled."""
        return len(self.request.prompt) - self.request.continues + self.request.min_tokens

    @property
    def generated(self) -> int:
        """The reply's tokens so far, with those of the requests that this one continues."""
        return len(self.tokens) - len(self.request.prompt) + self.request.continues

    def set_sampling(self) -> None:
        request = self.request
        self.sampling = replace(request.sampling, generated_from=len(request.prompt) - request.continues)
        if len(self.tokens) < self.min_length:
            bias = {**request.sampling.logit_bias, **dict.fromkeys(request.stop_tokens, BANNED)}
            self.sampling = replace(self.sampling, logit_bias=bias)

    def can_prefill(self) -> bool:
        """Takes the job's constraint, if that has been compiled meanwhile."""
        if self.compiling and self.compiling.done():
            self.constraint, self.compiling = self.compiling.result(), None
        return not (self.decoding or self.is_finished or self.compiling or self.in_layered_pass)

    def extend(self, sampled: list[int]) -> tuple[list[int], Finish | None]:
        """Appends the tokens, up to one that ends the request. Returns the appended tokens, and why it ended."""
        request, known, finish = self.request, len(self.tokens), None
        full_length = len(request.prompt) + request.max_tokens
        for token in sampled:
            self.tokens.append(token)
            if token == request.pause.unless:
                self.max_length = full_length
            if token in request.stop_tokens:
                finish = Finish.STOP
            elif len(self.tokens) == full_length:
                finish = Finish.LENGTH
            elif len(self.tokens) == self.max_length or token in request.pause.tokens:
                finish = Finish.PAUSED
            if finish:
                break
        if request.min_tokens and known < self.min_length <= len(self.tokens):
            self.set_sampling()
        if self.constraint:
            self.constraint.advance([] if finish else self.tokens[known:])
            if self.constraint.error:
                notice(f"A reply's grammar failed: {self.constraint.error.splitlines()[0][:200]}")
                finish = Finish.BROKEN
        return self.tokens[known:], finish
