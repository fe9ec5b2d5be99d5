"""Speculation gives the tokens of plain decoding, whatever is proposed and however it is sampled."""

import re
from dataclasses import replace

import pytest

from luce.engine.runtime.runner import Outputs, Sampling, ScheduledSequence
from luce.engine.scheduling.requests import Finish, Grammar, Request
from luce.engine.scheduling.scheduler import Scheduler
from luce.engine.speculation.trees import TreeInput
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.text.tokenizer import Tokenizer
from luce.pipeline import open_scheduler
from support.drafters import random_drafter
from support.speculation import SHAPES, Scripted, answers, plain_tokens, tokens_of
from support.targets import CPU, EMULATED, GPUS, MEGAKERNELS
from support.tiny import tiny_model

FIXED = "ddtree.adaptive=false"
SAMPLINGS = {
    "greedy": Sampling(),
    "seeded": Sampling(seed=7, temperature=0.9, top_k=20, top_p=0.95, min_p=0.01),
    "penalised": Sampling(
        3, 0.7, presence_penalty=0.5, frequency_penalty=0.3, repetition_penalty=1.2, logit_bias={9: 2.0}
    ),
}
# It ends just before a page boundary. With so few distinct tokens, a random drafter and a lookup get some accepted.
PROMPT = [(token * token + 3 * token) % 61 for token in range(58)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lossless")
    model = tiny_model(folder, "qwen35", vocab=288, ffn=256)
    return model, random_drafter(folder / "drafter.gguf", model, quant="Q8_0", layers=1, window=48, sliding=[0])


@pytest.fixture(scope="module", params=[CPU, EMULATED[0], *GPUS[:2], MEGAKERNELS[2]])
def target(request):
    return request.param


@pytest.fixture(scope="module")
def runner(target, files):
    model, drafter = files
    with target.runner(network_of(model.header), model, f"draft={drafter}") as runner:
        yield runner


@pytest.fixture(scope="module")
def texts(runner):
    """Returns, for each sampler, a request and its tokens without speculation."""
    requests = {name: Request(PROMPT, 25, sampling) for name, sampling in SAMPLINGS.items()}
    return {name: (request, plain_tokens(runner, request)) for name, request in requests.items()}


def scripted(target, runner, tokens, shape):
    decoder = Scripted(runner, target.config("draft=lookup", FIXED), PROMPT + tokens, shape)
    return Scheduler(runner, decoder=decoder)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_pattern_of_acceptance_gives_the_same_tokens(target, runner, texts, shape):
    shape, each_step = SHAPES[shape]
    for request, expected in list(texts.values())[2 * target.emulated :]:
        updates = list(scripted(target, runner, expected, shape).generate(request))
        assert tokens_of(updates) == expected
        assert [len(update.tokens) for update in updates] == [1] + [each_step] * (24 // each_step)
        assert updates[-1].accepted == 24 - 24 // each_step and updates[-1].finish is Finish.LENGTH


def test_a_stop_inside_a_block_ends_the_text_there(target, runner, texts, monkeypatch):
    request, expected = texts["seeded"]
    stop = next(index for index in (9, 10, 8) if expected[index] not in expected[:index])
    scheduler = scripted(target, runner, expected, SHAPES["all"][0])
    kept, release = [], runner.release
    monkeypatch.setattr(runner, "release", lambda sequence: (kept.extend(sequence.tokens), release(sequence)))
    updates = list(scheduler.generate(replace(request, stop_tokens=frozenset({expected[stop]}))))
    assert kept == PROMPT + expected[:stop]
    assert tokens_of(updates) == expected[: stop + 1] and updates[-1].finish is Finish.STOP
    assert runner.pages.free == runner.pages.size


def test_a_copy_waits_for_the_commit_of_the_step_before_it(runner):
    sequence = runner.new_sequence()
    runner.forward([ScheduledSequence(sequence, PROMPT[:3])])
    runner.speculate([TreeInput(ScheduledSequence(sequence, [1, 2], [-1, 0], Outputs.ALL), forced_length=2)])
    at_once = runner.copy_out(sequence.slot, is_state=True).tobytes()
    runner.logits()  # which waits for the device
    assert runner.copy_out(sequence.slot, is_state=True).tobytes() == at_once
    runner.release(sequence)


@pytest.mark.parametrize(
    "settings",
    [(FIXED,), (FIXED, "ddtree.budget=0"), (FIXED, "draft=lookup"), (), ("draft.residency=request", FIXED)],
    ids=["tree", "chain", "lookup", "adaptive", "loaded for each request"],
)
def test_requests_that_speculate_together_get_the_tokens_that_they_get_alone(target, runner, files, texts, settings):
    scheduler = open_scheduler(runner, target.config(f"draft={files[1]}", "draft.lookup.min_match=1", *settings))
    count = 7 if target.emulated else 25
    updates = answers(scheduler, [replace(request, max_tokens=count) for request, _ in texts.values()])
    if "draft.residency=request" in settings:
        with pytest.raises(LuceError, match="weights of this pass are not loaded"):
            plain_tokens(runner, texts["greedy"][0])
        open_scheduler(runner, target.config(f"draft={files[1]}"))
    assert [tokens_of(each) for each in updates] == [expected[:count] for _, expected in texts.values()]
    assert sum(each[-1].drafted for each in updates) > 0
    assert all(each[-1].accepted == count - len(each) for each in updates)
    if settings == (FIXED,):
        assert sum(each[-1].accepted for each in updates) > 0


@pytest.mark.parametrize("draft", ["drafter", "lookup"])
def test_a_grammar_and_log_probabilities_are_those_of_plain_decoding(target, runner, files, texts, draft):
    grammar, count = Grammar("start: /([ab]{2}-){40}/"), 7 if target.emulated else 25
    requests = [replace(each, max_tokens=count, logprobs=2) for each, _ in texts.values()]
    requests[1:] = [replace(each, grammar=grammar) for each in requests[1:]]
    alone = [list(Scheduler(runner).generate(each)) for each in requests]
    config = target.config(f"draft={files[1] if draft == 'drafter' else draft}", "draft.lookup.min_match=1", FIXED)
    together = answers(open_scheduler(runner, config), requests)
    assert list(map(tokens_of, together)) == list(map(tokens_of, alone))
    assert re.fullmatch("([ab]{2}-)+[ab]*", Tokenizer(files[0].header).decode(tokens_of(together[1])))
    assert together[1][-1].drafted > 0
    for ours, plain in zip(together, alone, strict=True):
        found, expected = ([each.logprob for update in run for each in update.logprobs] for run in (ours, plain))
        assert len(found) == count and found == pytest.approx(expected, abs=0 if target.is_cpu else 0.1)


def test_a_tree_ends_where_min_tokens_allows_a_stop(target, runner):
    request = Request(PROMPT, 25, Sampling(logit_bias={9: 100.0}), frozenset({9}), min_tokens=5)
    never_stops = plain_tokens(runner, Request(PROMPT, 25, request.sampling, request.stop_tokens, min_tokens=25))
    for shape, _ in SHAPES.values():
        assert tokens_of(scripted(target, runner, never_stops, shape).generate(request)) == [*never_stops[:5], 9]
