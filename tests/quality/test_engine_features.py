"""The features that test_served_features.py leaves out, all at once, on tiny random models with each kind of layer.

Each kind of drafter runs with quantized KV, KVFlash, expert offload, the prefix cache in RAM and on disk, a grammar,
log-probabilities, images and concurrent requests. The replies must be those of plain decoding, one at a time.
"""

import random
from dataclasses import replace

import pytest

from luce.conf.compose import load_config
from luce.engine.runtime.runner import Sampling
from luce.engine.scheduling.requests import Grammar, Request
from luce.engine.scheduling.scheduler import Scheduler
from luce.engine.startup.loading import open_prefix_cache
from luce.optimizations.kvflash.decode import KvFlashManager
from luce.pipeline import load_runner, open_scheduler, prepare
from support.drafters import random_drafter
from support.engine import SETTINGS
from support.image_requests import RandomEncoder, image_request
from support.speculation import answers, tokens_of
from support.tiny import tiny_model

FEATURES = [
    *("ddtree.adaptive=false", "experts.resident=0.4", "experts.interval=4", "prefix_cache.device_gb=0"),
    *("kvflash.pool=1024", "kvflash.policy=recency", "kv.context=4096"),
]
# Gemma and Laguna have sliding-window layers, and Qwen has recurrent layers.
CASES = [
    ("gemma4", "draft={drafter} draft.device=cpu draft.residency=request kv.type=tq3_0"),
    ("qwen35moe", "draft=mtp draft.residency=request kv.type=q4_0"),
    ("qwen35moe", "draft={drafter} ddtree.budget=0 kv.type=bf16"),
    ("laguna", "draft=lookup kv.key_type=q8_0 kv.value_type=tq3_0"),
    ("deepseek2", "draft=mtp kv.type=q8_0"),
    ("qwen35moe", "split.devices=cpu,cpu draft={drafter} kv.type=q8_0"),
    ("qwen35moe", "split.devices=cpu,cpu draft=mtp"),
    ("gemma4", "split.devices=cpu,cpu draft={drafter} draft.device=cpu"),
]
LETTERS = range(ord("a"), ord("e"))
SAMPLING = Sampling(seed=1, temperature=1.5, presence_penalty=0.5, logit_bias=dict.fromkeys(LETTERS, 30.0))
GRAMMAR = Grammar("start: /(ab|ca){99}/")


def text(count):
    return random.Random(count).choices(LETTERS, k=count)


REQUESTS = [
    image_request(
        text(200), ("a", 6, 9), text(800), ("b", 5, 8), text(6), max_tokens=80, sampling=SAMPLING, logprobs=2
    ),
    Request(text(870), 60, SAMPLING),  # outgrows the pool as it decodes
    image_request(text(9), ("c", 12, 10), text(9), max_tokens=30, sampling=SAMPLING, grammar=GRAMMAR, logprobs=2),
]


def replies(updates):
    return [(tokens_of(each), [entry for update in each for entry in update.logprobs]) for each in updates]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings"), CASES)
def test_all_features_at_once_give_the_replies_of_plain_decoding(tmp_path, family, settings):
    model = tiny_model(tmp_path, family, types="Q8_0", vocab=288, mtp="mtp" in settings)
    drafter = random_drafter(tmp_path / f"{model.path.stem}-drafter.gguf", model)
    own = [setting.format(drafter=drafter) for setting in settings.split()]
    prepared, _ = prepare(load_config([f"model={model.path}", *SETTINGS, *FEATURES, *own]))
    config = prepared.config

    with load_runner(prepared.build, config, model)[0] as runner:
        scheduler = open_scheduler(runner, config, open_prefix_cache(runner, prepared), RandomEncoder())
        together = answers(scheduler, REQUESTS)
        list(scheduler.prefixes.save())
    next_turn = replace(REQUESTS[2], prompt=REQUESTS[2].prompt + tokens_of(together[2]))
    with load_runner(prepared.build, config, model)[0] as runner:
        together += answers(
            open_scheduler(runner, config, open_prefix_cache(runner, prepared), RandomEncoder()), [next_turn]
        )
    with load_runner(prepared.build, config, model)[0] as runner:
        open_scheduler(runner, config).submit(0, Request([0], 1))  # loads the drafter, which every pass needs
        plain = Scheduler(runner, kv_manager=KvFlashManager(runner, None, None, config), encoder=RandomEncoder())
        alone = [list(plain.generate(request)) for request in (*REQUESTS, next_turn)]
    assert runner.experts, "the experts were not offloaded"
    assert all(each[-1].drafted for each in together)
    assert together[-1][-1].cached == len(next_turn.prompt) - 1, "the next turn did not resume from the disk"
    assert replies(together) == replies(alone)
