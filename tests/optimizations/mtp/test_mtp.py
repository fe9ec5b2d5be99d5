"""The generated MTP block against llama.cpp's, and speculation with it against plain decoding."""

from dataclasses import replace

import numpy as np
import pytest

from luce.engine.runtime.runner import Outputs, Sampling, ScheduledSequence
from luce.engine.scheduling.requests import Request
from luce.engine.speculation.trees import TreeInput, TreeLimits
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.graph import Block
from luce.models.ops.norms import LayerNorm, RmsNorm
from luce.pipeline import open_scheduler
from support.oracles import llama_mtp
from support.oracles_models import oracle_model
from support.speculation import answers, plain_tokens, tokens_of
from support.targets import CPU, EMULATED, GPUS, MEGAKERNELS, case, row_errors
from support.tiny import tiny_model

DEPTH = 4
CASES = [case(target, "qwen35") for target in (CPU, GPUS[0], MEGAKERNELS[2])] + [case(EMULATED[0], "qwen35moe")]
CASES += [case(target, model, slow=True) for target in (CPU, GPUS[0]) for model in ("converted", "qwen35moe")]
CASES += [case(target, "deepseek2", slow=True) for target in (CPU, EMULATED[0], GPUS[0])]
CASES += [case(target, model, slow=True) for target in (CPU, GPUS[0]) for model in ("qwen3next", "nemotron_h_moe")]


def with_llama_cpps_final_norm(network, family):
    """llama.cpp ends Nemotron's MTP block with a LayerNorm. luce has an RMSNorm there, as SGLang does."""
    (norm,) = network.mtp.final_norm.find(RmsNorm)
    layer_norm = Block.trace(lambda x: LayerNorm(x, norm.eps, norm.weight), norm.width)
    return replace(network, mtp=replace(network.mtp, final_norm=layer_norm)) if family == "nemotron_h_moe" else network


@pytest.fixture(scope="module", params=CASES)
def drafting(request, tmp_path_factory):
    target, name = request.param
    if name == "converted":
        model = ModelFile(oracle_model("qwen35-merged-mtp").path)
    else:
        model = tiny_model(tmp_path_factory.mktemp("mtp"), name, vocab=288, mtp=True)
    with target.runner(with_llama_cpps_final_norm(network_of(model.header), name), model, "draft=mtp") as runner:
        runner.load_drafter(model)
        yield target, model, runner


def drafted_tree(runner, sequence, anchor, nodes, width):
    scheduled = ScheduledSequence(sequence, [anchor] * (nodes + 1), range(-1, nodes), Outputs.ALL)
    tree = TreeInput(scheduled, [anchor] + [0] * (DEPTH - 1), TreeLimits(DEPTH, width, 0, nodes))
    return runner.speculate([tree], verify=False)[0]


@pytest.mark.slow
@pytest.mark.parametrize("last_pass", ["chain", "tree"])
def test_the_draft_tokens_and_their_logits_match_llama_cpp(drafting, last_pass):
    _, model, runner = drafting
    tokens = np.random.default_rng(0).integers(runner.manifest.vocab, size=63).tolist()  # the block crosses a page
    sequence, (first, second, third, anchor) = runner.new_sequence(), tokens[-4:]
    for chunk in (tokens[:2], tokens[2:-4]):
        runner.forward([ScheduledSequence(sequence, chunk, outputs=Outputs.NONE)])
    if last_pass == "chain":
        runner.forward([ScheduledSequence(sequence, [first, second, third])])
    else:
        runner.forward([ScheduledSequence(sequence, [first, 5, second, third, 6], [-1, 0, 0, 2, 2])])
        runner.commit([(sequence, [0, 2, 3])])
    result, theirs = drafted_tree(runner, sequence, anchor, DEPTH, width=1), llama_mtp(model.path, tokens, DEPTH)
    runner.release(sequence)
    assert row_errors(runner.read("drafted", DEPTH), theirs).max() < 0.005
    assert result.tokens == [anchor, *theirs.argmax(axis=1)]


@pytest.mark.slow
def test_only_the_best_chain_has_children_in_a_slot_that_another_text_has_used(drafting):
    _, model, runner = drafting
    sequence = runner.new_sequence()
    runner.forward([ScheduledSequence(sequence, [7, 8])])
    tree, theirs = drafted_tree(runner, sequence, 9, 22, width=16), llama_mtp(model.path, [7, 8, 9], DEPTH)
    runner.release(sequence)
    assert row_errors(runner.read("drafted", DEPTH), theirs).max() < 0.005
    with_children = [tree.tokens[row] for row in sorted(set(tree.parents[1:]))]
    assert len(with_children) > 1 and with_children == [9, *theirs.argmax(axis=1)][: len(with_children)]


def test_requests_that_speculate_together_get_the_tokens_that_they_get_alone(drafting):
    target, _, runner = drafting
    request = Request([(token * token) % 61 for token in range(58)], 7 if target.emulated else 40)
    requests = [request, replace(request, prompt=request.prompt[:9], sampling=Sampling(seed=7, temperature=1.5))]
    alone = [plain_tokens(runner, each) for each in requests]
    updates = answers(open_scheduler(runner, target.config("draft=mtp", "ddtree.adaptive=false")), requests)
    assert list(map(tokens_of, updates)) == alone
    assert all(each[-1].drafted for each in updates)
    assert target.emulated or sum(each[-1].accepted for each in updates) > 0
