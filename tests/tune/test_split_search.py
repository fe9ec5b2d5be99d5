"""`luce tune` searches a split model's cut and threads, and the profile keeps its devices."""

import pytest

from luce.conf.compose import load_config
from luce.tune.profiles.resolve import resolve_config
from luce.tune.profiles.values import value_of, with_values
from luce.tune.search.space import Declarations
from luce.tune.trials.serving_evaluator import ServingEvaluator
from support.tiny import tiny_model
from support.tuning import searching, tuned


def choices_for(*settings, cores=None):
    config = load_config(["model=smollm2-135m", *settings])
    return Declarations(config).space(config, {}, {"split.threads": cores} if cores else {}).choices


def test_a_cpu_beside_a_gpu_adds_the_cut_the_threads_and_its_own_kernels():
    alone, split = choices_for("hardware=rtx3060"), choices_for("split.devices=rtx3060,cpu", cores=6)
    assert {key.rpartition(".")[0] for key in split.keys() - alone.keys()} == {"split", "kernels.cpu"}
    assert (split["split.threads"], split["split.shift"][0]) == ([None, 5, 4, 3], 0)
    assert choices_for("split.devices=rtx3060,rtx3060").keys() - alone.keys() == {"split.shift"}


def test_experts_on_the_cpu_add_the_threads_and_the_streaming_in_place_of_promotion():
    copied = choices_for("hardware=rtx3060", "experts.offload=true")
    on_cpu = choices_for("hardware=rtx3060", "experts.device=cpu", cores=6)
    added = {key for key in on_cpu.keys() - copied.keys() if not key.startswith("kernels.cpu.")}
    assert added == {"split.threads", "experts.stream_tokens"} and "kernels.cpu.panel_m" in on_cpu
    assert copied.keys() - on_cpu.keys() == {"experts.cache", "experts.moves", "experts.interval"}


def test_a_list_is_kept_as_the_command_line_spells_it():
    values = {"split.devices": "cpu,cpu", "split.layers": "20,10", "draft.sliding": None}
    config = with_values(load_config(["model=smollm2-135m", "hardware=cpu"]), values)
    assert config.split.layers == [20, 10] and {key: value_of(config, key) for key in values} == values


@pytest.mark.slow
def test_a_profile_holds_the_devices_and_the_fastest_cut(tmp_path, monkeypatch, capsys):
    model = tiny_model(tmp_path, "llama", types="Q8_0")
    serve, cuts = ServingEvaluator.time, set()

    def faster_unsplit(self, candidate, compiled):
        cuts.add(parts := len(compiled.parts))
        update = {"first_token_ms": 1.0 + parts, "token_ms": 1.0 + parts}
        return serve(self, candidate, compiled).model_copy(update=update)

    monkeypatch.setattr(ServingEvaluator, "time", faster_unsplit)
    words = searching(tmp_path, model.path, {"split.shift": [1], "split.threads": {"choices": [0], "relative": True}})
    short = ["tune.requests=1", "tune.reply_tokens=4"]
    result, _ = tuned(capsys, [*words, *short, "split.devices=cpu,cpu", "profile=two"])
    assert cuts == {0, 2} and result["stages"]["kernels"]["verdicts"] == {"timed": 2}
    split = resolve_config(["profile=two", "hardware=cpu"]).split
    assert (split.devices, split.shift) == (["cpu", "cpu"], 1)
    assert resolve_config(["profile=two", "split.devices=cpu,cpu,cpu"]).split.shift == 0
