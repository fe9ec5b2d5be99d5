"""A trial of the serving stage: requests go through the server's own prompts, scheduler, drafter and prefix cache."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from time import perf_counter

from luce.engine.loading import Prepared, load_runner, open_prefix_cache, open_scheduler
from luce.engine.requests import Request
from luce.engine.runner import Runner
from luce.models.gguf_file import ModelFile
from luce.serve.compression import compressed
from luce.serve.events import End
from luce.serve.model import Model
from luce.serve.openai.chat_request import ChatBody
from luce.tune.prompt_files import question
from luce.tune.record import Pace
from luce.tune.trial import Evidence, gather_evidence

# Lets a GPU prepare its graphs, and the drafting learn what steps cost, as they have in a server that is in use.
WARM_UP = question("Count from one to fifty in words.")
WARM_UP_TOKENS = 48


@dataclass(frozen=True)
class Reply:
    end: End
    cap: int
    first_token_ms: float
    steps: int


class Session:
    """A loaded model that answers one request at a time."""

    def __init__(self, prepared: Prepared, model: Model, runner: Runner, context: int) -> None:
        self.model, self.runner, self.context = model, runner, context
        self._scheduler = open_scheduler(runner, prepared.config, open_prefix_cache(runner, prepared))

    @contextmanager
    def awake(self) -> Iterator[None]:
        """For passes of the caller's own. A drafter may be on the device only while a request is there."""
        self._scheduler.submit(0, Request([0], 1))
        yield
        self._scheduler.cancel(0)

    def answer(self, body: ChatBody, most_tokens: int) -> Reply:
        """The seed is fixed, so every trial draws the same text unless its logits differ."""
        began, options = perf_counter(), body.options()
        cap, seed = options.max_tokens or most_tokens, options.seed or 0
        options = replace(options, max_tokens=cap, seed=seed, ignore_stop_tokens=self.model.synthetic)
        prompt = compressed(self.model, body.prompt(self.model), self.context, self._scheduler.rankings)
        generation = self.model.generation(prompt, options, self.context)
        arrivals = []
        while True:
            request = generation.request
            with closing(self._scheduler.generate(request)) as updates:
                while generation.request is request:
                    events = generation.feed(next(updates))
                    arrivals.append(perf_counter())
                    if events and isinstance(end := events[-1], End):
                        return Reply(end, cap, (arrivals[0] - began) * 1e3, len(arrivals) - 1)


@contextmanager
def open_session(prepared: Prepared) -> Iterator[Session]:
    config, weights = prepared.config, ModelFile(prepared.weights)
    config.prefix_cache.disk_gb = 0  # or a trial would resume what the server left
    runner, plan = load_runner(prepared.build, config, weights)
    with runner:
        yield Session(prepared, Model(weights.header, config), runner, plan.request_context)


def serve_workload(prepared: Prepared, requests: Sequence[ChatBody]) -> tuple[Pace, Evidence]:
    with open_session(prepared) as session:
        with session.awake():
            evidence = gather_evidence(session.runner, prepared.config)
        session.answer(WARM_UP, WARM_UP_TOKENS)
        replies = [session.answer(body, prepared.config.tune.reply_tokens) for body in requests]
    timings = [reply.end.timings for reply in replies]
    # The prompt's pass draws a reply's first token.
    tokens, steps = sum(each.predicted_n - 1 for each in timings), sum(reply.steps for reply in replies)
    pace = Pace(
        first_token_ms=round(fmean(reply.first_token_ms for reply in replies), 3),
        token_ms=round(sum(each.predicted_ms for each in timings) / max(tokens, 1), 4),
        reply_tokens=fmean(reply.cap for reply in replies),
        tokens_per_step=round(tokens / steps, 3) if steps else 1,
    )
    return pace, evidence
