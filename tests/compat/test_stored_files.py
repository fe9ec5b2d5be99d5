"""The files that release 0.1.0 itself stored open whole, and are used."""

import json
from functools import reduce
from pathlib import Path
from unittest import mock

import numpy as np
import optuna
import pytest
import torch
import yaml
from luce.engine.experts.tiers import Tier
from luce.engine.loading import load_runner, open_scheduler, prepare
from luce.engine.requests import Request
from luce.optimizations.dflash.train.learner import Learner

from compat.example import MOE, RELEASED, TINY, TRAIN, TUNE, UNFINISHED, USER_CONFIGS, luce, value_at
from luce.conf.compose import load_config
from luce.tune.profiles import resolve_config


def contains(found, stored):
    """Whether every stored value is found in its place. More keys may have joined them."""
    if isinstance(stored, dict):
        return all(key in found and contains(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(contains, found, stored))
    return found == stored


def stored_profile(name):
    return yaml.safe_load((RELEASED / f"home/profiles/{name}.yaml").read_text())


def reply_to(prompt, *overrides):
    config = load_config([*TINY, *overrides])
    prepared, weights = prepare(config)
    with load_runner(prepared.build, config, weights)[0] as runner:
        return list(open_scheduler(runner, config).generate(Request(prompt, 40)))


def test_user_configs_compose_to_the_same_values(example):
    values, expected = luce("config", *USER_CONFIGS, "profile=none", "--json"), example["user configs"]
    assert {key: value_at(values, key) for key in expected} == expected


@pytest.mark.parametrize("name", ["chat", "card"])
def test_a_profile_opens_whole(example, name):
    assert contains(luce("profiles", "show", name, "--json"), stored_profile(name))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("chat", ["profile=chat", "hardware=one-core"]),
        ("chat", [*TINY, "draft=lookup"]),
        ("card", ["profile=card", "hardware=rtx3090", "draft=lookup"]),
    ],
    ids=["named", "best for the machine", "GPU"],
)
def test_a_profiles_values_apply(example, name, overrides):
    config, stored = resolve_config(overrides), stored_profile(name)
    assert (config.profile, config.model.name) == (name, stored["model"]["choice"])
    assert {key: reduce(getattr, key.split("."), config) for key in stored["values"]} == stored["values"]


@pytest.mark.slow
def test_a_study_resumes_with_its_trials(example, luce_home):
    """A study is named after its conditions. Those include the kernels' source, so the stored ones stand in here."""

    def trials(name):
        study = optuna.load_study(study_name=name, storage=f"sqlite:///{luce_home}/studies/{name}.db")
        return [(trial.params, trial.values, trial.user_attrs) for trial in study.trials]

    studies = example["studies"]
    names = [stage["study"] for stage in studies["stages"].values()]
    before = list(map(trials, names))
    kernels, _, serving = json.loads(studies["conditions"])
    with mock.patch.multiple(
        "luce.tune.tuner", kernel_conditions=lambda *_: kernels, serving_conditions=lambda *_: serving
    ):
        again = luce(*TUNE, "--json")
        assert contains(again["stages"], studies["stages"]) and list(map(trials, names)) == before
        assert contains(again["measurements"]["defaults"], stored_profile("chat")["measurements"]["defaults"])

        further = luce(*TUNE, "tune.trials=3", "tune.serving_share=0", "--json")
    assert contains(further["stages"]["kernels"], {"study": names[0], "verdicts": {"timed": 3}})
    after = trials(names[0])
    assert after[: len(before[0])] == before[0]
    assert {params["kernels.cpu.rows_at_once"] for params, values, _ in after if values} == {1, 2, 3}


def test_a_bench_run_compares_with_its_baseline_and_opens_whole(example, luce_home):
    report = luce("bench", "report", "first", "bench.baseline=before", "--json")
    assert contains(report["scores"], example["bench scores"])
    luce("bench", "regrade", "first")
    luce("bench", "baseline", "copy", "first")
    stored = json.loads((RELEASED / "home/bench/runs/first.json").read_text())
    assert contains(json.loads((luce_home / "bench/baselines/copy.json").read_text()), stored)


def test_a_drafter_drafts_the_tokens_that_it_learned(example):
    prompt = list(b"0123456789" * 3)
    plain, drafted = reply_to(prompt), reply_to(prompt, "draft=tiny-dflash", "ddtree.adaptive=false")
    assert [token for each in drafted for token in each.tokens] == [token for each in plain for token in each.tokens]
    assert drafted[-1].accepted > 0 and len(drafted) < len(plain)


def test_a_drafter_scores_as_it_did_and_can_be_trained_further(example):
    further = ["train.start=tiny-dflash.gguf", "train.output=further.gguf", "train.steps=1", "train.learning_rate=1e-9"]
    assert luce(*TRAIN, *further, "--json")["score"] == pytest.approx(example["drafter score"], rel=0.1)


def test_training_resumes_from_its_step_weights_and_optimizer_state(example, luce_home):
    [saved] = [torch.load(path) for path in luce_home.glob("training/*/learning.pt")]
    step, states = Learner.step, {}

    def observed(learner, batch, number, done):
        states[number] = json.loads(json.dumps(learner.state(), default=torch.Tensor.tolist))
        step(learner, batch, number, done)

    with mock.patch.object(Learner, "step", observed):
        result = luce(*TRAIN, *UNFINISHED, "--json")
    assert (saved["step"], list(states), result["steps"]) == (3, [3, 4, 5], 6)
    for name, weight in saved["weights"].items():
        assert np.allclose(states[3]["weights"][name], weight, rtol=1e-5, atol=1e-7)
    for optimizer in ("muon", "adam"):
        assert states[3][optimizer]["state"] == json.loads(
            json.dumps(saved[optimizer]["state"], default=torch.Tensor.tolist)
        )
    assert Path(result["path"]).exists() and not list(luce_home.glob("training/*/*"))


def test_expert_counts_place_the_experts_and_go_on_growing(example, luce_home):
    [path] = luce_home.glob("experts/*.json")
    counts = np.array(json.loads(path.read_text())["uses"])
    config = resolve_config(MOE)
    prepared, weights = prepare(config)
    with load_runner(prepared.build, config, weights)[0] as runner:
        resident = runner.experts.tier == Tier.DEVICE
        assert 0 < resident.sum() < len(counts) and counts[resident].min() >= counts[~resident].max()
        list(open_scheduler(runner, config).generate(Request([1, 2, 3], 4)))
    added = np.array(json.loads(path.read_text())["uses"]) - counts
    assert added.min() >= 0 and added.sum() > 0
