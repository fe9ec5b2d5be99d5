"""A model that is split in two on one device gives the unsplit model's tokens and log-probabilities, to the bit."""

from dataclasses import replace

import pytest

from luce.conf.compose import load_config
from luce.engine.runtime.runner import Sampling
from luce.engine.scheduling.requests import Request
from luce.engine.scheduling.scheduler import Scheduler
from luce.engine.startup.loading import open_prefix_cache
from luce.models.gguf.file import ModelFile
from luce.models.text.tokenizer import Tokenizer
from luce.pipeline import load_runner, open_scheduler, prepare
from support.drafters import random_drafter
from support.oracles import smollm2_gguf
from support.speculation import answers, tokens_of
from support.targets import Target
from support.tiny import tiny_model
from support.tiny_deepseek import deepseek_model, dspark_drafter

pytestmark = pytest.mark.slow

SETTINGS = ["kv.context=1024", "batch.tokens=32", "ddtree.adaptive=false", "ddtree.budget=7", "split.threads=1"]
ON_CPU = ["hardware=cpu", "hardware.compute_units=1"]
QUESTIONS = ["Name the planets of the solar system, in order of their distance from the sun. " * 4, "Count to twenty."]
LETTERS = range(ord("a"), ord("e"))
# With so few letters, a random model accepts some draft tokens.
FEW_LETTERS = Sampling(seed=1, temperature=1.5, logit_bias=dict.fromkeys(LETTERS, 30.0))
RANDOM_REQUESTS = [Request([*LETTERS] * count, 24, FEW_LETTERS, logprobs=2) for count in (31, 5)]


def replies(updates):
    return [(tokens_of(each), [entry for update in each for entry in update.logprobs]) for each in updates]


def require_same_replies(settings, device, requests):
    """The split model answers plainly, with trees, and in a second turn from its prefix cache."""
    whole, weights = prepare(load_config([*SETTINGS, *settings]))
    with load_runner(whole.build, whole.config, weights)[0] as runner:
        open_scheduler(runner, whole.config)  # loads the drafter, which every pass needs
        expected = replies(answers(Scheduler(runner), requests))
        turn = replace(requests[0], prompt=[*requests[0].prompt, *expected[0][0], 1], max_tokens=4)
        expected_turn = replies(answers(Scheduler(runner), [turn]))
    split, _ = prepare(load_config([*SETTINGS, *settings, f"split.devices={device},{device}"]))
    with load_runner(split.build, split.config, weights)[0] as runner:
        assert len(runner.executors) == 2
        scheduler = open_scheduler(runner, split.config, open_prefix_cache(runner, split))
        plain = answers(Scheduler(runner), requests)
        with_trees, cached = answers(scheduler, requests), answers(scheduler, [turn])
    assert sum(each[-1].accepted for each in with_trees) and cached[0][-1].cached
    assert replies(plain) == replies(with_trees) == expected
    assert replies(cached) == expected_turn
    return [tokens for tokens, _ in expected]


def test_smollm2_with_its_drafter():
    weights = ModelFile(smollm2_gguf("135M", "Q8_0"))
    tokenizer = Tokenizer(weights.header)
    prompts = (f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in QUESTIONS)
    requests = [Request(tokenizer.encode(prompt), 40, logprobs=2) for prompt in prompts]
    settings = [f"model={weights.path}", "draft=smollm2-135m-dflash", *ON_CPU]
    assert "Mercury" in tokenizer.decode(require_same_replies(settings, "cpu", requests)[0])


def test_deepseeks_residual_streams_and_n_grams_cross_the_cut(tmp_path):
    weights = deepseek_model(tmp_path, "deepseek41")
    settings = [f"model={weights.path}", f"draft={dspark_drafter(tmp_path, weights, layers=2)}", *ON_CPU]
    require_same_replies(settings, "cpu", RANDOM_REQUESTS)


@pytest.mark.gpu
def test_a_hybrid_model_with_a_drafter_on_a_gpu(tmp_path):
    weights = tiny_model(tmp_path, "qwen35", types="Q4_K", layers=4)
    settings = [f"model={weights.path}", f"draft={random_drafter(tmp_path / 'drafter.gguf', weights)}"]
    require_same_replies([*settings, f"hardware={Target.local_gpu}"], "cuda:0", RANDOM_REQUESTS)
