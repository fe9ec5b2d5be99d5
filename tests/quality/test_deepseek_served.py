"""DeepSeek's configs: their plans for 128K, and a small V4.1 with DeepSeek's vocabulary through the real server."""

import random
from dataclasses import replace

import pytest

from luce.cli.served_models import resolve_models
from luce.conf import detect
from luce.conf.compose import load_config
from luce.conf.detect.device import GIB
from luce.conf.schema.context import KvType
from luce.conf.schema.hardware import Backend
from luce.engine.experts.slots import bytes_of
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.sources.resolve import header_for
from luce.pipeline import fetch_weights, plan_manifest, plan_memory, resolve_memory
from support.deepseek_text import VOCAB, ds4_header
from support.engine import SETTINGS
from support.hub import standing_in
from support.machines import amd, fit, nvidia
from support.server import serving
from support.tiny import random_model, tiny_model
from support.tiny_deepseek import deepseek_header, dspark_drafter

pytestmark = pytest.mark.slow

CONTEXT = 131072
# The settings, and the device that then computes the offloaded experts. A host of 128 GB can give them 100.
MACHINES = {
    "rtx3090": ("hardware=rtx3090 experts.host_gb=100", "cpu"),
    "rtx5090": ("hardware=rtx5090 experts.host_gb=100", "cpu"),
    "r9700": ("hardware=r9700 experts.device=strix-halo", "strix-halo"),
}


def planned(config):
    network = network_of(header_for(config.model))
    config = resolve_memory(network, config)
    plan = plan_memory(plan_manifest(network, config), config)
    plan.require_fit()
    return config, plan


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("model", ["deepseek-v4-flash", "deepseek-v4.1-flash"])
def test_a_config_has_a_plan_for_128k_with_its_drafter_and_pflash(model, machine):
    settings, second_device = MACHINES[machine]
    overrides = [f"model={model}", f"kv.context={CONTEXT}", "pflash.mode=auto", *settings.split()]
    config, plan = planned(load_config(overrides))
    assert (plan.request_context, config.kv.type, config.experts.device) == (CONTEXT, KvType.f16, second_device)
    assert plan.drafter > 4 * GIB and plan.scorer > GIB
    assert plan.experts > 0 and plan.expert_slots.peer_bytes > 50 * GIB
    assert (bytes_of(plan.expert_slots.on_disk) > 0) == (model == "deepseek-v4.1-flash")


@pytest.mark.parametrize(
    ("gpu_gib", "cause"),
    [
        (12, r"needs \d+\.\d+ GiB \(weights .* but 12.00 GiB is available"),
        (23, r"take 100\.0 GB, and the host has 60\.0"),
    ],
)
def test_too_little_memory_is_refused_before_the_download(tmp_path, monkeypatch, gpu_gib, cause):
    gpu, (cpu,) = nvidia(free_bytes=gpu_gib * GIB), detect.devices(Backend.cpu)
    monkeypatch.setattr(detect, "devices", lambda kind: [replace(cpu, free_bytes=60 * 10**9) if kind == "cpu" else gpu])
    config = load_config(["model=deepseek-v4.1-flash", "hardware=rtx3090", "experts.host_gb=100"])
    with standing_in(tmp_path) as hub, pytest.raises(LuceError, match=cause):
        fetch_weights(config, gpu)
    assert hub.downloads == []


def test_qwen_on_an_r9700_and_v4_on_a_strix_halo_each_fit_whole(monkeypatch):
    cards = {("gfx1201", 32): 31 * GIB, ("gfx1151", 20): 120 * GIB}
    fit(monkeypatch, *(replace(amd(*card), total_bytes=size, free_bytes=size) for card, size in cards.items()))
    second = f"serve.models=deepseek-v4-flash device=strix-halo kv.context={CONTEXT}"
    models = resolve_models(["model=qwen3.8-27b", "hardware=r9700", f"kv.context={CONTEXT}", second], online=False)
    plans = [planned(each.config) for each in models]
    assert [config.hardware.name for config, _ in plans] == ["r9700", "strix-halo"]
    assert [each.device for each in models] == [0, 1]
    assert all(plan.request_context == CONTEXT and plan.drafter and not plan.experts for _, plan in plans)


def test_the_server_compresses_drafts_and_resumes_with_experts_on_a_second_device(tmp_path):
    header = deepseek_header("deepseek41", types="Q8_0", vocab=VOCAB)
    model = random_model(tmp_path, replace(header, metadata=header.metadata | ds4_header("deepseek41").metadata))
    scorer = tiny_model(tmp_path, "llama", hidden_size=64, ffn=64, head_dim=32)
    settings = [
        *(f"model={model.path}", f"draft={dspark_drafter(tmp_path, model, layers=1)}", "ddtree.adaptive=false"),
        *(f"pflash.scorer={scorer.path}", "pflash.window=1024", "pflash.mode=auto", "pflash.threshold=1000"),
        *("kv.type=fp8_fp4", "kv.context=2560", "experts.device=cpu", "experts.resident=0.5", "prefix_cache.disk_gb=0"),
    ]
    document = " ".join(random.Random(0).choices(["oak", "ash", "elm", "fir.\n"], k=3000))
    messages = [{"role": "user", "content": document}]
    with serving(tmp_path, *SETTINGS, *settings) as server:

        def ask():
            body = {"messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
            return server.http.post("/v1/chat/completions", json=body).json()

        first = ask()
        messages += [first["choices"][0]["message"], {"role": "user", "content": "And then?"}]
        second = ask()
    kept = first["usage"]["prompt_tokens"]
    assert kept < 2560 < kept + first["timings"]["dropped_n"]
    assert first["timings"]["draft_n"] > 0
    assert second["timings"]["cache_n"] > kept - 48
