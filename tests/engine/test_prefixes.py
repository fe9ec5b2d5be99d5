"""The prefix cache saves work and never changes a token, however small its budgets and however damaged its files."""

import random
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from luce.conf.schema.serve import PrefixCacheConfig
from luce.engine.prefixes import write_back
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.prefixes.files import DiskStore
from luce.engine.runtime.runner import Sampling
from luce.engine.scheduling.requests import Finish, Pause, Request
from luce.engine.scheduling.scheduler import Scheduler
from support.engine import tiny_build, tiny_runner
from support.speculation import answers, plain_tokens, tokens_of
from support.tiny import tiny_model

SAMPLING = Sampling(seed=1, temperature=1.0)


def text(count, seed):
    return random.Random(seed).choices(range(600), k=count)


SYSTEM = text(150, 0)


@pytest.fixture(scope="module", params=["hybrid", "attention"])
def model(request, weights, tmp_path_factory):
    return weights if request.param == "hybrid" else tiny_model(tmp_path_factory.mktemp("llama"), "llama", types="Q8_0")


@pytest.fixture(scope="module")
def cold(model):
    with tiny_runner(model) as runner:
        yield lambda request: plain_tokens(runner, request)


@contextmanager
def cached(model, folder=None, identity="build", pages=16, slots=4, **options):
    with tiny_runner(model, pages=pages, slots=slots) as runner:
        prefixes = PrefixCache(runner, PrefixCacheConfig(**options), identity, folder and DiskStore(folder))
        yield Scheduler(runner, prefixes=prefixes)
        assert (runner.pages.available, runner.slots.available) == (pages, slots)


def request_for(prompt, *snapshots):
    return Request(prompt, 6, SAMPLING, snapshots=(len(SYSTEM), *snapshots))


def ask(scheduler, cold, request):
    """Returns the conversation with its reply, and how many prompt tokens came from the cache."""
    updates = list(scheduler.generate(request))
    assert tokens_of(updates) == cold(request)
    return request.prompt + tokens_of(updates), updates[-1].cached


@pytest.mark.parametrize("room", [{}, {"pages": 7, "slots": 1}, {"device_gb": 0}], ids=["device", "tight", "ram"])
def test_each_turn_prefills_only_what_is_new(model, cold, room):
    with cached(model, **room) as scheduler:
        history, resumed = ask(scheduler, cold, request_for(SYSTEM + text(20, 1)))
        assert resumed == 0
        for turn in range(4):
            ask(scheduler, cold, Request(text(300, 10 + turn), 3))
            known = len(history) - 1
            history, resumed = ask(scheduler, cold, request_for(history + text(37, turn)))
            assert resumed == known
        assert ask(scheduler, cold, request_for(SYSTEM + text(40, 99)))[1] == len(SYSTEM)


def test_one_slot_needs_no_ram_to_go_on(model, cold):
    with cached(model, slots=1, ram_gb=0) as scheduler:
        history, _ = ask(scheduler, cold, request_for(SYSTEM))
        assert ask(scheduler, cold, request_for(history + [5] * 9))[1] == len(history) - 1


def test_a_repeat_and_a_shorter_prompt_still_get_their_logits(model, cold):
    prompt = SYSTEM + text(70, 1)
    with cached(model) as scheduler:
        ask(scheduler, cold, request_for(prompt, 219))
        assert ask(scheduler, cold, request_for(prompt, 219))[1] == 219
        assert ask(scheduler, cold, request_for(SYSTEM))[1] < len(SYSTEM)


def test_where_two_prompts_diverge_the_third_resumes_and_the_log_says_why(weights, capsys):
    with cached(weights) as scheduler:
        resumed = [list(scheduler.generate(Request(SYSTEM + [n] * 50, 2)))[-1].cached for n in range(3)]
        assert resumed == [0, 0, len(SYSTEM)]
        assert scheduler.prefixes.report().misses == {"new": 1, "no_snapshot": 1, "diverged": 1}
    assert "a prompt of 200 tokens resumes after 0 (150 match)" in capsys.readouterr().err


def test_an_evicted_text_is_reported_as_such(model, cold):
    with cached(model, pages=5, ram_gb=0) as scheduler:
        for prompt in (SYSTEM, text(300, 1), SYSTEM):
            ask(scheduler, cold, request_for(prompt))
        assert scheduler.prefixes.report().misses == {"new": 2, "evicted": 1}


def test_running_requests_share_the_pages_of_their_prefix(model, cold):
    requests = [request_for(SYSTEM + text(20, seed)) for seed in range(4)]
    with cached(model, pages=11) as scheduler:
        ask(scheduler, cold, requests[0])
        for key, request in enumerate(requests):
            scheduler.submit(key, request)
        assert len(scheduler.step()) == 4  # each alone takes three pages
        while scheduler.busy:
            scheduler.step()


def test_a_pause_and_a_cancelled_prefill_lose_nothing(model, cold):
    request = Request(text(400, 1), 12, replace(SAMPLING, frequency_penalty=2.0))
    with cached(model) as scheduler:
        scheduler.submit(0, request)
        scheduler.step()
        scheduler.cancel(0)
        first = list(scheduler.generate(replace(request, pause=Pause(after=5))))
        assert (first[-1].cached, first[-1].finish) == (128, Finish.PAUSED)
        rest = list(scheduler.generate(replace(request, prompt=request.prompt + tokens_of(first), continues=5)))
        assert rest[-1].cached == 404 and (tokens_of(first) + tokens_of(rest))[:12] == cold(request)


@settings(max_examples=25)
@given(
    st.sampled_from([None, 0, 1e-4]),
    st.sampled_from([0, 1.5e-4, 5e-4]),
    st.integers(1, 3),
    st.lists(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 250), st.integers(1, 70)), max_size=3), max_size=7),
)
def test_any_traffic_gets_cold_tokens_within_the_budgets(model, cold, tmp_path_factory, device, ram, slots, rounds):
    budgets, known, folder = (
        {"device_gb": device, "ram_gb": ram, "disk_gb": 4e-4},
        [SYSTEM],
        tmp_path_factory.mktemp("p"),
    )
    with cached(model, folder, pages=8, slots=slots, min_tokens=8, **budgets) as scheduler:
        for number, wave in enumerate(rounds):
            prompts = [known[pick % len(known)][:kept] + text(more, pick) for pick, kept, more in wave]
            requests = [Request(each, 40, SAMPLING, snapshots=(len(each) // 2,)) for each in prompts]
            for request, updates in zip(requests, answers(scheduler, requests), strict=True):
                assert tokens_of(updates) == cold(request)
                known.append(request.prompt + tokens_of(updates))
            if number % 2:
                list(scheduler.prefixes.save())
            used = scheduler.prefixes.report().bytes | {"disk": sum(file.stat().st_size for file in folder.iterdir())}
            assert all(budgets[f"{at}_gb"] is None or used[at] <= 1e9 * budgets[f"{at}_gb"] for at in used)


@pytest.fixture
def saved(model, cold, tmp_path):
    """Saves a conversation to disk, and returns the request for its next turn."""
    with cached(model, tmp_path) as scheduler:
        history, _ = ask(scheduler, cold, request_for(SYSTEM + text(60, 1)))
        list(scheduler.prefixes.save())
    return request_for(history + text(40, 2))


def test_it_survives_a_restart_for_the_same_build_alone(model, cold, tmp_path, saved, capsys):
    with cached(model, tmp_path) as scheduler:
        assert ask(scheduler, cold, saved)[1] == 215
    with cached(model, tmp_path, identity="another") as scheduler:
        assert ask(scheduler, cold, saved)[1] == 0
    assert "damaged" not in capsys.readouterr().err


def sizes_in(folder):
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.suffix != ".lock"}


@pytest.mark.parametrize("identity", ["build", "another"])
def test_two_servers_share_one_disk_budget(model, cold, tmp_path, saved, identity):
    budget = 1.6 * sum(sizes_in(tmp_path).values())
    options = {"folder": tmp_path, "disk_gb": budget / 1e9}
    with cached(model, **options) as first, cached(model, identity=identity, **options) as second:
        for seed, scheduler in enumerate([first, second, first, second]):
            ask(scheduler, cold, request_for(text(200, 50 + seed)))
            list(scheduler.prefixes.save())
            assert budget / 2 < sum(sizes_in(tmp_path).values()) <= budget
        ask(first, cold, saved)
        assert "damaged" not in first.prefixes.report().misses


def test_a_server_does_not_save_while_another_does(model, cold, tmp_path):
    with cached(model, tmp_path) as first, cached(model, tmp_path, identity="another") as second:
        for scheduler in (first, second):
            ask(scheduler, cold, request_for(SYSTEM))
        saving, waiting = first.prefixes.save(), second.prefixes.save()
        next(saving), next(waiting), next(waiting)
        assert len(sizes_in(tmp_path)) == 1
        saving.close()
        next(waiting)
        assert len(sizes_in(tmp_path)) == 2


def test_files_of_other_builds_make_room(model, cold, tmp_path, saved):
    before = sizes_in(tmp_path)
    with cached(model, tmp_path, identity="another", disk_gb=1.02e-9 * sum(before.values())) as scheduler:
        ask(scheduler, cold, request_for(SYSTEM + text(60, 1)))
        list(scheduler.prefixes.save())
    after = sizes_in(tmp_path).keys()
    assert len(after) == len(before) and not after & before.keys()


DAMAGES = {
    "cut short": lambda file, _: file.write_bytes(file.read_bytes()[:-100]),
    "empty": lambda file, _: file.write_bytes(b""),
    "one bit": lambda file, _: file.write_bytes((data := file.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
    "a bad header": lambda file, _: file.write_bytes(b"\xff" * 40 + file.read_bytes()[40:]),
    "gone": lambda file, _: file.unlink(),
    "another's": lambda file, other: file.write_bytes(other.read_bytes()),
}


@pytest.mark.parametrize("while_running", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_a_miss(model, cold, tmp_path, saved, damage, while_running, capsys):
    suffix = "state" if tiny_build(model).manifest.sizes.state_slot else "page"
    files = sorted(tmp_path.glob(f"*.{suffix}"), key=lambda file: file.stat().st_mtime_ns)

    def corrupt():
        DAMAGES[damage](files[0], files[1])

    if not while_running:
        corrupt()
    with cached(model, tmp_path) as scheduler:
        if while_running:
            corrupt()
        assert ask(scheduler, cold, saved)[1] == (len(SYSTEM) if suffix == "state" else 0)
    assert ("damaged" in capsys.readouterr().err) == (damage != "gone")


def test_a_disk_that_fails_is_a_notice(model, cold, tmp_path, capsys):
    (folder := tmp_path / "prefixes").mkdir()
    with cached(model, folder) as scheduler:
        history, _ = ask(scheduler, cold, request_for(SYSTEM))
        folder.rmdir()
        folder.touch()
        list(scheduler.prefixes.save())
        assert ask(scheduler, cold, request_for([*history, 1]))[1] == len(history) - 1
    assert "cannot save" in (logged := capsys.readouterr().err) and str(folder) in logged


@pytest.mark.parametrize("model", ["hybrid"], indirect=True)
def test_a_snapshot_is_written_back_beside_the_decode_steps_of_others(model, cold, monkeypatch):
    monkeypatch.setattr(write_back, "MIN_BYTES", 0)
    with cached(model, slots=3) as scheduler:
        history, _ = ask(scheduler, cold, Request(text(40, 1), 3))
        ask(scheduler, cold, Request(text(40, 2), 3))
        scheduler.submit(1, Request(text(5, 3), 600))
        scheduler.step()

        copy_out, may_copy = scheduler._runner.copy_out, threading.Event()

        def slow_copy_out(number, *, is_state):
            assert threading.current_thread() is not threading.main_thread() and may_copy.wait(60)
            return copy_out(number, is_state=is_state)

        with monkeypatch.context() as patch:
            patch.setattr(scheduler._runner, "copy_out", slow_copy_out)
            # One slot is for the request, and one is for its snapshot.
            scheduler.submit(2, Request(text(60, 4), 1, snapshots=(50,)))
            assert [[update.key for update in scheduler.step()] for _ in range(5)] == [[1]] * 5
            may_copy.set()
            while not any(update.key == 2 for update in scheduler.step()):
                pass
        scheduler.cancel(1)
        assert scheduler.prefixes.report().bytes["ram"] == 2 * scheduler._runner.copy_bytes(is_state=True)
        assert ask(scheduler, cold, Request(history + text(9, 5), 6, SAMPLING))[1] == len(history) - 1
