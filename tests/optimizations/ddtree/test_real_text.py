"""SmolLM2 with its own drafter and with lookups: fewer steps, and the same tokens."""

import pytest

from luce.conf.compose import load_config
from luce.engine.loading import load_runner, open_scheduler, prepare
from luce.engine.requests import Request
from luce.engine.runner import Sampling
from luce.engine.scheduler import Scheduler
from luce.models.chat import ChatTemplate
from luce.models.tokenizer import Tokenizer
from support.speculation import SHAPES, Scripted, plain_tokens, tokens_of

SETTINGS = ["model=smollm2-135m", "draft=smollm2-135m-dflash", "ddtree.adaptive=false", "batch.tree_rows=96"]
QUESTION = "Add a docstring to this function:\n\ndef mean(values):\n    return sum(values) / len(values)"
SAMPLINGS = [Sampling(), Sampling(seed=5, temperature=0.8, top_p=0.95, repetition_penalty=1.05)]


@pytest.fixture(scope="module", params=["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="gpu-auto")])
def opened(request):
    """The runner, a function from settings to its config, and requests with their tokens in plain decoding."""

    def config(*settings):
        return load_config([*SETTINGS, "batch.outputs=96", "kv.context=512", f"hardware={request.param}", *settings])

    prepared, weights = prepare(config())
    prompt = ChatTemplate(weights.header).encode(Tokenizer(weights.header), [{"role": "user", "content": QUESTION}])
    with load_runner(prepared.build, config(), weights)[0] as runner:
        open_scheduler(runner, config())
        requests = [Request(prompt, 49, sampling) for sampling in SAMPLINGS]
        yield runner, config, [(each, plain_tokens(runner, each)) for each in requests]


@pytest.mark.parametrize("setting", ["ddtree.budget=0", "ddtree.budget=22", "ddtree.budget=64", "draft=lookup"])
def test_drafts_save_steps_and_change_nothing(opened, setting):
    runner, config, texts = opened
    accepted = 0
    for request, expected in texts:
        updates = list(open_scheduler(runner, config(setting)).generate(request))
        assert tokens_of(updates) == expected
        accepted += updates[-1].accepted
    assert accepted >= 8


@pytest.mark.parametrize("shape", SHAPES)
def test_forced_patterns_change_nothing(opened, shape):
    runner, config, texts = opened
    for request, expected in texts:
        decoder = Scripted(runner, config("draft=lookup"), [*request.prompt, *expected], SHAPES[shape][0])
        updates = list(Scheduler(runner, decoder=decoder).generate(request))
        assert tokens_of(updates) == expected and len(updates) == 1 + 48 // SHAPES[shape][1]
