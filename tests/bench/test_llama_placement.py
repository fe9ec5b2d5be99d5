"""llama.cpp is timed with luce's own placement of layers and experts."""

import pytest

from luce.bench.llama_cpp import find_timer, time_llama_cpp
from luce.bench.llama_placement import placement_flags
from luce.bench.timing import Workload
from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.families import network_of
from luce.pipeline import plan_manifest, plan_memory, resolve_memory
from support import oracles
from support.tiny import tiny_header, tiny_model

WORKLOAD = Workload((1,), context=8, users=1, warmup=0, repeats=2)


def flags_for(header, settings):
    network = network_of(header)
    config = resolve_memory(network, load_config(["model=tiny.gguf", "kv.context=64", *settings.split()]))
    return " ".join(placement_flags(header, config, plan_memory(plan_manifest(network, config), config)))


@pytest.mark.parametrize(
    ("family", "shapes", "settings", "flags"),
    [
        ("llama", {}, "hardware=rtx3060", ""),
        ("llama", {}, "split.devices=cpu,cpu", ""),
        ("llama", {}, "split.devices=rtx3060,cpu split.layers=4,0", ""),
        # The LM head counts as a layer, and so does an MTP block.
        ("llama", {}, "split.devices=rtx3060,cpu split.layers=3,1", "-ngl 4"),
        ("qwen35", {"mtp": True}, "split.devices=rtx3060,cpu split.layers=3,1", "-ngl 5"),
        ("llama", {}, "split.devices=rtx3060,rtx3090,cpu split.layers=1,2,1", "-ngl 4 -ts 1,2"),
        ("qwen3moe", {}, "hardware=rtx3060", ""),
        ("qwen3moe", {}, "hardware=rtx3060 experts.resident=0", "--n-cpu-moe 4"),
        ("qwen3moe", {}, "hardware=rtx3060 experts.resident=0.75", "--n-cpu-moe 1"),
        ("qwen3moe", {}, "hardware=rtx3060 experts.device=cpu experts.resident=0", "--n-cpu-moe 4"),
        ("qwen3moe", {}, "hardware=rtx3060 experts.device=cpu experts.resident=0.5", "--n-cpu-moe 2"),
        # Its first layer is dense.
        ("laguna", {}, "hardware=rtx3060 experts.resident=0.67", "--n-cpu-moe 2"),
    ],
)
def test_the_flags_follow_from_the_plan(family, shapes, settings, flags):
    assert flags_for(tiny_header(family, layers=4, **shapes), settings) == flags


def test_two_vendors_are_refused():
    with pytest.raises(LuceError, match="GPUs of one vendor"):
        flags_for(tiny_header("llama"), "split.devices=rtx3060,r9700 split.layers=1,1")


def test_an_older_timer_is_not_timed_with_another_placement(tmp_path):
    timer = tmp_path / "timer"
    timer.write_text("#!/bin/sh\necho luce llama.cpp timer 2\n")
    timer.chmod(0o755)
    with pytest.raises(LuceError, match="too old"):
        time_llama_cpp(timer, tmp_path, WORKLOAD, load_config(["hardware=cpu"]), ["-ngl", "3"])


@pytest.mark.slow
def test_the_timer_takes_the_flags(tmp_path):
    folder = next(oracles.llama_program().parent.glob("build-*"))
    config = load_config(["hardware=cpu", "hardware.compute_units=1", f"bench.llama_cpp={folder}"])
    flags = ["-ngl", "2", "-ts", "1,2", "--n-cpu-moe", "2"]
    times = time_llama_cpp(find_timer(config), tiny_model(tmp_path, "qwen3moe").path, WORKLOAD, config, flags)
    assert len(times.step_ms[1]) == 2
