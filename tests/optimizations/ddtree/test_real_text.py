"""SmolLM2 with its own drafter and with lookups: fewer steps, and the same tokens."""

import pytest

from luce.conf.compose import load_config
from luce.engine.runtime.runner import Sampling
from luce.engine.runtime.sampling_reference import is_tie, sample
from luce.engine.scheduling.requests import Request
from luce.engine.scheduling.scheduler import Scheduler
from luce.engine.speculation import speculator
from luce.models.text.chat import ChatTemplate
from luce.models.text.tokenizer import Tokenizer
from luce.pipeline import load_runner, open_scheduler, prepare
from support.speculation import SHAPES, Scripted, tokens_of
from support.targets import CPU, GPUS

SETTINGS = ["model=smollm2-135m", "draft=smollm2-135m-dflash", "ddtree.adaptive=false", "batch.tree_tokens=96"]
SETTINGS.append("kernels.gpu.attention.exact_trees=true")
QUESTION = "Add a docstring to this function:\n\ndef mean(values):\n    return sum(values) / len(values)"
SAMPLINGS = [Sampling(), Sampling(seed=5, temperature=0.8, top_p=0.95, repetition_penalty=1.05)]
# In logits. On a GPU, a pass of more than 64 tokens rounds differently from plain decoding.
TIE_MARGIN = 0.5


class Plain:
    """A request's reply in plain decoding, with the logits that each token was sampled from."""

    def __init__(self, runner, request):
        self.request, self.tokens, self.logits = request, [], []
        for update in Scheduler(runner).generate(request):
            self.tokens += update.tokens
            self.logits += runner.sampled_logits(0)

    def sampler_inputs(self, index):
        return self.logits[index], self.request.sampling, len(self.request.prompt) + index - 1, self.tokens[:index]

    def diverges_at_a_tie(self, tokens):
        index = next(index for index, token in enumerate(tokens) if token != self.tokens[index])
        return is_tie(*self.sampler_inputs(index), tokens[index], TIE_MARGIN, self.request.prompt)


@pytest.fixture(scope="module", params=[CPU, GPUS[0]])
def opened(request):
    """Yields the runner, a function from settings to its config, and plain replies."""

    def config(*settings):
        hardware = request.param.hardware_override
        return load_config([*SETTINGS, "batch.outputs=96", "kv.context=512", hardware, *settings])

    prepared, weights = prepare(config())
    prompt = ChatTemplate(weights.header).encode(Tokenizer(weights.header), [{"role": "user", "content": QUESTION}])
    with load_runner(prepared.build, config(), weights)[0] as runner:
        open_scheduler(runner, config())
        yield runner, config, [Plain(runner, Request(prompt, 49, sampling)) for sampling in SAMPLINGS]


def test_the_runner_up_is_seldom_a_tie(opened):
    for plain in opened[2]:
        assert [sample(*plain.sampler_inputs(index), plain.request.prompt) for index in range(49)] == plain.tokens
        runners_up = [
            next(t for t in (-row).argsort() if t != own) for row, own in zip(plain.logits, plain.tokens, strict=True)
        ]
        assert sum(plain.diverges_at_a_tie([*plain.tokens[:index], runners_up[index]]) for index in range(49)) < 10


def assert_drafts_save_steps_and_change_nothing(runner, config, replies):
    accepted, may_tie = 0, runner.manifest.backend != "cpu" and config.ddtree.budget >= 64
    for plain in replies:
        updates = list(open_scheduler(runner, config).generate(plain.request))
        assert tokens_of(updates) == plain.tokens or (may_tie and plain.diverges_at_a_tie(tokens_of(updates)))
        accepted += updates[-1].accepted
    assert accepted >= 8


@pytest.mark.parametrize("setting", ["ddtree.budget=0", "ddtree.budget=22", "ddtree.budget=64", "draft=lookup"])
def test_drafts_save_steps_and_change_nothing(opened, setting):
    runner, config, replies = opened
    assert_drafts_save_steps_and_change_nothing(runner, config(setting), replies)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0, 22])
def test_a_remote_drafter_saves_steps_and_changes_nothing(opened, budget):
    config = opened[1]("draft.device=cpu", f"ddtree.budget={budget}")
    prepared, weights = prepare(config)
    with load_runner(prepared.build, prepared.config, weights)[0] as runner:
        assert runner.manifest.sizes.drafter == 0
        assert_drafts_save_steps_and_change_nothing(runner, config, [Plain(runner, each.request) for each in opened[2]])


class TokenClock:
    """A simulated clock that the runner's calls advance. Its unit is one step of plain decoding."""

    DRAFT = 0.3

    def __init__(self, runner, token_cost):
        self.now, self._token_cost, self._forward, self._speculate = 0.0, token_cost, runner.forward, runner.speculate

    def forward(self, batch):
        self.now += 1
        return self._forward(batch)

    def speculate(self, trees):
        [result] = self._speculate(trees)
        self.now += 1 + self.DRAFT + self._token_cost * (len(result.tokens) - 1)
        return [result]


@pytest.mark.parametrize("opened", [CPU], indirect=True)
@pytest.mark.parametrize("token_cost", [0.0, 0.25, 1.0])
def test_the_adaptive_budget_comes_near_the_best_fixed_one(opened, token_cost, monkeypatch):
    runner, config, [plain, _] = opened
    clock = TokenClock(runner, token_cost)
    monkeypatch.setattr(runner, "forward", clock.forward)
    monkeypatch.setattr(runner, "speculate", clock.speculate)
    monkeypatch.setattr(speculator, "step_clock", lambda _: lambda: clock.now)

    def reply_time(*settings, replies=1):
        scheduler = open_scheduler(runner, config(*settings))
        for _ in range(replies):
            began = clock.now
            assert tokens_of(list(scheduler.generate(plain.request))) == plain.tokens
        return clock.now - began

    best = min(len(plain.tokens), reply_time("ddtree.budget=3"), reply_time("ddtree.budget=22"))
    assert reply_time("ddtree.adaptive=true", replies=2) < 1.2 * best


@pytest.mark.parametrize("shape", SHAPES)
def test_forced_patterns_change_nothing(opened, shape):
    runner, config, replies = opened
    for request, expected in ((plain.request, plain.tokens) for plain in replies):
        decoder = Scripted(runner, config("draft=lookup"), [*request.prompt, *expected], SHAPES[shape][0])
        updates = list(Scheduler(runner, decoder=decoder).generate(request))
        assert tokens_of(updates) == expected and len(updates) == 1 + 48 // SHAPES[shape][1]
