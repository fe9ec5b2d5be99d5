"""A reply keeps its slot between two of its requests, and a grammar's compilation holds up no other request."""

import json
import threading
from dataclasses import replace

from luce.engine.scheduling.constraints import Grammars
from luce.engine.scheduling.requests import Finish, Grammar, Pause, Request
from luce.engine.scheduling.scheduler import Scheduler
from support.engine import tiny_runner
from support.overload import chained_schema

FIRST = Request([1, 2, 3], 20, pause=Pause(after=4), keeps_slot=True)


def steps(scheduler, count):
    return [update for _ in range(count) for update in scheduler.step()]


def test_a_continuation_goes_before_the_requests_that_wait(weights):
    with tiny_runner(weights, slots=1) as runner:
        scheduler = Scheduler(runner)
        scheduler.submit(0, FIRST)
        scheduler.submit(1, Request([4, 5], 50))
        paused = steps(scheduler, 10)
        assert [update.key for update in paused] == [0] * 4 and paused[-1].finish is Finish.PAUSED
        scheduler.submit(2, replace(FIRST, prompt=[1, 2, 3, 7], max_tokens=3, pause=Pause(), replaces=0))
        assert [update.key for update in steps(scheduler, 10)] == [2] * 3
        scheduler.cancel(2)
        assert [update.key for update in steps(scheduler, 50)] == [1] * 50
        assert not scheduler.busy and runner.slots.free == 1


def test_a_finished_request_gives_up_its_pages_when_the_cache_is_full(weights):
    with tiny_runner(weights, pages=3, slots=2) as runner:
        scheduler = Scheduler(runner)
        scheduler.submit(0, Request([4, 5], 150))
        scheduler.submit(1, FIRST)
        assert sum(update.key == 0 for update in steps(scheduler, 150)) == 150
        assert not scheduler.busy and runner.pages.free == 3
        scheduler.submit(2, replace(FIRST, replaces=1))
        assert len(steps(scheduler, 4)) == 4


def test_others_decode_while_a_grammar_compiles(weights, monkeypatch):
    may_finish, compile_now = threading.Event(), Grammars.constraint
    monkeypatch.setattr(Grammars, "constraint", lambda *arguments: may_finish.wait(30) and compile_now(*arguments))
    with tiny_runner(weights) as runner:
        scheduler = Scheduler(runner)
        scheduler.submit(0, Request([1], 5, grammar=Grammar('start: "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"')))
        scheduler.submit(1, Request([2], 5))
        assert [update.key for update in steps(scheduler, 8)] == [1] * 5
        may_finish.set()
        updates = []
        while scheduler.busy:
            updates += scheduler.step()
        assert updates[-1].key == 0 and updates[-1].finish is Finish.LENGTH


def test_the_engine_compiles_a_schema_that_would_overflow_a_workers_stack(weights):
    grammar = Grammar(f"start: answer\nanswer: %json {json.dumps(chained_schema(1500))}")
    with tiny_runner(weights) as runner:
        [update] = Scheduler(runner).generate(Request([1], 1, grammar=grammar))
        assert update.finish is Finish.LENGTH
