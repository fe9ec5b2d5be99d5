"""A model that is split by layers: the same bits as on one device, and the reference's logits across vendors."""

import threading

import numpy as np
import pytest

from luce.engine.runtime.executor import Executor
from luce.engine.runtime.library import NativeError, NativeModel
from luce.engine.runtime.runner import Outputs, Runner, Sampling, ScheduledSequence
from luce.engine.scheduling.requests import Request
from luce.engine.scheduling.scheduler import Scheduler
from luce.engine.startup import self_test
from luce.models.families import network_of
from luce.models.reference import Reference
from luce.pipeline import drafter_cases, open_decoder
from support.drafters import random_drafter
from support.engine import tiny_weights
from support.speculation import plain_tokens, tokens_of
from support.targets import CPU, EMULATED, GPUS, Target, logits_of, row_errors
from support.tiny import SHAPES, tiny_model

pytestmark = pytest.mark.slow

ROUNDING = 0.04
PARENTS = [-1, 0, 0, 1, 2, 4]
PATH = [0, 2, 4]
TOKENS = np.random.default_rng(0).integers(288, size=330).tolist()


def twice(target):
    device = "cpu" if target.is_cpu else "cuda:0"
    return f"split.devices={device},{device}"


def conversation(runner):
    """Returns the logits of pipelined prefill, a tree, and a batch that has a sequence restored from the host."""
    first, second, logits = runner.new_sequence(), runner.new_sequence(), []
    for start in (0, 128):
        runner.forward([ScheduledSequence(first, TOKENS[start : start + 128], outputs=Outputs.NONE)])
    runner.reserve(second, 256)
    for to, source in zip(second.pages, first.pages, strict=True):
        runner.copy(to, runner.copy_out(source, is_state=False), is_state=False)
    runner.copy(second.slot, runner.copy_out(first.slot, is_state=True), is_state=True)
    second.tokens += first.tokens

    runner.forward([ScheduledSequence(first, TOKENS[256:300], outputs=Outputs.NONE)])
    runner.forward([ScheduledSequence(first, TOKENS[300:306], PARENTS, Outputs.ALL)])
    logits.append(runner.logits()[PATH])
    runner.commit([(first, PATH)])
    runner.forward([ScheduledSequence(first, [5]), ScheduledSequence(second, TOKENS[256:259], outputs=Outputs.ALL)])
    logits += [runner.logits(), logits_of(runner, first, [6], [1])]
    for _ in runner.forward_layers([ScheduledSequence(first, [7, 8], outputs=Outputs.ALL)], lambda: 1):
        runner.forward([ScheduledSequence(second, [9], outputs=Outputs.NONE)])
    logits.append(runner.logits())
    runner.release(first)
    runner.release(second)
    return np.vstack(logits)


def expected_conversation(network, weights):
    logits = Reference(network, weights).logits([*TOKENS[:300], *(TOKENS[300 + node] for node in PATH), 5, 6, 7, 8])
    return np.vstack([logits[300:304], logits[256:259], logits[304:]])


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Its first layer has only a recurrent state, and its second only a KV cache."""
    weights = tiny_weights(tmp_path_factory.getbasetemp())
    return network_of(weights.header), weights


@pytest.mark.parametrize("target", [CPU, EMULATED[0], GPUS[0]])
def test_two_parts_on_one_device_give_the_bits_of_the_whole_model(target, hybrid):
    with target.runner(*hybrid) as whole, target.runner(*hybrid, twice(target)) as split:
        assert [part.manifest.layers for part in split.executors] == [1, 1]
        assert np.array_equal(conversation(split), conversation(whole))


@pytest.mark.parametrize("may_pin", [True, False], ids=["pinned", "pageable"])
@pytest.mark.parametrize("target", [CPU, GPUS[0]])
def test_the_copy_through_the_host_changes_no_bit(target, may_pin, hybrid, monkeypatch):
    pin_memory, asked = NativeModel.pin_memory, []

    def pin_or_refuse(model, floats):
        asked.append(model)
        if not may_pin:
            raise NativeError("out of pinned memory")
        pin_memory(model, floats)

    with target.runner(*hybrid, twice(target)) as split:
        expected = conversation(split)
    monkeypatch.setattr(NativeModel, "pin_memory", pin_or_refuse)
    monkeypatch.setattr(Executor, "receive", Executor._receive_through_host)
    with target.runner(*hybrid, twice(target)) as split:
        assert np.array_equal(conversation(split), expected)
    assert len(asked) == len(set(asked)) == 2


@pytest.mark.parametrize(
    ("target", "devices"),
    [
        pytest.param(EMULATED[0].values[0], "sm_90,gfx1100", id="emulated-cuda-hip"),
        pytest.param(EMULATED[0].values[0], "sm_90,cpu", id="emulated-cuda-cpu"),
        pytest.param(GPUS[0].values[0], "cuda:0,cpu", id="gpu-cpu", marks=pytest.mark.gpu),
    ],
)
def test_mixed_devices_match_the_reference_and_pass_the_self_test(target, devices, hybrid):
    network, weights = hybrid
    settings = (f"split.devices={devices}", "split.layers=1,1")
    with target.runner(network, weights, *settings) as runner:
        assert len({part.manifest.backend for part in runner.executors}) == 2
        assert row_errors(conversation(runner), expected_conversation(network, weights)).max() < ROUNDING
    assert self_test.worst_result(target.build(network, *settings), network, target.config().kv).passed


@pytest.mark.parametrize("target", [EMULATED[0], GPUS[0]])
def test_a_drafter_on_the_gpu_reads_the_features_of_layers_on_the_cpu(target, hybrid, tmp_path):
    network, weights = hybrid
    draft = random_drafter(tmp_path / "drafter.gguf", weights)
    settings = ("split.devices=cuda:0,cpu", "split.layers=1,1", f"draft={draft}", "ddtree.adaptive=false")
    config, build = target.config(*settings), target.build(network, *settings)
    assert self_test.worst_result(build, network, config.kv, drafters=drafter_cases(network, config)).passed
    request = Request([97, 98, 99] * 3, 8, Sampling(seed=1, temperature=1.5, logit_bias={97: 30.0, 98: 30.0}))
    with Runner(build, weights, pages=4, slots=2) as runner:
        updates = list(Scheduler(runner, decoder=open_decoder(runner, config)).generate(request))
        assert updates[-1].drafted and tokens_of(updates) == plain_tokens(runner, request)


def test_per_layer_embeddings_and_windows_pass_through_a_middle_part(tmp_path):
    shared = {"attention.shared_kv_layers": 0}
    weights = tiny_model(tmp_path, "gemma4-e", metadata=SHAPES["gemma4-e"].metadata | shared)
    network = network_of(weights.header)
    with Target("cpu").runner(network, weights, "split.devices=cpu,cpu,cpu") as runner:
        assert len(runner.executors) == 3
        assert row_errors(conversation(runner), expected_conversation(network, weights)).max() < 5e-3


def test_the_self_test_names_a_link_that_loses_tokens(hybrid, monkeypatch):
    target, (network, _) = Target("cpu"), hybrid
    build = target.build(network, twice(target))
    assert self_test.worst_result(build, network, target.config().kv).passed

    receive = Executor.receive
    monkeypatch.setattr(Executor, "receive", lambda self, sender, tokens: receive(self, sender, 1))
    result = self_test.worst_result(build, network, target.config().kv)
    assert (result.passed, result.part) == (False, "the link from cpu to cpu")


@pytest.fixture
def on_cpus(hybrid):
    with Target("cpu").runner(*hybrid, "split.devices=cpu,cpu") as runner:
        yield runner


def prefill_chunk(runner, sequence, tokens=(1, 2, 3)):
    runner.forward([ScheduledSequence(sequence, tokens, outputs=Outputs.NONE)])


def test_the_parts_prefill_consecutive_chunks_at_the_same_time(on_cpus):
    sequence, both_running = on_cpus.new_sequence(), threading.Barrier(2, timeout=30)
    prefill_chunk(on_cpus, sequence)
    lengths = {}
    for index, part in enumerate(on_cpus.executors):

        def forward(batch, index=index):
            lengths[index] = batch[0].sequence.cached
            both_running.wait()

        part.forward = forward
    prefill_chunk(on_cpus, sequence)
    assert lengths == {0: 3, 1: 0}


def test_a_refused_batch_spoils_no_pass_in_flight(on_cpus):
    pipelined, direct, refused = (on_cpus.new_sequence() for _ in range(3))
    prefill_chunk(on_cpus, pipelined)
    with pytest.raises(NativeError):
        prefill_chunk(on_cpus, refused, [10**6])
    assert np.array_equal(logits_of(on_cpus, pipelined, [4], [1]), logits_of(on_cpus, direct, [1, 2, 3, 4], [3, 1])[3:])


def test_after_a_later_part_has_lost_a_pass_every_call_fails(on_cpus, monkeypatch):
    def fail(batch):
        raise NativeError("the device was lost")

    sequence = on_cpus.new_sequence()
    prefill_chunk(on_cpus, sequence)
    with monkeypatch.context() as patch:
        patch.setattr(on_cpus.executors[-1], "forward", fail)
        with pytest.raises(NativeError, match="was lost"):
            on_cpus.copy_out(sequence.slot, is_state=True)
    with pytest.raises(NativeError, match="was lost"):
        on_cpus.forward([ScheduledSequence(sequence, [4])])
