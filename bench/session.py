"""A loaded model that answers chat requests as the server does, but in this process and without HTTP."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from time import perf_counter

from luce.bench.host import Host
from luce.conf.schema import Config
from luce.conf.schema.context import PflashMode
from luce.conf.schema.draft import DraftConfig
from luce.engine.runtime.runner import Runner
from luce.engine.scheduling.requests import Request
from luce.engine.startup.loading import Prepared, open_prefix_cache
from luce.models.gguf.file import ModelFile
from luce.pipeline import load_runner, open_scheduler
from luce.serve.chat.compression import compressed
from luce.serve.model import Model
from luce.serve.openai.chat_request import ChatBody
from luce.serve.output.events import End
from luce.serve.workers.templates import BoundedTemplate


@dataclass(frozen=True)
class Reply:
    end: End
    max_tokens: int
    first_token_ms: float
    steps: int


class Session:
    def __init__(self, prepared: Prepared, model: Model, runner: Runner, context: int) -> None:
        self.model, self.runner, self.context = model, runner, context
        self.scheduler = open_scheduler(runner, prepared.config, open_prefix_cache(runner, prepared))

    @contextmanager
    def drafter_loaded(self) -> Iterator[None]:
        """Lets the caller run forward passes. With `draft.residency=request`, only a request loads the drafter."""
        self.scheduler.submit(0, Request([0], 1))
        yield
        self.scheduler.cancel(0)

    def answer(self, body: ChatBody, default_max_tokens: int) -> Reply:
        """The seed is fixed, so every run samples the same text unless its logits differ."""
        began, options = perf_counter(), body.options()
        max_tokens = options.max_tokens or default_max_tokens
        seed = options.seed or 0
        options = replace(options, max_tokens=max_tokens, seed=seed, ignore_stop_tokens=self.model.synthetic)
        prompt = compressed(self.model, body.prompt(self.model), self.context, self.scheduler.rankings)
        generation = self.model.generation(prompt, options, self.context)
        arrivals = []
        with closing(generation.run(self.scheduler)) as steps:
            while True:
                events = next(steps)
                arrivals.append(perf_counter())
                if events and isinstance(end := events[-1], End):
                    return Reply(end, max_tokens, (arrivals[0] - began) * 1e3, len(arrivals) - 1)


@contextmanager
def open_session(prepared: Prepared) -> Iterator[Session]:
    config, weights = prepared.config, ModelFile(prepared.weights)
    config.prefix_cache.disk_gb = 0  # otherwise a run would hit prefixes that a server saved
    model = Model(weights.header, config, template=BoundedTemplate(weights.header, config))
    runner, plan = load_runner(prepared.build, config, weights)
    with runner:
        yield Session(prepared, model, runner, plan.request_context)


def plain_decoding(config: Config, *, context: int) -> Config:
    """Returns the config for one sequence of `context` tokens, with no drafter, PFlash, KVFlash or prefix cache."""
    return replace(
        config,
        draft=DraftConfig(),
        kv=replace(config.kv, context=context),
        pflash=replace(config.pflash, mode=PflashMode.off, curve={}),
        kvflash=replace(config.kvflash, pool=0),
        prefix_cache=replace(config.prefix_cache, device_gb=0, ram_gb=0),
    )


def model_title(model: str, random_weights: bool, host: Host) -> str:
    return f"{model}{' with random weights' if random_weights else ''} on {host}"
