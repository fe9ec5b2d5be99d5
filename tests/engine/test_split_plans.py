"""Planning a split by layers, and refusing one that cannot work. Nothing is compiled here."""

import pytest

from luce.build.builder import Build, build_parts
from luce.cli.main import main
from luce.conf.compose import load_config
from luce.conf.detect.device import GIB
from luce.engine.startup import loading
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.sources.resolve import header_for
from luce.pipeline import plan_manifest, plan_memory, prepare, resolve_memory
from support.machines import amd, fit, nvidia
from support.tiny import tiny_header
from support.tiny_deepseek import deepseek_header

# Sixteen layers of the 27B take 3.5 GiB, and its LM head 1 GiB.
MODEL = "model=qwen3.6-27b model.synthetic=true model.shapes.layers=16 draft=none"
SMALL_CARD = nvidia("NVIDIA GeForce RTX 3060", compute_units=28, total_bytes=5 * GIB, free_bytes=5 * GIB)


def planned(settings, header=None):
    config = load_config(settings.split())
    network = network_of(header or header_for(config.model))
    config = resolve_memory(network, config)
    return config, plan_memory(plan_manifest(network, config), config)


def layers_of(settings, header=None):
    return planned(f"model=tiny.gguf {settings}", header or tiny_header("llama", layers=6))[0].split.layers


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    fit(monkeypatch)


@pytest.mark.slow
def test_the_27b_fits_two_absent_cards_of_12_gb_with_its_drafter():
    config, plan = planned("model=qwen3.6-27b split.devices=rtx3060,rtx3060 draft=qwen3.6-27b-dflash")
    assert (plan.problem, config.hardware.name) == (None, "rtx3060") and plan.context >= 32768
    first, last = plan.split
    assert (first.device, first.first_layer, last.device, last.end_layer) == ("cuda:1", 0, "cuda:0", 64)
    assert (bool(first.plan.drafter), bool(last.plan.drafter)) == (False, True)
    assert (first.plan.pages, first.plan.slots) == (last.plan.pages, last.plan.slots)


def test_a_gpu_beside_the_cpu_takes_every_layer_that_fits():
    settings = f"{MODEL} split.devices=rtx3060,cpu hardware.memory_gib=5 hardware.desktop_gib=0 kv.context=4096"
    config, plan = planned(settings)
    on_gpu, on_cpu = config.split.layers
    assert on_gpu and on_cpu and plan.total + plan.headroom <= plan.capacity
    _, fuller = planned(f"{settings} memory.host_embedding=true split.layers={on_gpu + 1},{on_cpu - 1}")
    assert fuller.total + fuller.headroom > fuller.capacity


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ("split.devices=rtx3060,cpu", [6, 0]),
        ("split.devices=cpu,rtx3060", [0, 6]),
        ("split.devices=rtx3060,rtx3060,rtx3060", [2, 2, 2]),
        # The faster card takes all that it can. The main one keeps a layer beside its LM head.
        ("split.devices=rtx3060,rx7900xtx", [1, 5]),
        ("split.devices=rtx3060,rtx3060 split.shift=1", [4, 2]),
        ("split.devices=rtx3060,cpu split.shift=-2", [4, 2]),
        ("split.devices=rtx3060,cpu split.layers=3,3 split.shift=-99", [1, 5]),
        ("split.devices=rtx3060,rtx3060,cpu split.layers=2,2,2 split.shift=99", [4, 2, 0]),
    ],
)
def test_the_cut_follows_the_bandwidths_and_the_shift(settings, layers):
    assert layers_of(settings) == layers


def test_layers_that_share_a_cache_stay_together():
    # The last layer reads the first one's KV cache.
    with pytest.raises(LuceError, match="share a cache; it cannot be split"):
        layers_of("split.devices=cpu,cpu split.layers=2,1", tiny_header("gemma4-e"))
    # Layer 2 reuses what layer 1 compressed and selected, and layer 4 what layer 3 did.
    with pytest.raises(LuceError, match=r"share a cache; it can be cut after 1, 3$"):
        layers_of("split.devices=cpu,cpu split.layers=3,2", deepseek_header("deepseek41"))
    assert layers_of("split.devices=cpu,cpu", deepseek_header("deepseek41")) == [2, 3]


def test_auto_takes_a_second_gpu_only_if_the_first_is_too_small(monkeypatch, capsys):
    monkeypatch.setattr("luce.engine.startup.split.resolver.find_toolchain", lambda *_: None)
    fit(monkeypatch, SMALL_CARD, amd())
    assert planned("model=tiny.gguf", tiny_header("llama"))[0].split.devices == []
    config, plan = planned(MODEL)
    assert (config.split.devices, plan.problem) == (["cuda:0", "hip:0"], None)
    assert "Using split.devices=cuda:0,hip:0" in capsys.readouterr().err


def test_the_cpu_is_offered_with_its_cost_and_not_taken_unasked(monkeypatch):
    fit(monkeypatch, SMALL_CARD)
    config, plan = planned(MODEL)
    assert not config.split.devices
    assert "split.devices=cuda:0,cpu" in plan.problem and "tok/s instead of" in plan.problem


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("split.devices=cuda:0,cuda:1", "cuda:1 is not a device of this machine; choose from cpu, cuda:0"),
        ("split.devices=cuda:0,r9700", "r9700 is not a device of this machine"),
        ("split.devices=cuda:0,gpu", "gpu is not a device of this machine"),
        ("split.devices=cuda:0,cpu split.layers=8,9", "adds up to 17, and the model has 16 layers"),
        ("split.devices=cuda:0,cpu split.layers=16", "one number of layers for each device"),
        ("split.devices=cuda:0,cpu split.layers=0,16", "gives no layer to cuda:0"),
        ("split.devices=cuda:0,cpu split.layers=-1,17", "split.layers"),
        ("split.devices=cuda:0,cpu split.layers=15,1", r"on cuda:0 \(rtx3060\), which has 15 of the layers"),
        ("split.devices=cuda:0,cpu hardware=r9700", "hardware=r9700 must describe cuda:0"),
    ],
)
def test_a_split_that_cannot_work_is_refused_before_any_download(settings, cause, monkeypatch):
    fit(monkeypatch, SMALL_CARD)
    monkeypatch.setattr(loading, "require_working", lambda *_: None)
    monkeypatch.setattr(loading, "fetch", lambda _: pytest.fail("it was fetched"))
    with pytest.raises(LuceError, match=cause):
        prepare(load_config(f"{MODEL} {settings}".split()))


def test_build_prints_the_plan_of_each_device(monkeypatch, capsys, tmp_path):
    def uncompiled(project, config):
        return build_parts(project, lambda own, _: Build(tmp_path, tmp_path / "libluce.so", own.manifest))

    monkeypatch.setattr("luce.cli.build.build", uncompiled)
    monkeypatch.setattr("luce.cli.build.find_toolchain", lambda *_: None)
    assert main(["build", *MODEL.split(), "split.devices=rtx3060,r9700,cpu", "split.layers=8,6,2"]) == 0
    out = capsys.readouterr().out
    assert [line for line in out.splitlines() if line.startswith("Layers")][::2] == [
        "Layers 0 to 5 on hip:0: r9700 (gfx1201)",
        "Layers 8 to 15, and the LM head, on cuda:0: rtx3060 (sm_86)",
    ]
    assert out.count("  total ") == out.count("Library: ") == 3 and "at 60 GB/s (assumed)" in out
