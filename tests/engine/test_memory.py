import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from luce.codegen.manifest import Limits, Manifest, Sizes
from luce.conf.compose import load_config
from luce.conf.schema import Config, KvConfig
from luce.conf.schema.hardware import HardwareConfig
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.sources.resolve import header_for
from luce.pipeline import generate, plan_manifest, plan_memory, resolve_memory

MIB, GIB = 2**20, 2**30


def plan(memory_gib, *, context=None, trained=262144, backend="cuda", free=None):
    manifest = Manifest(
        backend=backend,
        arch="sm_86",
        vocab=1000,
        trained_context=trained,
        limits=Limits(rows=1024, outputs=64, tree_rows=32, page_tokens=64),
        sizes=Sizes(weights=16 * GIB, scratch=256 * MIB, kv_page=4 * MIB, state_slot=128 * MIB),
        tensors=(),
        kernels=(),
    )
    return plan_memory(
        manifest, Config(hardware=HardwareConfig(memory_gib=memory_gib), kv=KvConfig(context=context)), free
    )


def test_the_parts_and_the_largest_context():
    roomy = plan(24)
    sizes = {
        "weights": 16 * GIB,
        "drafter": 0,
        "kv": 11 * GIB // 2,
        "state": GIB,
        "scratch": 256 * MIB,
        "driver": 768 * MIB,
    }
    assert roomy.parts == sizes | {"scorer": 0, "experts": 0, "encoder": 0}
    assert (roomy.context, roomy.pages, roomy.slots) == (90112, 1408, 8)
    assert (roomy.largest_context, roomy.problem) == (98304, None)
    assert plan(24, backend="cpu").driver == 0


def test_an_unset_context_is_the_most_that_fits_and_was_trained():
    assert plan(19).context == 16384
    assert plan(24, free=19 * GIB).context == 16384
    assert plan(24, trained=8192).context == 8192
    assert plan(80).context == 131072


def test_the_headroom_gives_way_only_to_the_first_32768_tokens():
    assert (plan(20.25).context, plan(20.25).total) == (32768, 20 * GIB)
    assert plan(21).total == 20.5 * GIB


def test_requests_share_a_cache_beyond_the_trained_context():
    shared = plan(24, context=65536, trained=8192)
    assert (shared.context, shared.request_context) == (65536, 8192)


def test_a_model_with_sliding_windows_runs_fewer_requests_on_a_small_card():
    def plan_on(hardware):
        config = load_config(["model=gemma-4-31b", "draft=none", f"hardware={hardware}"])
        return plan_memory(generate(network_of(header_for(config.model)), config).manifest, config)

    small, large = plan_on("rtx3090"), plan_on("h100")
    assert (small.slots, small.problem, large.slots) == (2, None, 8) and small.context > 16384


def test_an_unknown_capacity_refuses_nothing():
    unknown = plan(0, context=10**6)
    assert (unknown.largest_context, unknown.problem) == (None, None)


@given(st.integers(18 * GIB + 4 * MIB, 30 * GIB))
def test_the_largest_context_fits_and_one_more_token_does_not(free):
    largest = plan(0, free=free).largest_context
    plan(0, free=free, context=largest).require_fit()
    with pytest.raises(LuceError, match=f"set kv.context={largest} or less"):
        plan(0, free=free, context=largest + 1).require_fit()


@pytest.mark.parametrize(
    ("memory_gib", "context", "remedy"),
    [(11, None, "smaller model"), (17.5, None, "set serve.max_running=3"), (17.5, 90000, "under 10.7 GB")],
)
def test_a_model_that_does_not_fit_gives_the_numbers_and_a_remedy(memory_gib, context, remedy):
    with pytest.raises(LuceError, match=rf"^the model does not fit.*weights 16.00.*{memory_gib:.2f} GiB.*{remedy}"):
        plan(memory_gib, context=context).require_fit()


def planned(*overrides):
    config = load_config(["model=qwen3.6-27b", "hardware=rtx3090", *overrides])
    network = network_of(header_for(config.model))
    config = resolve_memory(network, config)
    return config.kv.label, plan_memory(plan_manifest(network, config), config)


@pytest.mark.parametrize(("context", "kind"), [(16384, "f16"), (131072, "q8_0"), (262144, "q4_0"), (380000, "tq3_0")])
def test_the_most_exact_kv_type_that_fits_the_context_is_taken(context, kind):
    found, plan = planned(f"kv.context={context}")
    assert (found, plan.problem) == (kind, None)


def test_a_kv_type_that_was_asked_for_stays_though_it_does_not_fit():
    kind, plan = planned("kv.context=131072", "kv.type=f16")
    assert kind == "f16" and "set kv.context=" in plan.problem


def test_the_27b_with_its_drafter_and_a_scorer_fits_24_gb_at_128k():
    _, plan = planned("kv.context=131072", "pflash.mode=always")
    assert plan.problem is None and plan.drafter > GIB / 2 and plan.scorer > GIB / 4


def test_with_a_pool_only_host_memory_grows_with_the_context():
    (_, short), (kind, long) = (planned(f"kv.context={context}", "kvflash.pool=8192") for context in (65536, 262144))
    assert (kind, long.total, long.cold, long.problem) == ("f16", short.total, 4 * short.cold, None)


@pytest.mark.parametrize(("memory_gib", "context"), [(23.5, 131072), (22.5, 98304)])
def test_the_27b_and_its_drafter_serve_an_agent_on_an_rtx3090_with_no_settings(memory_gib, context, capsys):
    kind, plan = planned(f"hardware.memory_gib={memory_gib}")
    assert (kind, plan.problem, plan.slots) == ("q8_0", None, 8) and plan.drafter
    assert context <= plan.request_context <= 131072
    assert plan.total <= (memory_gib - 1.5) * GIB  # a desktop takes 1 GiB, and may grow by half of that
    assert f"in q8_0, which is nearly lossless, for a context of {plan.context:,} tokens" in capsys.readouterr().err


def test_an_rtx3090_offers_less_than_its_nominal_size():
    assert 24125 * MIB < planned()[1].capacity <= 24126 * MIB


def test_measured_free_memory_is_not_charged_for_the_desktop_again():
    config = load_config(["model=qwen3.6-27b", "hardware=rtx3090"])
    network, free = network_of(header_for(config.model)), 24126 * MIB - GIB
    config = resolve_memory(network, config, free)
    plan = plan_memory(plan_manifest(network, config), config, free)
    assert plan.context == 131072 and plan.total <= free - GIB // 2


def test_a_card_with_room_keeps_f16_and_needs_no_savings(capsys):
    kind, plan = planned("hardware=rtx5090")
    assert (kind, plan.context, plan.pages, plan.host_weights) == ("f16", 131072, 2048, 0)
    assert not capsys.readouterr().err


def test_the_savings_come_before_q8_0_and_nothing_lossier_is_chosen_unasked():
    kind, plan = planned("hardware.memory_gib=27.5")
    assert (kind, plan.context) == ("f16", 131072) and plan.host_weights
    kind, plan = planned("hardware.memory_gib=19.5")
    assert (kind, plan.problem) == ("q8_0", None) and plan.context < 131072


def test_a_drafter_s_window_beyond_any_context_needs_no_ring_buffer():
    assert planned(f"draft.window={2**30}")[1].problem is None


def test_under_wsl2_the_plan_does_not_count_on_pinning_a_large_embedding(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    plan = planned()[1]
    assert not plan.host_weights and plan.context > 98304


@pytest.mark.parametrize("saving", ["draft_ring", "pool_slots", "host_embedding"])
def test_each_saving_lengthens_the_context(saving):
    assert planned(f"memory.{saving}=false")[1].largest_context < planned()[1].largest_context - 16384


@pytest.mark.parametrize(
    "settings",
    [
        ("kv.context=131072", "kv.type=f16"),
        ("hardware.memory_gib=18",),
        ("hardware.memory_gib=17",),
        ("kvflash.pool=131072", "kvflash.policy=recency"),
        ("model=qwen3.6-35b-a3b", "hardware=rtx3060", "experts.offload=false"),
        ("model=qwen3.6-35b-a3b", "hardware=rtx3060", "experts.resident=0.9"),
    ],
    ids=" ".join,
)
def test_each_setting_that_an_error_offers_makes_the_model_fit(settings):
    plan = planned(*settings)[1]
    offered = [re.findall(r"\S+=\S+", remedy) for remedy in plan.remedies if remedy.startswith("set ")]
    assert 2 <= len(plan.remedies) <= 3 and offered
    assert [planned(*settings, *remedy)[1].problem for remedy in offered] == [None] * len(offered)
