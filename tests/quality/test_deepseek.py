"""DeepSeek V4 and V4.1 from end to end, each with its DSpark drafter, on small random models.

V4 is the checkpoint that transformers made. V4.1 is in ds4's dialect, and llama.cpp runs a twin in its own.
"""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

from luce.build.builder import Build
from luce.conf.schema import Config
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.runtime.runner import Outputs, Runner, Sampling, ScheduledSequence
from luce.engine.scheduling.requests import Request
from luce.engine.scheduling.scheduler import Scheduler
from luce.engine.speculation.trees import TreeInput, TreeLimits
from luce.engine.startup.self_test import worst_result
from luce.models.checkpoint import import_checkpoint
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.reference import Reference
from luce.optimizations.dflash.reference import TargetAndDrafter
from luce.pipeline import drafter_cases, open_decoder
from support.drafters import draft_reference, open_drafter
from support.oracles import cached, digest, llama_draft, llama_logits
from support.oracles_deepseek import deepseek_oracle
from support.speculation import SHAPES, Scripted, answers, plain_tokens, tokens_of
from support.targets import CPU, EMULATED, EMULATED_SM_86, GPUS, Target, case
from support.tiny_deepseek import deepseek_model, dspark_drafter, in_ds4_dialect
from support.top_k_replay import (
    GPU_NEAR_TIE,
    Recording,
    ReplayReference,
    assert_matches_reference,
    project_with_choices,
)

TOKENS = np.random.default_rng(0).integers(608, size=300).tolist()
# llama.cpp drafts for V4 as DeepSeek does only while the text and the block fit in the window.
DRAFT_CONTEXT_TOKENS = 19
CASES = [case(target, version, slow=True) for target in (CPU, GPUS[0]) for version in ("v4", "v41")]
CASES += [case(EMULATED[0], "v4"), case(EMULATED_SM_86, "v41")]
LETTERS = range(ord("a"), ord("e"))
# With so few letters, prompt lookup finds continuations, and the model accepts some of them.
SAMPLING = Sampling(seed=1, temperature=1.5, logit_bias=dict.fromkeys(LETTERS, 30.0))


@dataclass
class Model:
    target: Target
    config: Config
    build: Build
    weights: ModelFile
    # The oracles' logits for TOKENS, and a context and an anchor with llama.cpp's draft tokens and confidences.
    expected: dict[str, np.ndarray]

    def runner(self, pages=24):
        """Returns a runner with the drafter loaded, and the drafter's decoder."""
        runner = Runner(self.build, self.weights, pages=pages, slots=4, threads=1)
        return runner, open_decoder(runner, self.config)


def text_without_near_ties(model, drafter):
    """Returns a context and an anchor for which rounding can change no top-k of either model, and no draft token."""
    network, own, candidates, context = network_of(model.header), open_drafter(drafter, model), iter(TOKENS), []
    while len(context) < DRAFT_CONTEXT_TOKENS:
        ops, token = ReplayReference(network, model), next(candidates)
        ops.logits([*context, token])
        if ops.closest.margin > GPU_NEAR_TIE:
            context.append(token)
    ops = ReplayReference(network, TargetAndDrafter(model, own))
    reference = draft_reference(model, own, ops=ops)
    features = reference.features(context)
    for anchor in candidates:
        ops.choices.clear()
        second, best = np.sort(reference.draft_from(features, anchor).biased)[:, -2:].T
        if ops.closest.margin > GPU_NEAR_TIE and min(best - second) > 0.05:
            return context, anchor
    raise AssertionError("every anchor gives a near tie")


def llama_answers(model, drafter):
    def make(path):
        context, anchor = text_without_near_ties(model, drafter)
        draft, logits = llama_draft(model.path, drafter, context, anchor), llama_logits(model.path, TOKENS, exact=True)
        with path.open("wb") as file:
            np.savez(
                file, llama=logits, context=context, anchor=anchor, chain=draft.chain, confidences=draft.confidences
            )

    name = f"deepseek-answers-{digest(model.path, drafter)}-{DRAFT_CONTEXT_TOKENS}-{GPU_NEAR_TIE}.npz"
    return dict(np.load(cached(name, make)))


@pytest.fixture(scope="module", params=CASES)
def model(request, tmp_path_factory):
    (target, version), folder, expected = request.param, tmp_path_factory.mktemp("deepseek"), {}
    if version == "v4":
        oracle = deepseek_oracle()
        assert oracle.tokens == TOKENS
        import_checkpoint(oracle.checkpoint, "F16", folder / "v4.gguf")
        weights = for_llama = ModelFile(folder / "v4.gguf")
        expected["transformers"] = oracle.logits
    else:
        weights, for_llama = in_ds4_dialect(deepseek_model(folder, "deepseek41"), folder / "v41.gguf")
    drafter = dspark_drafter(folder, weights, layers=2)
    settings = (f"model={weights.path}", f"draft={drafter}", "ddtree.adaptive=false", "ddtree.budget=8")
    config = target.config(*settings)
    build = target.compile(project_with_choices(network_of(weights.header), config), config)
    return Model(target, config, build, weights, expected | llama_answers(for_llama, drafter))


def test_the_logits_match_the_oracles(model):
    """The reference gives the oracles' logits, and with the kernels' top-k choices it gives the kernels'."""
    network = network_of(model.weights.header)
    logits = Reference(network, model.weights).logits(TOKENS)
    for oracle in {"transformers", "llama"} & model.expected.keys():
        np.testing.assert_allclose(logits, model.expected[oracle], rtol=0, atol=2e-4)
    runner, _ = model.runner()
    with runner:
        sequence, recording = runner.new_sequence(), Recording(runner)
        for count in (1, 2, 96, 27, 1, 1, 1, 96, 75):
            runner.forward([ScheduledSequence(sequence, TOKENS[sequence.cached :][:count], outputs=Outputs.ALL)])
            recording.add_last_pass()
    assert_matches_reference(recording, model.target, network, model.weights, TOKENS)


def test_the_drafters_chain_and_confidences_match_llama_cpp(model):
    """The confidences become the nodes' probabilities, from which the budget is split."""
    (runner, _), context, anchor = model.runner(), model.expected["context"].tolist(), int(model.expected["anchor"])
    with runner:
        sequence = runner.new_sequence()
        runner.forward([ScheduledSequence(sequence, context, outputs=Outputs.NONE)])
        placeholder = ScheduledSequence(sequence, [anchor] * 6, range(-1, 5), Outputs.ALL)
        block = [anchor] + [runner.manifest.vocab - 3] * 4
        (tree,) = runner.speculate([TreeInput(placeholder, block, TreeLimits(5, 1, 5, 5))], verify=False)
    assert tree.tokens[1:] == model.expected["chain"].tolist()
    np.testing.assert_allclose(tree.probabilities, np.cumprod(model.expected["confidences"]), rtol=0.03)


def test_the_self_test_passes(model):
    network = network_of(model.weights.header)
    result = worst_result(model.build, network, model.config.kv, drafters=drafter_cases(network, model.config))
    assert result.passed, str(result)


@pytest.mark.slow
def test_the_self_test_passes_with_rounded_caches_and_a_second_device_for_experts(tmp_path):
    weights = deepseek_model(tmp_path, "deepseek4", types="Q8_0", layers=2)
    drafter = dspark_drafter(tmp_path, weights, layers=1, feature_layers=[1])
    settings = (f"model={weights.path}", f"draft={drafter}", "experts.device=cpu", "kv.type=fp8_fp4")
    network, config = network_of(weights.header), Target("cpu").config(*settings)
    build = Target("cpu").build(network, *settings)
    result = worst_result(build, network, config.kv, drafters=drafter_cases(network, config))
    assert result.passed, str(result)


def request_of(length, max_tokens):
    return Request(random.Random(length).choices(LETTERS, k=length), max_tokens, SAMPLING)


# Each prompt ends at another place in a group of 4, and each reply crosses the end of a group of 128.
REQUESTS = [request_of(length, 20) for length in (116, 121, 126, 251)]
# The emulator would take minutes for whole replies, and a GPU is exact only in short passes.
only_cpu = pytest.mark.parametrize("model", CASES[:2], indirect=True)


@only_cpu
def test_batched_trees_and_a_cache_hit_give_the_tokens_of_plain_decoding(model):
    runner, decoder = model.runner()
    with runner:
        expected = [plain_tokens(runner, request) for request in REQUESTS]
        turns = [
            replace(each, prompt=[*each.prompt, *reply, 1]) for each, reply in zip(REQUESTS, expected, strict=True)
        ]
        expected += [plain_tokens(runner, request) for request in turns]
        scheduler = Scheduler(runner, decoder=decoder, prefixes=PrefixCache(runner, model.config.prefix_cache))
        first, second = answers(scheduler, REQUESTS), answers(scheduler, turns)
    assert [tokens_of(each) for each in (*first, *second)] == expected
    assert all(each[-1].drafted > each[-1].accepted > 0 for each in first)
    assert [each[-1].cached for each in second] == [len(request.prompt) - 2 for request in turns]


@only_cpu
def test_an_accepted_side_branch_whose_siblings_close_a_group_gives_the_same_tokens(model):
    """Four tokens are accepted in each step, so each request's trees close groups at depths of their own."""
    (runner, _), (shape, tokens_per_step) = model.runner(), SHAPES["a side branch"]
    with runner:
        for request in REQUESTS:
            expected = plain_tokens(runner, request)
            scheduler = Scheduler(runner, decoder=Scripted(runner, model.config, request.prompt + expected, shape))
            updates = list(scheduler.generate(request))
            assert tokens_of(updates) == expected
            assert len(updates[1].tokens) == tokens_per_step


@only_cpu
def test_a_preempted_request_goes_on_with_the_same_tokens(model):
    runner, decoder = model.runner(pages=5)
    requests = [request_of(41, 100), request_of(58, 100)]
    with runner:
        scheduler = Scheduler(runner, decoder=decoder)
        found = [tokens_of(each) for each in answers(scheduler, requests)]
        assert scheduler.preemptions
        assert found == [plain_tokens(runner, request) for request in requests]
