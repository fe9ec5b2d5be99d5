"""`luce bench offload` on a tiny mixture-of-experts model."""

import json

import numpy as np
import pytest

from luce.bench import offload
from support.engine import SETTINGS, tiny_weights
from support.tiny import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models"), "qwen35moe", types="Q8_0")


@pytest.fixture
def command(model):
    return ["offload", f"model={model.path}", *SETTINGS, "experts.resident=0.5", "bench.offload.steps=128"]


@pytest.mark.parametrize("miss_rate", [0.05, 0.25])
def test_the_skewed_routers_have_the_miss_rate_on_random_inputs(tmp_path, miss_rate):
    experts = {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 32}
    model = tiny_model(tmp_path, "qwen3moe", layers=1, metadata=experts)
    router = offload.SkewedRouters(model, 0.5, miss_rate).data("blk.0.ffn_gate_inp.weight").view(np.float32)
    logits = np.random.default_rng(1).standard_normal((4000, 256)) @ router.reshape(32, 256).T
    assert np.mean(np.argsort(logits)[:, -4:] >= 16) == pytest.approx(miss_rate, abs=0.02)


@pytest.mark.slow
def test_a_stronger_skew_misses_less_and_the_tokens_stay_the_same(luce_bench, command):
    skewed, even = (
        json.loads(luce_bench(*command, f"bench.offload.miss_rate={rate}", "--json")) for rate in (0.25, 0.5)
    )
    assert 0 < skewed["miss_rate"] < even["miss_rate"] < 1
    for result in (skewed, even):
        assert (result["resident"], result["same_tokens"]) == (0.5, True)
        assert min(result["resident_ms"], result["offloaded_ms"]) > 0


def test_different_tokens_fail_the_command(luce_bench, command, monkeypatch):
    seeds, sampling = iter((1, 2)), offload.Sampling
    monkeypatch.setattr(offload, "Sampling", lambda **_: sampling(seed=next(seeds), temperature=1.0))
    assert "DIFFERENT tokens" in luce_bench(*command, status=1)


def test_a_dense_model_is_refused(luce_bench, tmp_path):
    assert "no experts" in luce_bench.fault("offload", f"model={tiny_weights(tmp_path).path}", *SETTINGS)
