"""A drafter on the CPU, in a build of its own, beside a model on any device."""

from dataclasses import replace

import pytest

from luce.conf.compose import load_config
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.runtime.runner import Runner, Sampling
from luce.engine.scheduling.requests import Request
from luce.errors import LuceError
from luce.models.families import network_of
from luce.optimizations.dflash.decode import open_draft_executor
from luce.pipeline import open_scheduler, prepare
from support.drafters import random_drafter
from support.speculation import answers, plain_tokens, tokens_of
from support.targets import CPU, EMULATED, GPUS, case, row_errors
from support.tiny import tiny_model

PROMPT = [(token * token) % 61 for token in range(70)]
CASES = [case(CPU, kind, slow=kind != "dflash") for kind in ("dflash", "dflash2", "dspark")]
CASES += [case(target, "dflash") for target in (EMULATED[0], GPUS[0])]


@pytest.fixture(scope="module", params=CASES)
def rig(request, tmp_path_factory):
    """Returns a function that opens a runner and its config, with the drafter on the CPU or beside the model."""
    (target, kind), folder = request.param, tmp_path_factory.mktemp("remote")
    model = tiny_model(folder, "qwen35", vocab=288)
    # One layer's KV is paged, and the other's is a ring buffer in the state slot.
    drafter = random_drafter(folder / "drafter.gguf", model, kind, window=24, sliding=[0])
    settings = [f"draft={drafter}", "ddtree.adaptive=false"]

    def opened(*overrides):
        config = target.config(*settings, *overrides)
        build = target.build(network_of(model.header), *settings, *overrides)
        draft_executor = open_draft_executor(config, model, 24, 4)
        return Runner(build, model, pages=24, slots=4, threads=2, draft_executor=draft_executor), config

    return target, opened


def recorded_drafts(executor):
    """Drafts twice, since the model's pass overwrites the drafter's logits."""
    drafts, speculate = [], executor.speculate

    def recording(trees, **options):
        speculate(trees, verify=False)
        drafts.append(executor.read("drafted", 2))
        return speculate(trees, **options)

    executor.speculate = recording
    return drafts


@pytest.mark.slow
def test_the_text_is_that_of_plain_decoding_and_the_model_s_device_holds_no_drafter(rig):
    target, opened = rig
    request = Request(PROMPT[:58], 7 if target.emulated else 40)
    requests = [request, replace(request, prompt=PROMPT[:9], sampling=Sampling(seed=7, temperature=1.5))]
    runner, config = opened("draft.device=cpu")
    with runner:
        alone = [plain_tokens(runner, each) for each in requests]
        updates = answers(open_scheduler(runner, config), requests)
    assert list(map(tokens_of, updates)) == alone
    assert all(each[-1].drafted for each in updates)
    assert runner.manifest.sizes.drafter == 0


@pytest.mark.slow
def test_it_drafts_as_it_does_beside_the_model_even_from_a_cached_prefix(rig):
    target, opened = rig
    request, drafts = Request(PROMPT, 7 if target.emulated else 20), []
    for overrides in ([], ["draft.device=cpu"]):
        runner, config = opened(*overrides)
        with runner:
            scheduler = open_scheduler(runner, config, PrefixCache(runner, config.prefix_cache, "tiny", None))
            first, _ = answers(scheduler, [request, Request(PROMPT[::-1], 2)])
            drafts.append(recorded_drafts(runner.draft_executor))
            [updates] = answers(scheduler, [replace(request, prompt=[*PROMPT, *tokens_of(first), 5, 6])])
            assert updates[-1].cached >= 64
    assert row_errors(*(each[0] for each in drafts)).max() <= (0 if target.is_cpu else 0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["draft.device=cuda:99"], "draft.device=cuda:99 is not a device of this machine; choose from cpu"),
        (["pflash.mode=auto", "pflash.device=hip:99"], "pflash.device=hip:99 is not a device of this machine"),
        (["draft.device=gpu"], "draft.device"),
    ],
)
def test_a_device_that_cannot_serve_is_refused_before_any_download(overrides, message):
    with pytest.raises(LuceError, match=message):
        prepare(load_config(["model=qwen3.6-27b", "hardware=cpu", *overrides]))
