"""The space, the study's proposals, and the A/B test, with no build."""

from itertools import product

import numpy as np
import pytest

from luce.bench import host
from luce.codegen.gpu import w8a8
from luce.conf.compose import load_config
from luce.conf.detect.device import Device
from luce.conf.schema.hardware import Backend
from luce.conf.schema.tune import ObjectiveWeights, TuneConfig
from luce.errors import LuceError
from luce.tune.profiles.record import Speed
from luce.tune.search.ab_test import ab_test, beats, median_of
from luce.tune.search.space import Declarations, Space
from luce.tune.search.study import Outcome, TrialStatus, open_study, tuning_lock
from luce.tune.tuner import require_present

SPACE = Space({"a": [2, 1, 4], "b": [False, True], "c": ["x", "y"]})


def speed(ms):
    return Speed(one_row_ms=ms, few_rows_ms=ms, prefill_tokens_per_second=1e3 / ms)


def timed(values):
    score = values["a"] + values["b"] + (values["c"] == "x")
    return Outcome(status=TrialStatus.timed, detail="", score=score, accepted=True)


def load_space(config, **given):
    return Declarations(config).space(config, given, {})


@pytest.mark.parametrize("hardware", ["cpu", "rtx3090"])
def test_the_shipped_spaces_offer_valid_choices(hardware):
    space = load_space(load_config([f"hardware={hardware}"]))
    assert space.choices
    assert all(len(choices) > 1 for choices in space.choices.values())


@pytest.mark.parametrize("hardware", ["rtx3090", "h100"])
def test_no_shipped_choice_moves_a_trials_prompt_to_or_from_the_w8a8_gemm(hardware):
    """Its rounding differs by more than `tune.tolerance`, so every such candidate would be rejected as wrong."""

    def takes_w8a8(*words):
        config = load_config([f"hardware={hardware}", *words])
        return config.kernels.gpu.w8a8.enabled and config.tune.context >= w8a8.min_tokens(config)

    choices = load_space(load_config([f"hardware={hardware}"])).choices
    words = [f"{key}={value}" for key in choices if "w8a8" in key or "tokens" in key for value in choices[key]]
    expected = takes_w8a8()
    assert words
    assert [word for word in words if takes_w8a8(word) != expected] == []


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        (["draft=lookup"], {"ddtree.budget", "ddtree.width", "draft.lookup.min_match"}),
        (["draft=smollm2-135m-dflash"], {"ddtree.budget", "draft.block", "draft.residency"}),
        (["tune.lossy=true"], {"kv.type"}),
        (["tune.workload=agent"], {"batch.tokens", "kv.context", "prefix_cache.ram_gb"}),
        (["pflash.mode=auto"], {"pflash.keep", "pflash.threshold"}),
    ],
)
def test_a_setting_is_searched_only_where_it_matters(words, keys):
    plain = ["model=smollm2-135m", "hardware=cpu", "draft=none"]
    assert not keys & load_space(load_config(plain)).choices.keys()
    assert keys <= load_space(load_config([*plain, *words])).choices.keys()


@pytest.mark.parametrize(
    ("words", "losses"),
    [
        (["kv.type=f16", "pflash.keep=0.1"], {}),
        (["kv.value_type=q4_0"], {"kv.value_type": "q4_0"}),
        (["kv.type=q8_0"], {"kv.type": "q8_0"}),
    ],
)
def test_only_the_settings_in_force_count_as_lossy(words, losses):
    config = load_config(["hardware=cpu", *words])
    assert Declarations(config).losses(config) == losses


def test_a_space_starts_from_the_configs_own_values(tmp_path):
    path = tmp_path / "space.yaml"
    path.write_bytes("\ufeff# à essayer\r\nbatch.rows: [64, '128', 64]\r\n\r\nbatch.outputs: [8, 16]".encode())
    space = load_space(load_config([f"tune.space={path}", "batch.tokens=100", "batch.outputs=16"]))
    assert space.choices == {"batch.tokens": [100, 64, 128], "batch.outputs": [16, 8]}


@pytest.mark.parametrize("line", ["batch.tokns: [1]", "batch.tokens: []", "batch.tokens: 4", "batch.tokens: [4, wide]"])
def test_a_fault_in_a_space_is_reported_by_line(tmp_path, line):
    path = tmp_path / "space.yaml"
    path.write_text(f"batch.outputs: [8]\n{line}\n")
    with pytest.raises(LuceError, match=r"space\.yaml:2: .*batch\.tok"):
        load_space(load_config([f"tune.space={path}"]))


def test_a_study_proposes_the_defaults_then_every_other_point_once():
    proposed = []
    with open_study(None, SPACE, "conditions") as study:
        while trial := study.propose():
            proposed.append(tuple(trial.params[key] for key in "abc"))
            study.record(trial, timed(trial.params))
        assert study.best() == {"a": 1, "b": False, "c": "y"}
    assert proposed[0] == (2, False, "x")
    assert sorted(proposed) == sorted(product(*SPACE.choices.values()))


def test_a_study_resumes_only_under_the_same_conditions(tmp_path, monkeypatch):
    monkeypatch.setenv("LUCE_HOME", str(tmp_path / "chez moi? 100%41 #é"))
    with open_study(None, SPACE, "one card") as study:
        trial = study.propose()
        study.record(trial, timed(trial.params))
        study.propose()
    with open_study(None, SPACE, "one card") as study:
        assert study.spent() == 1
        assert (tmp_path / "chez moi? 100%41 #é" / "studies" / f"{study.name}.db").exists()
        while trial := study.propose():
            study.record(trial, timed(trial.params))
        assert study.spent() == 12
    with open_study(None, SPACE, "another card") as study:
        assert study.spent() == 0


def test_two_searches_do_not_run_at_once():
    with tuning_lock(), pytest.raises(LuceError, match="another `luce tune`"), tuning_lock():
        pass


def test_a_damaged_study_and_a_bad_url_are_reported(luce_home):
    with open_study(None, SPACE, 1) as study:
        name = study.name
    path = luce_home / "studies" / f"{name}.db"
    path.unlink()
    path.write_text("not a database " * 100)
    with pytest.raises(LuceError, match="delete it"), open_study(None, SPACE, 1):
        pass
    with pytest.raises(LuceError, match=r"tune\.storage"), open_study("study.db", SPACE, 1):
        pass


def test_the_score_follows_the_weights():
    times = Speed(one_row_ms=2, few_rows_ms=8, prefill_tokens_per_second=2000)
    assert times.score(ObjectiveWeights(3, 3, 0)) == pytest.approx(4)
    assert times.score(ObjectiveWeights(0, 0, 1)) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("defaults", "challenger", "won"),
    [
        ([10, 10.2, 9.9, 10.1], [9.5, 9.6, 9.4, 9.7], True),
        ([10, 10.2, 9.0, 10.1], [9.5, 9.6, 9.4, 9.7], False),  # within the noise
        ([10, 10, 10, 10], [9.95, 9.95, 9.95, 9.95], False),  # below tune.min_gain
        ([10, 10, 10, 10], [11, 11, 11, 11], False),
    ],
)
def test_a_challenger_wins_only_beyond_the_noise(defaults, challenger, won):
    slow, fast = ab_test([map(speed, defaults).__next__, map(speed, challenger).__next__], 4)
    assert beats([run.one_row_ms for run in fast], [run.one_row_ms for run in slow], TuneConfig()) is won
    assert median_of(fast).one_row_ms == pytest.approx(np.median(challenger))


def test_a_machine_that_speeds_up_does_not_decide_the_ab_test():
    clock = iter(range(20, 0, -1)).__next__
    first, second = ab_test([clock, clock], 4)
    assert sum(first) == sum(second)


@pytest.mark.parametrize(
    ("card", "found"),
    [(None, "no CUDA GPU"), (("NVIDIA H100", "sm_90"), "H100"), (("NVIDIA GeForce RTX 3060", "sm_86"), "3060")],
)
def test_hardware_that_is_not_present_is_refused(monkeypatch, card, found):
    hardware = load_config(["hardware=rtx3090"]).hardware
    monkeypatch.setattr(host.detect, "devices", lambda _: [Device(Backend.cuda, *card, 82, 1, 1)] if card else [])
    with pytest.raises(LuceError, match=f"cannot tune for rtx3090.*{found}"):
        require_present(hardware)
    card = ("NVIDIA GeForce RTX 3090", "sm_86")
    require_present(hardware)
