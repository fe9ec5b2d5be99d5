"""The CPU's results are bit-identical for any number of threads and any kernel parameters."""

import numpy as np
import psutil
import pytest

from luce.engine.runtime.runner import Outputs, Runner, ScheduledSequence
from luce.errors import LuceError
from luce.models.families import network_of
from luce.pipeline import generate
from support.server import eventually, live_matches
from support.targets import Target, logits_of
from support.tiny import tiny_header, tiny_model

CPU = Target("cpu")
TOKENS = np.random.default_rng(0).integers(600, size=150).tolist()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen35", types=["Q4_K", "Q8_0", "F16"])


def open_runner(file, *settings, threads):
    return Runner(CPU.build(network_of(file.header), *settings), file, pages=4, slots=1, threads=threads)


def all_logits(runner):
    """Returns the logits of a prefill, a decoded token, a tree, and a token after its commit."""
    sequence = runner.new_sequence()
    logits = [logits_of(runner, sequence, TOKENS[:140], [90, 49, 1])]
    runner.forward([ScheduledSequence(sequence, TOKENS[140:146], parents=[-1, 0, 0, 1, 2, 2], outputs=Outputs.ALL)])
    logits.append(runner.logits())
    runner.commit([(sequence, [0, 2, 5])])
    logits.append(logits_of(runner, sequence, TOKENS[-1:], [1]))
    runner.release(sequence)
    return np.vstack(logits)


@pytest.fixture(scope="module")
def expected(file):
    with open_runner(file, threads=1) as runner:
        logits = all_logits(runner)
    assert logits.std() > 0.5
    return logits


@pytest.mark.parametrize("threads", [2, 3, 17])
def test_any_number_of_threads(file, expected, threads):
    with open_runner(file, threads=threads) as runner:
        for _ in range(3):
            np.testing.assert_array_equal(all_logits(runner), expected)


def test_other_kernel_parameters(file, expected):
    settings = {"tile_vectors": 3, "panel_m": 7, "register_m": 3, "attention_queries": 3, "spin_microseconds": 0}
    with open_runner(file, *(f"kernels.cpu.{key}={value}" for key, value in settings.items()), threads=3) as runner:
        np.testing.assert_array_equal(all_logits(runner), expected)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_idle_threads_sleep_and_wake_again(file, expected):
    def workers_sleep():
        # The threads are listed each time, since those of the weights' readahead may still be exiting.
        started = thread_ids() - before
        asleep = live_matches(started, lambda thread: psutil.Process(thread).status() == psutil.STATUS_SLEEPING)
        return len(started) >= 2 and set(asleep) == started

    before = thread_ids()
    with open_runner(file, threads=3) as runner:
        all_logits(runner)
        eventually(workers_sleep)
        np.testing.assert_array_equal(all_logits(runner), expected)


def test_a_parameter_out_of_range_is_named(file):
    with pytest.raises(LuceError, match=r"kernels\.cpu\.panel_m is 0; set it between 1 and 256"):
        generate(network_of(file.header), CPU.config("kernels.cpu.panel_m=0"))


@pytest.mark.parametrize("shape", ["hidden_size", "ffn", "head_dim", "ssm_head_dim"])
def test_a_size_that_is_not_aligned_is_refused(shape):
    with pytest.raises(LuceError, match="multiple of 32"):
        generate(network_of(tiny_header("qwen35", **{shape: 80})), CPU.config())
