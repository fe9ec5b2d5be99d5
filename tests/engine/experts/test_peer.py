"""`experts.device`: a second device computes the experts that the main one lacks."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from luce.engine.experts.offload import Location
from luce.engine.experts.slots import all_experts, bytes_of, expert_slots_within
from luce.engine.runtime.library import NativeError
from luce.engine.runtime.runner import Outputs, Runner, ScheduledSequence
from luce.engine.startup.self_test import worst_result
from luce.models.families import network_of
from luce.models.gguf.quant_mix import is_experts, retype
from luce.models.network import Layer
from luce.models.reference import Reference
from luce.pipeline import generate
from support.peer import with_faulty_peer
from support.routing import python_calls_within
from support.targets import CPU, EMULATED, GPUS, Target, case, logits_of, row_errors
from support.tiny import SHAPES, random_model, tiny_header, tiny_model

PEER = ("experts.device=cpu", "split.threads=2", "experts.stream_tokens=1")
TOKENS = np.random.default_rng(0).integers(288, size=84).tolist()
# Only the last pass is long enough for streaming.
CHUNKS, SHORT = [1, 1, 3, 11, 68], 16


def logits_for(runner, chunks=CHUNKS):
    logits = logits_of(runner, sequence := runner.new_sequence(), TOKENS[: sum(chunks)], chunks)
    runner.release(sequence)
    return logits


def opened(build, model, device, peer):
    """The two numbers are shares of the experts. The rest lie in the file."""
    nbytes = bytes_of(all_experts(build.manifest))
    slots = expert_slots_within(build.manifest, int(device * nbytes), int(peer * nbytes), cache_is_extra=True)
    return Runner(build, model, pages=4, slots=1, threads=2, expert_slots=slots)


def moe_alone(folder, family, types, **metadata):
    """Returns one MoE sublayer, which reads the embeddings directly, so that no rounding can flip its routing."""
    model = tiny_model(folder, family, types=types, layers=1, vocab=288, metadata=SHAPES[family].metadata | metadata)
    whole = network_of(model.header)
    return model, replace(whole, layers=(Layer(whole.layers[0].sublayers[1:]),))


@pytest.fixture(scope="module", params=[case(CPU, name, slow=True) for name in ("qwen35moe", "gpt-oss", "gemma4")])
def two_cpus(request, tmp_path_factory):
    target, family = request.param
    types = ["Q8_0", "Q4_K", "Q6_K", "Q4_K", "Q8_0"]
    model = tiny_model(tmp_path_factory.mktemp("peer"), family, types=types, layers=4, vocab=288)
    with target.runner(network_of(model.header), model) as resident:
        return target.build(network_of(model.header), *PEER), model, logits_for(resident)


@pytest.mark.parametrize(("device", "peer"), [(0, 2), (0.5, 2), (0.3, 0.4)])
def test_a_peer_with_the_same_kernels_changes_no_bit(two_cpus, device, peer):
    build, model, expected = two_cpus
    with opened(build, model, device, peer) as runner:
        offload = runner.experts
        assert Location.PEER in offload.location and (Location.DISK in offload.location) == (peer < 1)
        np.testing.assert_array_equal(logits_for(runner), expected)
        assert python_calls_within(runner, TOKENS[:3]) == []
        for group in offload.groups.values():
            on_device = offload.location[group] == Location.DEVICE
            for promoted, demoted in zip(group[~on_device], group[on_device], strict=False):
                was = offload.location[promoted]
                offload.swap(promoted, demoted)
                assert (offload.location[promoted], offload.location[demoted]) == (Location.DEVICE, was)
        np.testing.assert_array_equal(logits_for(runner), expected)


@pytest.fixture(scope="module", params=[EMULATED[0], GPUS[0]])
def gpu_and_cpu(request, tmp_path_factory):
    """DeepSeek V4's two types, in the experts of a family with a shared expert."""
    model, network = moe_alone(tmp_path_factory.mktemp("peer"), "qwen35moe", ["IQ2_XXS", "Q2_K"], expert_used_count=3)
    config = request.param.config(*PEER, "draft=lookup")  # so that the self-test runs speculative steps too
    return config, network, request.param.compile(with_faulty_peer(generate(network, config)), config), model


@pytest.mark.parametrize(("device", "peer"), [(0, 2), (0.5, 2), (0.34, 0.34)])
def test_a_gpu_and_a_cpu_match_the_reference_and_repeat_themselves(gpu_and_cpu, device, peer):
    _, network, build, model = gpu_and_cpu
    with opened(build, model, 1, 0) as runner:
        on_gpu = logits_for(runner)
    with opened(build, model, device, peer) as runner:
        logits = logits_for(runner)
        assert row_errors(logits, Reference(network, model, gpu_rounding=True).logits(TOKENS)).max() < 0.02
        # The CPU rounds differently, so these tell who computed the experts.
        assert not np.array_equal(logits[:SHORT], on_gpu[:SHORT])
        np.testing.assert_array_equal(logits[SHORT:], on_gpu[SHORT:])
        # Neither the batch nor the streamed experts that the cache now holds may change a short pass.
        np.testing.assert_array_equal(logits_for(runner, [SHORT]), logits[:SHORT])


def test_both_devices_share_a_long_pass_when_the_cache_is_small(gpu_and_cpu):
    _, network, build, model = gpu_and_cpu
    slots = replace(expert_slots_within(build.manifest, 0, 2**30), cache=2)
    with Runner(build, model, pages=4, slots=1, expert_slots=slots) as runner:
        logits = logits_for(runner, [68])
        assert row_errors(logits, Reference(network, model, gpu_rounding=True).logits(TOKENS[:68])).max() < 0.02
        np.testing.assert_array_equal(logits_for(runner, [68]), logits)


def test_a_pass_in_parts_and_a_timed_pass_use_the_peer_too(gpu_and_cpu):
    _, _, build, model = gpu_and_cpu
    with opened(build, model, 0.34, 0.34) as runner:
        expected = logits_for(runner, [11])
        batch = [ScheduledSequence(sequence := runner.new_sequence(), TOKENS[:11], outputs=Outputs.ALL)]
        assert min(runner.time_kernels(batch)) >= 0
        runner.release(sequence)
        batch[0].sequence = runner.new_sequence()
        list(runner.forward_layers(batch, lambda: 1))
        np.testing.assert_array_equal(runner.logits(), expected)


def test_the_self_test_names_a_broken_link(gpu_and_cpu, monkeypatch):
    config, network, build, _ = gpu_and_cpu
    assert worst_result(build, network, config.kv).passed
    monkeypatch.setenv("PEER_FAULT", "ignores the link")
    result = worst_result(build, network, config.kv)
    assert not result.passed and result.part.startswith("the link to cpu")


def test_a_peer_that_fails_ends_the_pass_with_its_message(gpu_and_cpu, monkeypatch):
    _, _, build, model = gpu_and_cpu
    monkeypatch.setenv("PEER_FAULT", "fails")
    with opened(build, model, 0, 2) as runner:
        expected = logits_for(runner, [3])
        with pytest.raises(NativeError, match=r"experts\.device failed: it is gone"):
            runner.forward([ScheduledSequence(sequence := runner.new_sequence(), TOKENS[:5])])
        runner.release(sequence)
        np.testing.assert_array_equal(logits_for(runner, [3]), expected)


@pytest.mark.parametrize(
    ("target", "peer"),
    [
        pytest.param(Target("sm_90", emulated=True), "gfx1100", id="emulated", marks=pytest.mark.slow),
        pytest.param(Target("auto"), "cuda:0", id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_a_second_gpu_matches_the_reference(tmp_path, target, peer):
    model, network = moe_alone(tmp_path, "qwen35moe", ["IQ2_XXS", "Q2_K"], expert_used_count=3)
    with opened(target.build(network, f"experts.device={peer}"), model, 0.34, 0.34) as runner:
        assert set(runner.experts.location) == {Location.DEVICE, Location.PEER, Location.DISK}
        errors = row_errors(logits_for(runner), Reference(network, model, gpu_rounding=True).logits(TOKENS))
    assert errors.max() < 0.02


# Between them, these have every way of storing codes. A width of 320 pads K on a GPU.
STREAMED = {
    "planes": (["Q8_0", "NVFP4", "Q5_0", "Q4_K", "Q3_K", "F16"], 320),
    "codebooks": (["IQ1_S", "IQ1_M", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], 256),
}


@pytest.mark.parametrize("kind", [case(target, name) for target in (EMULATED[0], GPUS[0]) for name in STREAMED])
def test_an_expert_has_the_same_bits_in_a_slot_from_the_file_and_from_the_cpu(tmp_path, kind):
    target, (types, width) = kind[0], STREAMED[kind[1]]
    metadata, turns = SHAPES["qwen3moe"].metadata | {"expert_feed_forward_length": width}, cycle(types)
    header = tiny_header("qwen3moe", layers=2, vocab=288, metadata=metadata)
    model = random_model(tmp_path, retype(header, lambda each: Type[next(turns) if is_experts(each) else "Q8_0"]))
    whole = network_of(model.header)
    network = replace(whole, layers=tuple(Layer(layer.sublayers[1:]) for layer in whole.layers))
    build, logits = target.build(network, *PEER, "kernels.cpu.tile_vectors=4"), {}
    for shares in [(1, 0), (0, 0), (0, 3)]:
        with opened(build, model, *shares) as runner:
            (location,) = set(runner.experts.location)
            logits[location] = logits_for(runner, [68])
    assert np.isfinite(logits[Location.DEVICE]).all()
    np.testing.assert_array_equal(logits[Location.DISK], logits[Location.DEVICE])
    np.testing.assert_array_equal(logits[Location.PEER], logits[Location.DEVICE])
