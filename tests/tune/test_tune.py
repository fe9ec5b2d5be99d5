"""`luce tune` from end to end through the kernel stage, on a tiny model."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from luce.cli.main import main
from luce.compat.settings import with_current_keys
from luce.conf.compose import load_config
from luce.conf.schema.tune import ObjectiveWeights
from luce.errors import LuceError
from luce.pipeline import generate
from luce.tune.profiles.record import Speed
from luce.tune.profiles.resolve import resolve_config
from luce.tune.profiles.values import with_values
from luce.tune.search import candidates, loop
from luce.tune.search.ab_test import median_of
from luce.tune.trials import kernel_evaluator
from support.drafters import random_drafter
from support.tiny import tiny_model
from support.tuning import searching, tuned

PANEL = "kernels.cpu.panel_m"
FORWARD = "model->backend->forward(*batch, sampled);"
# The planted kernels are chosen by the thread count at run time, so that one build holds them all.
# Any other count is slow.
FAST, WRONG, CRASHES, HANGS, REFUSED, SLOWER, SLOW_WHEN_LONG, WRONG_WHEN_LONG = range(1001, 1009)
PLANTED = f"""
    int variant = model->options.threads;
    if (variant < {FAST} || variant == {SLOWER}) usleep(variant < {FAST} ? 30000 : 90000);
    if (variant == {CRASHES}) abort();
    if (variant == {HANGS}) sleep(600);
    int cached = batch->sequences[0].cached;
    if (variant == {SLOW_WHEN_LONG}) usleep(cached < 1000 ? 10000 : 150000);
    if ((variant != {WRONG} || cached == 0) && (variant != {WRONG_WHEN_LONG} || cached < 1000)) {FORWARD}
"""


@pytest.fixture
def settings(tmp_path):
    model = tiny_model(tmp_path, "llama", types="Q8_0", layers=1)
    return lambda space: [*searching(tmp_path, model.path, space), "tune.serving_share=0"]


@pytest.fixture
def default_units():
    return load_config(["hardware=cpu"]).hardware.compute_units


@pytest.fixture
def planted(monkeypatch):
    def plant(network, config):
        if config.hardware.compute_units == REFUSED:
            raise LuceError("too much shared memory; use less")
        project = generate(network, config)
        api = project.files["common/api.cpp"]
        assert FORWARD in api
        api = "#include <stdlib.h>\n#include <unistd.h>\n" + api.replace(FORWARD, PLANTED)
        api = api.replace("open_backend(*options)", "open_backend({options->pages, options->slots, 1, 0})")
        return replace(project, files={**project.files, "common/api.cpp": api})

    monkeypatch.setattr(candidates, "generate", plant)


def test_the_fastest_right_candidate_is_saved_and_then_used(settings, planted, capsys):
    words = settings({"hardware.compute_units": [WRONG, CRASHES, FAST, HANGS, REFUSED]})
    result, log = tuned(capsys, [*words, "profile=coding", "tune.trial_seconds=4", "batch.tree_tokens=32"])
    assert result["stages"]["kernels"]["verdicts"] == {"timed": 2, "wrong": 1, "failed": 2, "refused": 1}
    assert f"(hardware.compute_units={WRONG}): is wrong" in log
    assert f"(hardware.compute_units={CRASHES}): crashed" in log
    assert f"(hardware.compute_units={HANGS}): took more than" in log
    assert with_current_keys(result["values"]) == {"hardware.compute_units": FAST, "batch.tree_tokens": 32}
    assert result["measurements"]["beat_defaults"]
    assert result["measurements"]["random_weights"]

    model = words[1]
    for overrides in (["profile=coding"], [model]):
        config = resolve_config([*overrides, "hardware=cpu"])
        assert (config.profile, f"model={config.model.source}", config.hardware.compute_units) == (
            "coding",
            model,
            FAST,
        )
    # Nothing is planted in this build, so it would really start a thousand threads.
    quick = ["hardware=cpu", "hardware.compute_units=1", "bench.tokens=1", "bench.context=8"]
    bench, _ = tuned(capsys, ["bench", "speed", "profile=coding", *quick])
    assert (bench["profile"], bench["model"]) == ("coding", config.model.name)


@pytest.mark.slow
def test_from_a_poor_start_the_defaults_are_saved_when_nothing_beats_them(settings, planted, default_units, capsys):
    result, _ = tuned(capsys, [*settings({"hardware.compute_units": [SLOWER]}), f"hardware.compute_units={SLOWER}"])
    assert with_current_keys(result["values"]) == {"hardware.compute_units": default_units}
    assert (result["measurements"]["beat_defaults"], result["speedup"]) == (False, 1)
    assert resolve_config([f"profile={result['name']}", "hardware=cpu"]).hardware.compute_units == default_units


def test_an_agent_s_kernels_are_timed_and_checked_at_its_context(settings, planted, default_units, capsys):
    words = [*settings({"hardware.compute_units": [SLOW_WHEN_LONG, WRONG_WHEN_LONG]}), "tune.workload=agent"]
    result, log = tuned(capsys, [*words, "kv.context=3072"])
    assert "also at a context of 1,536 tokens" in log
    assert f"(hardware.compute_units={WRONG_WHEN_LONG}): is wrong" in log
    assert with_current_keys(result["values"]) == {"hardware.compute_units": default_units, "kv.context": 3072}
    measured = result["measurements"]
    assert measured["workload_context"] == 1536 and measured["defaults"]["at_workload_context"]["one_row_ms"] >= 30


def test_the_score_weighs_both_contexts_and_a_median_covers_both():
    def times(ms):
        return {"one_row_ms": ms, "few_rows_ms": ms, "prefill_tokens_per_second": 1e3 / ms}

    runs = [Speed(**times(short), at_workload_context=times(long)) for short, long in ((1, 20), (4, 16), (0.5, 10))]
    assert median_of(runs) == Speed(**times(1), at_workload_context=times(16))
    assert median_of(runs).score(ObjectiveWeights()) == pytest.approx(16**0.75)
    assert median_of([Speed(**times(2))] * 2).score(ObjectiveWeights()) == pytest.approx(2)


def test_a_winner_that_loses_the_ab_test_is_not_saved(settings, planted, default_units, capsys):
    result, log = tuned(capsys, [*settings({"hardware.compute_units": [FAST]}), "tune.min_gain=1000000"])
    assert "A/B testing" in log
    assert with_current_keys(result["values"]) == {"hardware.compute_units": default_units}


@pytest.mark.parametrize("ahead", [0, 3])
@pytest.mark.slow
def test_candidates_with_the_same_source_cost_no_trial(settings, monkeypatch, capsys, ahead):
    runs = []
    run_trial = kernel_evaluator.run_trial
    monkeypatch.setattr(kernel_evaluator, "run_trial", lambda *job, **kw: runs.append(job) or run_trial(*job, **kw))
    monkeypatch.setattr(loop, "builds_ahead", lambda config: ahead)
    ignoring = lambda network, config: generate(network, with_values(config, {PANEL: 32}))  # noqa: E731
    monkeypatch.setattr(candidates, "generate", ignoring)
    result, _ = tuned(capsys, settings({PANEL: [48, 96]}))
    assert result["stages"]["kernels"]["verdicts"] == {"timed": 1, "same": 2}
    assert len(runs) == 1


@pytest.mark.slow
def test_a_drafter_s_step_is_timed_and_counts_in_the_score(settings, tmp_path, capsys):
    words = settings({"hardware.compute_units": [1]})
    drafter = random_drafter(tmp_path / "drafter.gguf", words[1].removeprefix("model="), layers=1)
    result, log = tuned(capsys, [*words, f"draft={drafter}", "draft.residency=request", "tune.trials=1"])
    speed, weights = Speed(**result["measurements"]["defaults"]), ObjectiveWeights(0, 1, 0)
    assert speed.score(weights) == pytest.approx(speed.speculation_ms) and "speculation" in log
    result, _ = tuned(capsys, [*words, f"draft={drafter}", "tune.trials=1", "tune.workload_context=3000"])
    speed = Speed(**result["measurements"]["defaults"])
    assert speed.score(ObjectiveWeights(0, 1, 0, 1)) == pytest.approx(speed.at_workload_context.speculation_ms)


@pytest.mark.slow
def test_a_killed_study_resumes_with_its_finished_trials(settings, capsys):
    words = [*settings({"hardware.compute_units": [1, 2, 3, 4, 5]}), "tune.trials=4"]
    command = [sys.executable, "-c", "from luce.cli.main import main; main()", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        finished = next(line for line in process.stderr if line.startswith("Trial 2"))
        process.kill()
    result, log = tuned(capsys, words)
    assert "holds 2 of tune.trials=4" in log
    assert re.findall(r"Trial (\d)", log) == ["3", "4"]
    assert re.search(r"\(.*?\): ", finished)[0] not in log
    assert result["stages"]["kernels"]["verdicts"] == {"timed": 4}


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("profile=../escape", "cannot name a profile"),
        ("tune.verify_tokens=65", "batch.outputs"),
        ("tune.workload_context=4096", "raise kv.context"),
        ("tune.trials=0", "tune.trials"),
        ("tune.space=missing.yaml", "there is no file"),
        (f"hardware.compute_units={CRASHES}", "default settings crashed"),
    ],
)
def test_a_fault_is_one_line_and_saves_nothing(settings, planted, capsys, luce_home, word, cause):
    assert main([*settings({"batch.tokens": [64]}), word]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not list(luce_home.glob("profiles/*"))


def test_a_run_says_whether_it_ran_out_of_time(settings, capsys):
    words = settings({"hardware.compute_units": [1, 2, 3]})
    assert main([*words, "tune.minutes=0"]) == 0
    assert "ran out of time: it stopped the kernels stage after 1 trials" in capsys.readouterr().out
    result, _ = tuned(capsys, [*words, "tune.minutes=0"])
    assert result["stages"]["kernels"]["out_of_time"]
    assert result["defaults"] == with_current_keys(result["values"])
    result, log = tuned(capsys, [*words, "tune.minutes=0.001", "tune.trials=1"])
    assert not result["stages"]["kernels"]["out_of_time"] and "out of time" not in log
