"""The tuner chooses the sizes of expert offload, and its profile adapts to less free memory."""

import json
from dataclasses import replace

import pytest

from luce.conf import detect
from luce.conf.compose import load_config
from luce.conf.detect.device import GIB
from luce.engine.experts.offload import Location
from luce.engine.experts.slots import all_experts, bytes_of
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.sources.resolve import header_for
from luce.pipeline import generate, plan_memory
from luce.tune.profiles.offload_sizes import HOST_GB, RESIDENT, largest_sizes, lowered_sizes
from luce.tune.profiles.resolve import resolve_config
from luce.tune.profiles.values import with_values
from luce.tune.search.candidates import candidate_for
from luce.tune.search.space import Declarations
from luce.tune.trials.serving_evaluator import ServingEvaluator
from support.engine import open_runner
from support.machines import fit, nvidia
from support.tiny import tiny_model
from support.tuning import searching, tuned

LARGE = ["model=qwen3.6-35b-a3b", "draft=none", "hardware=rtx2080ti", "experts.offload=true"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("offloaded"), "qwen35moe", types="Q8_0", layers=4)


@pytest.fixture(scope="module")
def large():
    config = load_config(LARGE)
    return generate(network_of(header_for(config.model)), config).manifest


@pytest.fixture
def machine(monkeypatch):
    """Sets the GiB that are free of a card's 11, and of the host's 16."""
    cpu = detect.this_cpu()

    def leave(device, host):
        fit(monkeypatch, nvidia(total_bytes=11 * GIB, free_bytes=int(device * GIB)))
        monkeypatch.setattr(detect, "this_cpu", lambda: replace(cpu, total_bytes=16 * GIB, free_bytes=int(host * GIB)))

    return leave


def choices(manifest, **given):
    config = with_values(load_config(LARGE), given)
    return Declarations(config).space(config, given, largest_sizes(manifest, config)).choices


def test_the_sizes_offered_fill_the_machine_and_keep_the_context(large, machine):
    machine(11, 16)
    offered, config = choices(large), load_config(LARGE)
    assert offered[RESIDENT][0] is offered[HOST_GB][0] is None
    plans = [plan_memory(large, with_values(config, {RESIDENT: share})) for share in offered[RESIDENT]]
    assert {(plan.problem, plan.context) for plan in plans} == {(None, 131072)}
    assert plans[1].total > 0.995 * (plans[1].capacity - plans[1].headroom)
    # The second share fills the card too, since the cache for the experts on disk then comes on top of it.
    assert plans[1].experts == plans[2].experts > plans[3].experts > plans[4].experts
    assert 14 * GIB < max(offered[HOST_GB][1:]) * 1e9 < 15 * GIB
    machine(9, 12)
    assert choices(large) == offered  # or the study would not resume


def test_no_size_offered_is_above_the_user_s(large, machine):
    machine(11, 16)
    offered = choices(large, **{RESIDENT: 0.1, HOST_GB: 5.0})
    assert (offered[RESIDENT], offered[HOST_GB]) == ([0.1, 0.09, 0.08, 0.06], [5, 4.25, 3.5, 2])


def test_sizes_are_lowered_to_what_is_free(large, machine):
    config = load_config([*LARGE, "experts.resident=0.3", "experts.host_gb=100"])
    machine(11, 16)
    assert lowered_sizes(large, config) == {}  # the host's experts need far less than that
    machine(8, 6)
    lowered = lowered_sizes(large, config)
    plan = plan_memory(large, with_values(config, lowered), 8 * GIB)
    assert (plan.problem, plan.context) == (None, 32768) and plan.total > 7.9 * GIB
    assert 5 * GIB < bytes_of(plan.expert_slots.host) < 5.5 * GIB


def test_a_candidate_needs_free_memory_and_a_size_of_its_own(model, machine):
    config = load_config([f"model={model.path}", "hardware=cpu", "experts.offload=true"])
    half, same, more = (candidate_for(config, model, {RESIDENT: share}) for share in (0.5, 0.51, 0.75))
    assert half.digest == same.digest != more.digest
    machine(0, more.plan.total / GIB)
    with pytest.raises(LuceError, match=r"too little memory is free for experts\.resident=0\.75"):
        candidate_for(config, model, {RESIDENT: 0.75})


@pytest.mark.parametrize(
    ("entry", "cause"), [("kv.context: {choices: [1]", "cannot be relative"), (f"{RESIDENT}: {{choices: [2]", "share")]
)
def test_a_wrong_relative_entry_is_reported(tmp_path, entry, cause):
    (tmp_path / "space.yaml").write_text(entry + ", relative: true}")
    config = load_config([f"tune.space={tmp_path / 'space.yaml'}"])
    with pytest.raises(LuceError, match=rf"space\.yaml:1: .*{cause}"):
        Declarations(config).space(config, {}, {RESIDENT: 1})


@pytest.mark.slow
def test_a_profile_holds_the_fastest_size_and_the_counts_of_use(model, tmp_path, luce_home, monkeypatch, capsys):
    serve, served = ServingEvaluator.time, {}

    def fastest_with_half(evaluator, candidate, compiled):
        share = candidate.config.experts.resident
        if share not in served:
            served[share] = serve(evaluator, candidate, compiled)
        return served[share].model_copy(update={"first_token_ms": 1 if share == 0.5 else 2, "token_ms": 1})

    monkeypatch.setattr(ServingEvaluator, "time", fastest_with_half)
    words = searching(tmp_path, model.path, {RESIDENT: {"choices": [1, 2 / 3], "relative": True}})
    # Beyond the first interval, in which the prompt uses all of these few experts.
    result, _ = tuned(capsys, [*words, "experts.resident=0.75", "tune.requests=1", "tune.reply_tokens=48", "profile=p"])
    assert (set(served), result["values"][RESIDENT]) == ({0.5, 0.75}, 0.5)
    assert sorted(path.name for path in luce_home.glob("profiles/*")) == ["p.experts.json", "p.html", "p.yaml"]
    assert not (luce_home / "experts").exists()

    uses = json.loads((luce_home / "profiles" / "p.experts.json").read_text())["uses"]
    assert 0 < max(uses) < 56  # at most one for each of the workload's passes, and none for a trial's checks
    config = resolve_config(["profile=p", "hardware=cpu"])
    with open_runner(config, model) as runner:
        placed = [
            count for count, location in zip(uses, runner.experts.location, strict=True) if location == Location.DEVICE
        ]
    assert sorted(placed) == sorted(uses)[12:] != sorted(uses)[:12]

    plan, expert = plan_memory(runner.manifest, config), min(all_experts(runner.manifest))
    capsys.readouterr()
    short = resolve_config(["profile=p", "hardware=cpu", f"hardware.memory_gib={(plan.total - 3.5 * expert) / GIB}"])
    assert "Too little memory is free for experts.resident=0.5" in capsys.readouterr().err
    with open_runner(short, model) as runner:
        assert ((runner.experts.location == Location.DEVICE).sum(), runner.pages.size) == (8, plan.pages)
    with pytest.raises(LuceError, match="does not fit"):
        open_runner(resolve_config(["profile=p", "hardware=cpu", "hardware.memory_gib=0.001"]), model)
