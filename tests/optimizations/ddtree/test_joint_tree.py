"""Prompt lookup and a drafter feed one tree: how it is built, that it is lossless, and when the drafter is skipped."""

from dataclasses import replace

import pytest

from luce.engine.runtime.library import NativeError
from luce.engine.runtime.runner import Outputs, Sampling, ScheduledSequence
from luce.engine.scheduling.requests import Grammar, Request
from luce.engine.speculation import speculator
from luce.engine.speculation.ngram_index import Index
from luce.engine.speculation.trees import Continuation, TreeInput, TreeLimits
from luce.models.families import network_of
from luce.pipeline import open_scheduler
from support.drafters import open_drafter, random_drafter
from support.speculation import answers, plain_tokens, tokens_of
from support.targets import EACH_KIND
from support.tiny import tiny_model

FIXED = "ddtree.adaptive=false"
PROMPT = list(range(20, 40))
ROOT = 5


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joint")
    model = tiny_model(folder, "qwen35", vocab=288, ffn=256)
    return model, random_drafter(folder / "drafter.gguf", model, quant="Q8_0", layers=1, window=48, sliding=[0])


@pytest.fixture(scope="module", params=EACH_KIND)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def runner(target, files):
    model, drafter = files
    with target.runner(network_of(model.header), model, f"draft={drafter}") as runner:
        runner.load_drafter(open_drafter(drafter, model))
        yield runner


@pytest.fixture
def tree_for(runner, files):
    """Returns a function that makes the input of a tree for a new sequence."""
    drafter, sequences = open_drafter(files[1], files[0]).drafter, []

    def tree_for(nodes, tokens=(), probability=1.0, *, drafts=True):
        sequences.append(runner.new_sequence())
        runner.forward([ScheduledSequence(sequences[-1], PROMPT[:3])])
        scheduled = ScheduledSequence(sequences[-1], [ROOT] * (1 + nodes), range(-1, nodes), Outputs.ALL)
        block = [ROOT] + [drafter.mask_token] * (drafter.block - 1) if drafts else None
        continuation = Continuation(tokens, [probability] * len(tokens))
        return TreeInput(scheduled, block, TreeLimits(2, 16, 0, nodes), continuation=continuation)

    yield tree_for
    for sequence in sequences:
        runner.release(sequence)


def paths_of(result):
    paths = [()]
    for token, parent in zip(result.tokens[1:], result.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return paths[1:]


def test_a_token_of_both_sources_is_one_node_with_the_mixtures_probability(runner, tree_for):
    [alone] = runner.speculate([tree_for(3)], verify=False)
    assert alone.parents == [-1, 0, 0, 0]  # a random drafter is too unsure to go deeper
    (first, second, third), drafted = alone.tokens[1:], alone.probabilities
    [joint] = runner.speculate([tree_for(16, [second], 0.25)], verify=False)
    assert [path[0] for path in paths_of(joint) if len(path) == 1][:3] == [second, first, third]
    assert len(set(paths_of(joint))) == 16
    assert joint.probabilities[:2] == pytest.approx([0.25 + 0.75 * drafted[1], 0.75 * drafted[0]], rel=1e-3)


def test_the_chain_goes_below_the_drafters_depth_and_needs_no_block(runner, tree_for):
    chain = list(range(100, 120))
    trees = [tree_for(6, chain, 0.9, drafts=False), tree_for(24, chain, 0.9), tree_for(0, drafts=False)]
    bare, joint, empty = runner.speculate(trees, verify=False)
    assert bare.tokens == [ROOT, *chain[:6]] and bare.probabilities == pytest.approx([0.9**n for n in range(1, 7)])
    assert joint.tokens[:21] == [ROOT, *chain] and len(joint.tokens) == 25
    assert all(len(path) <= 2 for path in paths_of(joint)[20:])
    assert empty.tokens == [ROOT]


@pytest.mark.parametrize(("token", "probability"), [(288, 0.5), (-1, 0.5), (1, 0.0), (1, float("nan"))])
def test_a_chain_that_cannot_be_is_refused(runner, tree_for, token, probability):
    with pytest.raises(NativeError, match="a lookup's"):
        runner.speculate([tree_for(3, [token], probability)])


def copying(length):
    """A bias makes the model repeat the prompt's last token, so its reply is one long copy."""
    return Request([*PROMPT, *[9] * 40], length, Sampling(logit_bias={9: 100.0}))


def test_a_tree_grows_beyond_its_budget_only_for_a_copy(target, runner, files):
    def step_lengths(length, *settings):
        scheduler = open_scheduler(runner, target.config(f"draft={files[1]}", FIXED, "ddtree.budget=3", *settings))
        return [len(update.tokens) for update in scheduler.generate(copying(length))]

    assert step_lengths(49) == [1, 48]  # batch.tree_tokens
    assert step_lengths(49, "draft.lookup.max_nodes=23") == [1, 24, 24]
    assert max(step_lengths(6, "draft.lookup.joint=false")) <= 4


@pytest.mark.parametrize("setting", [FIXED, "ddtree.adaptive=true"])
def test_copies_and_other_requests_together_get_their_plain_tokens(target, runner, files, setting):
    length = 6 if target.emulated else 40
    # With two likely tokens the text repeats itself often, so the lookup is right at some nodes and wrong at others.
    sampled = Sampling(seed=3, temperature=1.0, frequency_penalty=0.1, logit_bias={9: 30.0, 10: 29.0})
    requests = [copying(length), replace(copying(length), sampling=sampled), Request(PROMPT, length)]
    for extra in ([], [Request(PROMPT, length, grammar=Grammar("start: /(ab-){40}/"))]):
        expected = [plain_tokens(runner, request) for request in requests + extra]
        updates = answers(open_scheduler(runner, target.config(f"draft={files[1]}", setting)), requests + extra)
        assert [tokens_of(each) for each in updates] == expected
        assert updates[0][-1].accepted > 0


class StepLog:
    """Records each step's blocks, on a clock at which a draft costs half a pass and tokens cost nothing."""

    def __init__(self, runner, monkeypatch):
        self.now, self.blocks = 0.0, []
        forward, speculate = runner.forward, runner.speculate
        monkeypatch.setattr(runner, "forward", lambda batch: self._record(0) or forward(batch))
        monkeypatch.setattr(runner, "speculate", lambda trees: self._record(bool(trees[0].block)) or speculate(trees))
        monkeypatch.setattr(speculator, "step_clock", lambda _: lambda: self.now)

    def _record(self, blocks):
        self.blocks.append(blocks)
        self.now += 1 + blocks / 2


@pytest.mark.parametrize("target", EACH_KIND[:1], indirect=True)
def test_the_drafter_is_skipped_during_a_long_copy(target, runner, files, monkeypatch):
    log = StepLog(runner, monkeypatch)
    updates = list(open_scheduler(runner, target.config(f"draft={files[1]}")).generate(copying(900)))
    assert [len(update.tokens) for update in updates[-6:-1]] == [48] * 5 and not any(log.blocks[-6:-1])


@pytest.mark.parametrize("target", EACH_KIND[:1], indirect=True)
def test_a_useless_drafter_costs_little_and_is_still_tried(target, runner, files, monkeypatch):
    log = StepLog(runner, monkeypatch)
    config = target.config(f"draft={files[1]}", "draft.lookup.joint=false")
    tokens = tokens_of(open_scheduler(runner, config).generate(Request(PROMPT, 400, Sampling(1, 1.0))))
    assert log.now < 1.02 * len(tokens) and any(log.blocks[200:])


@pytest.mark.parametrize("target", EACH_KIND[:1], indirect=True)
def test_short_requests_do_not_each_pay_for_a_trial_of_a_useless_drafter(target, runner, files, monkeypatch):
    log = StepLog(runner, monkeypatch)
    scheduler = open_scheduler(runner, target.config(f"draft={files[1]}", "draft.lookup.joint=false"))
    for seed in range(40):
        if seed == 20:  # by now the first savings are spent
            log.now, log.blocks = 0.0, []
        list(scheduler.generate(Request(PROMPT, 30, Sampling(seed, 1.0))))
    assert log.now < 1.01 * 20 * 30 and sum(log.blocks) >= 3


@pytest.mark.parametrize("target", EACH_KIND[:1], indirect=True)
def test_a_pause_seldom_searches_the_text_and_still_finds_a_copy(target, runner, files, monkeypatch):
    StepLog(runner, monkeypatch)
    searches, matches = [], Index.matches
    monkeypatch.setattr(Index, "matches", lambda index, count: searches.append(1) or matches(index, count))
    scheduler = open_scheduler(runner, target.config(f"draft={files[1]}"))
    steps = list(scheduler.generate(Request(PROMPT, 200, Sampling(1, 1.0))))
    assert len(searches) < len(steps) / 3
    # A negative penalty makes one token take over, but only after a while.
    steps = list(scheduler.generate(Request(PROMPT, 300, Sampling(1, 1.0, frequency_penalty=-0.7))))
    lengths = [len(update.tokens) for update in steps]
    assert max(lengths[:16]) <= 2 and max(lengths) > 16
