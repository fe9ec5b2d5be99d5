"""Wherever its experts are, a model gives the logits of a build without offload, bit for bit."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from luce.engine.experts.offload import Location
from luce.engine.experts.slots import all_experts, bytes_of, expert_slots_within
from luce.engine.runtime import readahead
from luce.engine.runtime.runner import Runner, ScheduledSequence
from luce.models.families import network_of
from luce.pipeline import generate, plan_manifest
from support.emulator import emulate
from support.routing import python_calls_within
from support.targets import CPU, EMULATED, GPUS, MEGAKERNELS, Target, case, logits_of
from support.tiny import tiny_header, tiny_model

# Five types, so that the layers' experts differ in size.
TYPES = ["Q8_0", "Q4_K", "Q6_K", "Q4_K", "Q8_0"]
SHAPES = {"types": TYPES, "layers": 4, "vocab": 288}
TOKENS, CHUNKS = np.random.default_rng(0).integers(288, size=14).tolist(), [1, 1, 11, 1]
CASES = [case(target, "qwen35moe") for target in (CPU, EMULATED[0], GPUS[0], MEGAKERNELS[2])]
CASES += [case(target, family, slow=True) for target in (CPU, GPUS[0]) for family in ("gemma4", "laguna", "gpt-oss")]
CASES += [case(target, "nemotron_h_moe", slow=True) for target in (CPU, GPUS[0])]


def logits_for(runner):
    sequence = runner.new_sequence()
    logits = logits_of(runner, sequence, TOKENS, CHUNKS)
    runner.release(sequence)
    return logits


@pytest.fixture(scope="module", params=CASES)
def offloaded(request, tmp_path_factory):
    """Returns a function that opens a runner with given shares of experts on device and host, and the right logits."""
    target, family = request.param
    model = tiny_model(tmp_path_factory.mktemp("offload"), family, **SHAPES)
    with target.runner(network_of(model.header), model) as resident:
        expected = logits_for(resident)
    build = target.build(network_of(model.header), "experts.offload=true")
    nbytes = bytes_of(all_experts(build.manifest))

    def opened(device, host):
        expert_slots = expert_slots_within(build.manifest, int(device * nbytes), int(host * nbytes))
        return Runner(build, model, pages=4, slots=1, threads=2, expert_slots=expert_slots)

    return opened, expected


@pytest.mark.parametrize(("device", "host"), [(1, 0), (0.6, 1), (0.3, 0.3), (0, 0)])
def test_no_placement_changes_the_logits(offloaded, device, host):
    opened, expected = offloaded
    with opened(device, host) as runner:
        offload = runner.experts
        if not host:
            assert (Location.DISK in offload.location) == (device == 0)
        np.testing.assert_array_equal(logits_for(runner), expected)
        for group in offload.groups.values():
            on_device = offload.location[group] == Location.DEVICE
            for promoted, demoted in zip(group[~on_device], group[on_device], strict=False):
                offload.swap(promoted, demoted)
                assert offload.location[promoted] == Location.DEVICE != offload.location[demoted]
        np.testing.assert_array_equal(logits_for(runner), expected)


def test_a_load_does_not_read_the_experts_ahead(offloaded, monkeypatch):
    touched = []
    monkeypatch.setattr(readahead, "_touch_pages", lambda chunk: touched.append(chunk.nbytes))
    with offloaded[0](0, 0) as runner:
        sizes = {tensor.name: tensor.file_bytes for tensor in runner.manifest.tensors}
    experts = sum(size for name, size in sizes.items() if name.endswith("_exps.weight"))
    assert experts
    assert sum(touched) == sum(sizes.values()) - experts


def test_each_token_counts_once_for_each_expert_that_it_chose(offloaded):
    with offloaded[0](1, 0) as runner:
        before = runner.experts.uses()
        runner.forward([ScheduledSequence(runner.new_sequence(), TOKENS)])
        uses = (runner.experts.uses() - before).reshape(-1, 6)
    assert (uses.sum(axis=1) == 2 * len(TOKENS)).all()
    assert uses.max() <= len(TOKENS)


def test_a_pass_with_experts_on_disk_runs_no_python(offloaded):
    opened, _ = offloaded
    with opened(0, 0) as runner:
        assert python_calls_within(runner, TOKENS) == []


def test_a_failure_within_a_pass_ends_the_pass_and_not_the_runner(offloaded):
    def fail(layer):
        if layer == 1:
            raise OSError("the disk is gone")

    opened, expected = offloaded
    with opened(0, 0) as runner:
        sequence = runner.new_sequence()
        runner.executor._model.set_routing_callback(fail)
        with pytest.raises(OSError, match="the disk is gone"):
            runner.forward([ScheduledSequence(sequence, TOKENS)])
        runner.executor._model.set_routing_callback(None)
        runner.release(sequence)
        np.testing.assert_array_equal(logits_for(runner), expected)


@pytest.mark.parametrize("device", [0, 0.5])
def test_a_tensor_that_is_loaded_again_replaces_its_experts_in_every_slot(offloaded, device):
    opened, expected = offloaded
    with opened(device, 0) as runner:
        name = runner.manifest.tensors[runner.manifest.expert_layers[-1][-1]].name
        data = runner.weights.data(name)
        np.testing.assert_array_equal(logits_for(runner), expected)
        runner.load_tensor(name, np.zeros_like(data))
        assert not np.array_equal(logits_for(runner), expected)
        runner.load_tensor(name, data)
        np.testing.assert_array_equal(logits_for(runner), expected)


@pytest.fixture(scope="module", params=["cpu", "sm_86", "sm_86 experts.device=cpu"])
def manifest(request):
    network = network_of(tiny_header("qwen35moe", **SHAPES))
    hardware, *settings = request.param.split()
    return plan_manifest(network, Target(hardware).config("experts.offload=true", *settings))


@given(device=st.floats(0, 1.2), host=st.floats(0, 1.2))
def test_expert_slots_hold_a_layer_and_otherwise_keep_within_their_bytes(manifest, device, host):
    experts, fewest = all_experts(manifest), expert_slots_within(manifest, 0, 0)
    device_bytes, host_bytes = (int(share * bytes_of(experts)) for share in (device, host))
    slots = expert_slots_within(manifest, device_bytes, host_bytes)
    assert slots.device_bytes <= max(device_bytes, fewest.device_bytes)
    assert bytes_of(slots.host) + slots.peer_bytes <= host_bytes
    assert slots.cache == 6 or not any(slots.on_disk.values())
    for size, count in experts.items():
        placed = slots.device[size] + slots.host.get(size, 1) - 1 + slots.peer.get(size, 0)
        assert 0 <= placed == count - slots.on_disk[size] <= count


@pytest.mark.slow
def test_a_system_that_limits_pinned_memory_gives_the_same_logits(tmp_path, monkeypatch, capsys):
    model, target = tiny_model(tmp_path, "qwen35moe", **SHAPES), Target("sm_90", emulated=True)
    project = generate(network_of(model.header), target.config("experts.offload=true"))
    # The stand-in refuses an allocation above a limit, as WSL2 does.
    path, call = "gpu/vendor/cuda.h", "return cudaHostAlloc(memory, bytes"
    limited = 'if (bytes > strtoull(getenv("MAX_PINNED"), nullptr, 10)) return simt::Failure;\n' + call
    assert call in project.files[path]
    source = "#include <stdlib.h>\n" + project.files[path].replace(call, limited)
    build = emulate(replace(project, files=project.files | {path: source}))
    nbytes = bytes_of(all_experts(build.manifest))
    wanted = expert_slots_within(build.manifest, 0, 2 * nbytes)

    results = []
    for limit in (2 * nbytes, bytes_of(wanted.host) - 1):
        monkeypatch.setenv("MAX_PINNED", str(limit))
        with Runner(build, model, pages=4, slots=1, expert_slots=wanted) as runner:
            results.append((set(runner.experts.location), logits_for(runner)))
    locations, logits = zip(*results, strict=True)
    assert locations == ({Location.HOST}, {Location.HOST, Location.DISK})
    np.testing.assert_array_equal(logits[1], logits[0])
    assert "refused to pin" in capsys.readouterr().err
