import random
from collections import defaultdict
from dataclasses import replace

import pytest

from luce.engine.runtime.runner import Sampling, ScheduledSequence
from luce.engine.scheduling import scheduler as scheduler_module
from luce.engine.scheduling.priority import MAX_DEFERRED_STEPS, SHORT_REPLY_TOKENS
from luce.engine.scheduling.relevance import Rankings
from luce.engine.scheduling.requests import Finish, Request
from luce.engine.scheduling.scheduler import Scheduler
from support.engine import tiny_runner


def request(length, max_tokens, seed=0):
    sampling = Sampling(seed=seed, temperature=1.0, top_k=40, frequency_penalty=0.5 * (seed % 2))
    return Request(random.Random(seed).choices(range(600), k=length), max_tokens, sampling)


def alone(weights, request):
    """Returns the request's tokens from passes of one token each, with no scheduler."""
    sampling = replace(request.sampling, generated_from=len(request.prompt))
    with tiny_runner(weights) as runner:
        sequence, tokens = runner.new_sequence(), list(request.prompt)
        while len(tokens) < len(request.prompt) + request.max_tokens:
            [sampled] = runner.forward([ScheduledSequence(sequence, [tokens[sequence.cached]], sampling=sampling)])
            tokens += sampled if sequence.cached == len(tokens) else []
        return tokens[len(request.prompt) :]


def drain(scheduler):
    tokens = defaultdict(list)
    while scheduler.busy:
        for update in scheduler.step():
            tokens[update.key] += update.tokens
    return tokens


@pytest.mark.parametrize(("pages", "slots", "preempts"), [(40, 12, False), (40, 2, False), (5, 4, True)])
def test_requests_together_get_the_tokens_that_they_get_alone(weights, pages, slots, preempts):
    requests = [request(length, 80, seed) for seed, length in enumerate([60, 1, 64, 200, 63, 5, 7, 9, 11, 13])]
    with tiny_runner(weights, pages=pages, slots=slots) as runner:
        scheduler = Scheduler(runner, prefill_chunk_tokens=48)
        for key, each in enumerate(requests):
            scheduler.submit(key, each)
        together = drain(scheduler)
        assert (runner.pages.free, runner.slots.free, scheduler.preemptions > 0) == (pages, slots, preempts)
    assert together == {key: alone(weights, each) for key, each in enumerate(requests)}


@pytest.mark.parametrize("seed", range(3))
def test_random_arrivals_and_cancellations_leak_nothing(weights, seed):
    rng, wanted, cancelled, got = random.Random(seed), {}, set(), defaultdict(list)
    with tiny_runner(weights, pages=4, slots=3) as runner:
        scheduler = Scheduler(runner, prefill_chunk_tokens=16)
        for key in range(25):
            wanted[key] = rng.randint(1, 70)
            scheduler.submit(key, request(rng.randint(1, 150), wanted[key], key))
            if rng.random() < 0.4:
                cancelled.add(victim := rng.randint(0, key))
                scheduler.cancel(victim)
            for update in [update for _ in range(rng.randint(0, 30)) for update in scheduler.step()]:
                assert update.key not in cancelled
                got[update.key] += update.tokens
        for key, tokens in drain(scheduler).items():
            got[key] += tokens
        assert all(len(got[key]) == count for key, count in wanted.items() if key not in cancelled)
        assert (runner.pages.free, runner.slots.free) == (4, 3)


def test_a_long_prompt_holds_up_neither_decoding_nor_short_prompts(weights):
    with tiny_runner(weights) as runner:
        scheduler = Scheduler(runner, prefill_chunk_tokens=64)
        scheduler.submit(0, request(3, 200))
        for _ in range(SHORT_REPLY_TOKENS):
            scheduler.step()
        scheduler.submit(1, request(320, 1))
        scheduler.submit(2, request(10, 1))
        steps = [[update.key for update in scheduler.step()] for _ in range(11)]
    assert steps == [[2], *[[0], []] * 4, [0], [1]]


def record_passes(runner, monkeypatch):
    """Returns a list that gets the number of tokens of each forward pass."""
    passes, forward = [], runner.forward

    def recording(batch, *arguments, **options):
        passes.append(sum(len(each.tokens) for each in batch))
        return forward(batch, *arguments, **options)

    monkeypatch.setattr(runner, "forward", recording)
    return passes


def test_no_chunk_of_a_long_prefill_runs_during_a_short_request(weights, monkeypatch):
    long, short = request(600, 3), request(20, 16, seed=1)
    with tiny_runner(weights) as runner:
        scheduler, passes = Scheduler(runner, prefill_chunk_tokens=64), record_passes(runner, monkeypatch)
        scheduler.submit(0, long)
        scheduler.step()
        scheduler.submit(1, short)
        tokens = drain(scheduler)
    assert passes[:18] == [128, 20, *[1] * 15, 128]
    assert tokens == {0: alone(weights, long), 1: alone(weights, short)}


def test_an_endless_stream_of_short_requests_does_not_starve_a_long_prefill(weights):
    with tiny_runner(weights) as runner:
        scheduler = Scheduler(runner, prefill_chunk_tokens=64)
        scheduler.submit(0, request(320, 1))
        scheduler.submit(1, request(5, 10))
        finished = []
        for _ in range(5 * (MAX_DEFERRED_STEPS + 2)):
            for update in scheduler.step():
                finished += [update.key] if update.finish else []
                if update.finish and update.key:
                    scheduler.submit(1, request(5, 10))
    assert finished.index(0) > 10


@pytest.mark.parametrize(("words", "waits"), [(10_000, True), (10, False)])
def test_pflash_scoring_waits_for_a_short_request_if_its_text_is_long(weights, words, waits):
    class EndlessScorer:
        passes = 0

        def rank(self, text, question):
            while True:
                self.passes += 1
                yield

    with tiny_runner(weights) as runner:
        scheduler = Scheduler(runner, rankings=Rankings(scorer := EndlessScorer()))
        scheduler.rankings.submit(7, "text " * words, "question")
        scheduler.submit(0, request(5, 10))
        while not any(update.finish for update in scheduler.step()):
            pass
        assert (scorer.passes == 0) == waits
        before = scorer.passes
        scheduler.step()
        assert scorer.passes == before + 1


def test_a_short_request_is_backfilled_only_while_older_requests_block_the_head_of_the_queue(weights):
    with tiny_runner(weights, pages=10) as runner:
        scheduler, finished = Scheduler(runner), []
        scheduler.submit(0, request(250, 30))
        scheduler.submit(1, request(600, 1))
        scheduler.submit(2, request(10, 4))
        for key in range(3, 100):  # a short request is always running
            while not (ended := [update.key for update in scheduler.step() if update.finish]):
                pass
            finished += ended
            if 1 in finished:
                break
            scheduler.submit(key, request(10, 4))
    assert finished[0] == 2 and finished[-1] == 1 and len(finished[finished.index(0) :]) <= 4


def test_a_stop_token_or_the_cap_ends_a_request(weights):
    plain = request(10, 12)
    tokens = alone(weights, plain)
    with tiny_runner(weights) as runner:
        capped = list(Scheduler(runner).generate(plain))
        stopped = list(Scheduler(runner).generate(replace(plain, stop_tokens=frozenset({tokens[5]}))))
    assert [update.finish for update in capped] == [None] * 11 + [Finish.LENGTH]
    assert [token for update in stopped for token in update.tokens] == tokens[: tokens.index(tokens[5]) + 1]
    assert stopped[-1].finish is Finish.STOP


def test_a_request_may_fill_the_cache_but_not_exceed_it(weights):
    with tiny_runner(weights, pages=1) as runner:
        assert len(list(Scheduler(runner).generate(request(60, 4)))) == 4
        with pytest.raises(ValueError, match="larger than the cache"):
            Scheduler(runner).submit(0, request(60, 5))


def test_decode_time_leaves_out_everyones_prefill(weights, monkeypatch):
    """On this test's clock, each token of a pass takes one second."""
    token_counts = []
    monkeypatch.setattr(scheduler_module, "perf_counter", lambda: float(sum(token_counts)))
    with tiny_runner(weights) as runner:
        forward = runner.forward
        monkeypatch.setattr(
            runner, "forward", lambda batch: token_counts.extend(len(each.tokens) for each in batch) or forward(batch)
        )
        scheduler = Scheduler(runner)
        scheduler.submit(0, request(20, 6))
        updates = scheduler.step()
        scheduler.submit(1, request(300, 1))
        while scheduler.busy:
            updates += scheduler.step()
    assert {u.key: (u.prompt_ms, u.predicted_ms) for u in updates} == {0: (20e3, 5e3), 1: (300e3, 0)}
