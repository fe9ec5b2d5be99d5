"""With `draft.vocab`, a drafter reads only the first rows of the target's LM head, and the text stays the same."""

import pytest

from luce.engine.runtime.runner import Sampling
from luce.engine.scheduling.requests import Request
from luce.engine.startup.self_test import worst_result
from luce.models.families import network_of
from luce.pipeline import drafter_cases, generate, open_scheduler
from support.drafters import open_drafter, random_drafter
from support.speculation import answers, plain_tokens, tokens_of
from support.targets import CPU, EMULATED, GPUS, case
from support.tiny import tiny_model

# It ends within a weight tile on every back end.
DRAFT_VOCAB = 100
CASES = [case(CPU, "dspark"), case(CPU, "mtp", slow=True), case(EMULATED[0], "dflash")]
CASES += [case(GPUS[0], kind) for kind in ("dflash", "dspark", "mtp")]


@pytest.fixture(scope="module", params=CASES)
def drafting(request, tmp_path_factory):
    (target, kind), folder = request.param, tmp_path_factory.mktemp("vocab")
    # The head has two K tiles, so a wrong stride between them shows. On Hopper, two blocks take the wgmma mainloop.
    model = tiny_model(folder, "qwen35", types="Q4_K", hidden_size=512, ffn=256, vocab=288, mtp=kind == "mtp")
    draft, weights = "mtp", model
    if kind != "mtp":
        draft = random_drafter(folder / "drafter.gguf", model, kind, layers=1, block=16 if kind == "dflash" else 3)
        weights = open_drafter(draft, model)
    return target, model, weights, (f"draft={draft}", f"draft.vocab={DRAFT_VOCAB}", "ddtree.adaptive=false")


def test_the_logits_and_the_trees_match_the_reference(drafting):
    target, model, _, settings = drafting
    network, config = network_of(model.header), target.config(*settings)
    build = target.build(network, *settings)
    assert worst_result(build, network, config.kv, drafters=drafter_cases(network, config)).passed


def test_the_text_is_unchanged_and_no_weights_are_added(drafting):
    target, model, weights, settings = drafting
    network, length = network_of(model.header), 3 if target.emulated else 24
    requests = [Request(list(range(20, 30)), length, sampling) for sampling in (Sampling(), Sampling(1, 1.0))]
    with target.runner(network, model, *settings) as runner:
        runner.load_drafter(weights)
        updates = answers(open_scheduler(runner, target.config(*settings)), requests)
        assert runner.read("drafted", 1).shape == (1, DRAFT_VOCAB)
        texts = [tokens_of(each) for each in updates]
        assert texts == [plain_tokens(runner, request) for request in requests]
        assert max(map(max, texts)) >= DRAFT_VOCAB
        assert set(runner.manifest.tensors) == set(generate(network, target.config(settings[0])).manifest.tensors)
