"""A request's prompt logprobs, its `min_tokens`, and the repetition penalty over its prompt."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from luce.conf.schema.serve import PrefixCacheConfig
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.runtime.logprobs import logprobs_of
from luce.engine.runtime.runner import Sampling, ScheduledSequence
from luce.engine.runtime.sampling_reference import sample
from luce.engine.scheduling.requests import Finish, Request
from luce.engine.scheduling.scheduler import Scheduler
from support.engine import tiny_runner


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(600), k=length)


def token_by_token(runner, prompt):
    sequence, expected = runner.new_sequence(), []
    for token, following in pairwise(prompt):
        runner.forward([ScheduledSequence(sequence, [token])])
        expected.append(logprobs_of(runner.logits()[0], following, 2))
    runner.release(sequence)
    return expected


@pytest.mark.parametrize("pages", [40, 5])
def test_prompt_logprobs_do_not_depend_on_the_batch_or_the_cache(weights, pages):
    requests = [Request(prompt_of(length), 70, logprobs=1, prompt_logprobs=2) for length in (150, 1, 60, 150)]
    with tiny_runner(weights, pages=pages, slots=4) as runner:
        expected = [token_by_token(runner, request.prompt) for request in requests]
        scheduler = Scheduler(runner, prefill_chunk_tokens=48, prefixes=PrefixCache(runner, PrefixCacheConfig()))
        plain = [list(scheduler.generate(replace(request, prompt_logprobs=None))) for request in requests]
        for key, request in enumerate(requests):
            scheduler.submit(key, request)
        updates = []
        while scheduler.busy:
            updates += scheduler.step()
    for key in range(len(requests)):
        first, *rest = (update.logprobs for update in plain[key])
        assert [update.logprobs for update in updates if update.key == key] == [expected[key] + first, *rest]


@pytest.mark.parametrize(("min_tokens", "continues"), [(0, 0), (5, 0), (5, 2)])
def test_a_stop_token_waits_for_min_tokens(weights, min_tokens, continues):
    request = Request(prompt_of(9), 20, Sampling(logit_bias={7: 100}), frozenset({7}), continues=continues)
    with tiny_runner(weights) as runner:
        updates = list(Scheduler(runner).generate(replace(request, min_tokens=min_tokens)))
    assert (len(updates), updates[-1].finish) == (min_tokens - continues + 1, Finish.STOP)


def test_the_repetition_penalty_counts_the_prompt(weights):
    sampling, prompt = Sampling(repetition_penalty=50, frequency_penalty=0.1), prompt_of(250)
    with tiny_runner(weights) as runner:
        tokens, rows = [], []
        for update in Scheduler(runner).generate(Request(prompt, 30, sampling)):
            tokens += update.tokens
            rows += map(np.copy, runner.sampled_logits(0))
    assert tokens == [sample(row, sampling, 0, tokens[:index], prompt) for index, row in enumerate(rows)]
    assert tokens != [sample(row, sampling, 0, tokens[:index]) for index, row in enumerate(rows)]
