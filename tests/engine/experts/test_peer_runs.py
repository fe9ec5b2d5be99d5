"""`experts.device` from the config on: the memory plan, refusals, whole requests, and a peer that fails or stalls."""

import asyncio
from dataclasses import replace

import pytest

from luce.build.builder import build
from luce.cli.main import main
from luce.conf.compose import load_config
from luce.engine.experts.offload import Location
from luce.engine.experts.slots import all_experts, bytes_of
from luce.engine.ipc.process import EngineDown, EngineProcess
from luce.engine.runtime.runner import Sampling
from luce.engine.scheduling.requests import Request
from luce.engine.startup import loading
from luce.engine.startup.memory import MemoryPlan
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.sources.resolve import header_for
from luce.pipeline import generate, load_engine, open_scheduler, plan_manifest, plan_memory, prepare
from support.engine import SETTINGS, open_runner
from support.machines import fit
from support.peer import with_faulty_peer
from support.speculation import answers, tokens_of
from support.targets import Target
from support.tiny import tiny_header, tiny_model

REQUESTS = [Request([3, 4, 5] * 9, 30), Request([9, 8], 30, sampling=Sampling(seed=1, temperature=1.0))]
PEER = ("experts.device=cpu", "experts.resident=0.5")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("peer"), "qwen35moe", types="Q8_0", layers=4)


def config_of(model, *overrides):
    return load_config([f"model={model.path}", *SETTINGS, "draft=lookup", "ddtree.budget=3", *overrides])


def planned(*overrides):
    config = load_config(["model=qwen3.6-35b-a3b", "draft=none", "kv.context=8192", *overrides])
    manifest = plan_manifest(network_of(header_for(config.model)), config)
    return manifest, plan_memory(manifest, config)


@pytest.mark.slow
def test_a_cpu_takes_what_the_card_lacks_and_the_card_keeps_room_for_streaming():
    manifest, plan = planned("hardware=rtx2080ti", "experts.device=cpu", "experts.host_gb=30")
    slots = plan.expert_slots
    assert not plan.problem and not slots.host and not any(slots.on_disk.values())
    assert bytes_of(slots.device) + slots.peer_bytes == bytes_of(all_experts(manifest))
    assert slots.cache >= sum(slots.peer.values()) / 40 > 0


@pytest.mark.slow
def test_a_second_card_need_not_be_present_and_must_have_the_room(monkeypatch):
    fit(monkeypatch)
    manifest, plan = planned("hardware=r9700", "experts.device=strix-halo", "experts.resident=0.25")
    assert (manifest.arch, manifest.peer.arch, plan.expert_slots.cache) == ("gfx1201", "gfx1151", 0)
    assert plan.expert_slots.peer_bytes / bytes_of(all_experts(manifest)) == pytest.approx(0.75, abs=0.001)
    with pytest.raises(LuceError, match=r"experts\.device=rtx3060 has room for .* lower experts\.host_gb"):
        planned("hardware=rtx3060", "experts.device=rtx3060", "experts.host_gb=20")


@pytest.mark.parametrize("device", ["cuda:1", "strix-halo", "tpu"])
def test_a_missing_device_is_refused_before_any_download(device, monkeypatch, capsys):
    fit(monkeypatch)
    monkeypatch.setattr(loading, "fetch", lambda _: pytest.fail("it was fetched"))
    assert main(["run", "Hello", "model=qwen3.6-35b-a3b", "hardware=cpu", f"experts.device={device}"]) == 1
    assert f"experts.device={device} is not a device of this machine" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "Q2_K", "Q3_K"])
def test_small_experts_stay_near_their_size_in_the_file_on_a_cpu(kind):
    network = network_of(tiny_header("qwen3moe", types=kind))
    kernels = plan_manifest(network, Target("cpu").config()).kernels
    in_file = sum(tensor.nbytes * 2 // tensor.matrices for tensor in network.weights if tensor.matrices > 1)
    assert 1 <= sum(kernel.decode_bytes for kernel in kernels if "exps" in kernel.name) / in_file < 1.07


@pytest.mark.slow
def test_the_placement_is_fixed_unless_repeatability_is_given_up(model, luce_home):
    def run(*overrides):
        config = config_of(model, "experts.interval=2", *overrides)
        with open_runner(config, model) as runner:
            before = runner.experts and runner.experts.location.tolist()
            assert not before or set(before) == {Location.DEVICE, Location.PEER}
            tokens = list(map(tokens_of, answers(open_scheduler(runner, config), REQUESTS)))
            return tokens, before != (runner.experts and runner.experts.location.tolist())

    expected, _ = run()
    assert run(*PEER) == (expected, False) and not (luce_home / "experts").exists()
    assert run(*PEER, "experts.repeatable=false") == (expected, True) and (luce_home / "experts").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "reason"), [("fails", "experts.device failed"), ("stalls", "serve.stall_seconds")])
def test_a_peer_s_fault_fails_the_request_and_restarts_the_engine(model, monkeypatch, fault, reason):
    monkeypatch.setenv("PEER_FAULT", fault)
    prepared, _ = prepare(config_of(model, *PEER, "serve.stall_seconds=3", "prefix_cache.disk_gb=0"))
    faulty = build(with_faulty_peer(generate(network_of(model.header), prepared.config)), prepared.config)

    async def serve():
        engine, events = EngineProcess(replace(prepared, build=faulty), load_engine), asyncio.Queue()
        task = asyncio.create_task(engine.run(events.put_nowait))
        task.add_done_callback(events.put_nowait)

        async def answer(prompt):
            assert isinstance(await asyncio.wait_for(events.get(), 120), MemoryPlan)
            engine.submit(Request(prompt, 1), events.put_nowait)
            return await asyncio.wait_for(events.get(), 120)

        failure = await answer(list(range(12)))
        assert isinstance(failure, EngineDown) and reason in str(failure)
        assert (await answer([1, 2])).finish and engine.restarts == 1
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(serve())
