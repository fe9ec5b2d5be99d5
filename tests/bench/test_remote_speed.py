"""`luce bench speed` against a URL. Figures are checked against each other, never against a speed."""

import json
import threading
from statistics import median

import pytest

from luce.bench.remote.exchange import Reply, Usage
from luce.bench.remote.speed import sample_of


def test_the_wait_for_the_first_token_is_no_part_of_decode_speed():
    sample = sample_of(Reply(usage=Usage(reply=101), pieces=40, first_seconds=30, seconds=32))
    assert (sample.first_token_ms, sample.decode_tokens_per_second) == (30_000, 50)


@pytest.mark.parametrize(("shown", "speed"), [("Hm.", 150), ("", 50)])
def test_reasoning_that_is_not_shown_is_no_part_of_it_either(shown, speed):
    reply = Reply(reasoning=shown, usage=Usage(reply=301, reasoning=200), pieces=40, first_seconds=30, seconds=32)
    assert sample_of(reply).decode_tokens_per_second == speed


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_one_to_eight_users_each_get_a_prompt_that_no_cache_holds(served, luce_bench, api):
    served.engine.says("Once upon a time " * 9)
    served.engine.pause = 0.001
    words = (f"bench.url={served.url}", f"bench.api={api}", "bench.context=40", "bench.reply_tokens=64")
    loads = json.loads(luce_bench("speed", *words, "bench.rounds=1", "--json"))["loads"]
    assert [(load["users"], len(load["samples"])) for load in loads] == [(1, 1), (2, 2), (4, 4), (8, 8)]
    samples = loads[-1]["samples"]
    assert {sample["reply_tokens"] for sample in samples} == {64}
    for figure in ("first_token_ms", "decode_tokens_per_second"):
        assert loads[-1][figure] == median(sample[figure] for sample in samples)
    openings = [prompt[:40] for prompt in served.engine.prompts]
    assert len(set(openings)) == len(openings)


def test_users_ask_at_once_and_a_reply_in_one_piece_has_no_decode_speed(foreign, luce_bench):
    together = threading.Barrier(3, timeout=60)

    def answer(body):
        if len(foreign.bodies) > 2:  # after the probe and the warm-up
            together.wait()
        return "Once upon a time"

    foreign.answer = answer
    report = luce_bench("speed", f"bench.url={foreign.url}", "bench.users=3", "bench.rounds=2").splitlines()
    users, *_, decode, total = report[3].split()
    assert (users, decode, total, len(foreign.bodies)) == ("3", "-", "-", 8)


def test_a_refused_request_gives_no_figure(foreign, luce_bench):
    foreign.answer = lambda body: (400, "too long") if "story" in str(body) else "No."
    assert "400 (too long)" in luce_bench.fault("speed", f"bench.url={foreign.url}")
