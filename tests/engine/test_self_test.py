from dataclasses import replace

import pytest

from luce.conf.detect.device import Device
from luce.conf.schema.context import KvConfig
from luce.conf.schema.hardware import Backend
from luce.engine.startup import self_test
from luce.engine.startup.self_test import TOLERANCE, require_self_test
from luce.engine.startup.self_test.results import Result
from luce.errors import LuceError
from luce.models.families import network_of
from luce.pipeline import drafter_cases, generate
from support.drafters import random_drafter
from support.emulator import emulate
from support.targets import GPUS, Target
from support.tiny import tiny_header

pytestmark = pytest.mark.slow

DEVICE = Device(Backend.cuda, "Emulated", "sm_86", 3, 2**30, 2**30)
# Two of each layer, so that the second ones are left as zeros.
NETWORK = network_of(tiny_header("qwen35", types="Q4_K", layers=4))
KV = KvConfig()

FAULTS = {
    "attention's later splits": ("gpu/ops/attention_merge.h", "start + n < used ?", "start + n == 0 ?"),
    "attention's last keys": ("gpu/tiles/attention_work.h", "= keys_below(end);", "= keys_below(end - 1);"),
    "the chunked delta rule": (
        "gpu/ops/delta_chunk_scan.h",
        "value *= factors.decay_to_end[t]",
        "value *= -factors.decay_to_end[t]",
    ),
    "a commit": ("gpu/ops/delta_recurrent.h", "node = Spec::COMMIT ?", "node = false ?"),
    "the sampler's noise": ("common/sampling.h", "uint64_t(position) << 32", "uint64_t(position + 1) << 32"),
    "the sampler": ("gpu/ops/sample.h", "VOCAB - 1 - int(", "VOCAB - 1 - 0 * int("),
}
EXPERT_FAULTS = {
    "gemma4": ("gpu/ops/grouped_gemm.h", "(m_tile.expert, matrix", "((m_tile.expert + 2) % 6, matrix"),
    # A router of zeros would hide this one.
    "laguna": ("portable/moe_route.h", "logits.at(group, token, expert)", "logits.at(group, 0, expert)"),
}
FAMILY_FAULTS = {
    "a shared cache's queries": (
        "gemma4-e",
        "gpu/ops/qk_norm_rope.h",
        "scale * factor",
        "scale * Spec::WRITES_KV",
    ),
    "a per-layer input": ("gemma4-e", "gpu/ops/swiglu.h", "load<8>(pass, token, column)", "load<8>(pass, 0, column)"),
    "a sink": ("gpt-oss", "gpu/ops/attention_merge.h", "HAS_SINKS ? 1.f : 0.f", "HAS_SINKS ? 0.f : 0.f"),
    "an expert's bias": ("gpt-oss", "gpu/ops/grouped_gemm.h", "matrix.bias + m_tile.expert * matrix.n", "matrix.bias"),
    "partial scores": ("deepseek2", "gpu/ops/latent_attention.h", "others[1][i] + others[2][i]", "others[1][i]"),
    "Mamba-2's skip": ("nemotron_h_moe", "gpu/ops/delta_chunk_prepare.h", "t == j ? head", "t == j + 1 ? head"),
    "a short convolution's commit": ("lfm2", "portable/gated_short_conv.h", "+ tokens[of].node", "+ of"),
}
DRAFTERS = {
    "dflash": {"window": 40, "sliding": [0], "own_embedding": True, "output_vocab": 1100},
    "dflash2": {"causal": False},
    "dspark": {"block": 5},
}
# Each has the kind of drafter, the part that must be blamed, and the change to a file.
SPECULATION_FAULTS = {
    "DFlash2's convolution": ("dflash2", "the drafter", "portable/dynamic_conv.h", "Spec::SIDE", "(1 - Spec::SIDE)"),
    "MTP's saved state": ("mtp", "the drafter", "portable/mtp_input.h", "saved_state, slot)", "saved_state, 0 * slot)"),
    "a tree's priorities": ("dflash", "tree building", "portable/build_tree.h", "(log_probability + ", "("),
    "acceptance": ("dflash", "acceptance", "portable/accept_path.h", "== nodes[node].sampled", "!= -1"),
}


def with_fault(project, path, right, wrong):
    assert right in project.files[path]
    return emulate(replace(project, files={**project.files, path: project.files[path].replace(right, wrong)}))


@pytest.fixture(scope="module")
def project():
    return generate(NETWORK, Target("sm_86").config())


@pytest.mark.parametrize("family", ["gemma4", "laguna"])
def test_models_with_experts_pass_unless_a_token_takes_the_wrong_ones(family):
    network = network_of(tiny_header(family, types="Q4_K"))
    project = generate(network, Target("sm_86").config())
    assert self_test.self_test(emulate(project), network, KV) < TOLERANCE / 2
    result = self_test.worst_result(with_fault(project, *EXPERT_FAULTS[family]), network, KV)
    assert not result.passed and "routing" in result.part


@pytest.mark.parametrize("fault", FAMILY_FAULTS)
def test_the_ops_that_only_some_families_have_are_checked(fault):
    family, *change = FAMILY_FAULTS[fault]
    network = network_of(tiny_header(family, types="Q8_0"))
    project = generate(network, Target("sm_86").config())
    assert self_test.self_test(emulate(project), network, KV) < TOLERANCE / 2
    assert not self_test.worst_result(with_fault(project, *change), network, KV).passed


def drafting(folder, kind, target, *settings):
    """Returns a model with a drafter of this kind, and its config."""
    header = tiny_header("qwen35moe" if kind == "mtp" else "llama", layers=2, vocab=2400, mtp=kind == "mtp")
    draft = kind if kind == "mtp" else random_drafter(folder / "drafter.gguf", header, kind, **DRAFTERS[kind])
    return network_of(header), target.config(f"draft={draft}", *settings)


def result_of(build, network, config):
    return self_test.worst_result(build, network, config.kv, drafters=drafter_cases(network, config))


@pytest.mark.parametrize(
    ("kind", "kv_type"), [("dflash", "f16"), ("dflash2", "q8_0"), ("dspark", "tq3_0"), ("mtp", "f16")]
)
def test_a_right_drafter_passes(tmp_path, kind, kv_type):
    network, config = drafting(tmp_path, kind, Target("sm_86"), f"kv.type={kv_type}")
    assert any(drafter_cases(network, config))
    assert result_of(emulate(generate(network, config)), network, config).error < TOLERANCE / 2


@pytest.mark.parametrize("fault", SPECULATION_FAULTS)
def test_a_fault_in_speculation_is_found_and_named(tmp_path, fault):
    kind, part, *change = SPECULATION_FAULTS[fault]
    network, config = drafting(tmp_path, kind, Target("sm_86"))
    result = result_of(with_fault(generate(network, config), *change), network, config)
    assert (result.passed, result.part) == (False, part)


def test_a_right_build_passes_and_is_tested_once_for_each_driver(project, monkeypatch):
    build = emulate(project)
    require_self_test(build, NETWORK, KV, DEVICE)

    monkeypatch.setattr(self_test, "worst_result", lambda *_, **__: Result("a sublayer", 1.0))
    require_self_test(build, NETWORK, KV, DEVICE)
    with pytest.raises(LuceError, match="wrong numbers"):
        require_self_test(build, NETWORK, KV, replace(DEVICE, driver="newer"))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_refused(project, fault):
    build = with_fault(project, *FAULTS[fault])
    with pytest.raises(LuceError, match="wrong numbers on Emulated"):
        require_self_test(build, NETWORK, KV, DEVICE)
    assert not list(build.directory.glob("passed-*"))


def test_what_the_cache_loses_is_not_an_error():
    network, config = network_of(tiny_header("llama", layers=1)), Target("sm_86").config("kv.type=tq3_0")
    assert self_test.self_test(emulate(generate(network, config)), network, config.kv) < TOLERANCE / 2


@pytest.mark.parametrize("target", GPUS)
def test_a_gpu_passes(target):
    assert self_test.self_test(target.build(NETWORK), NETWORK, KV) < TOLERANCE / 2


@pytest.mark.parametrize("family", ["nemotron_h", "nemotron_h_moe", "qwen3next", "lfm2moe"])
@pytest.mark.parametrize("target", GPUS[:1])
def test_a_gpu_passes_with_other_recurrent_states(target, family):
    network = network_of(tiny_header(family, types="Q4_K"))
    assert self_test.self_test(target.build(network), network, KV) < TOLERANCE / 2


@pytest.mark.parametrize("kind", [*DRAFTERS, "mtp"])
@pytest.mark.parametrize("target", GPUS[:1])
def test_a_gpu_passes_with_a_drafter(tmp_path, target, kind):
    network, config = drafting(tmp_path, kind, target)
    assert result_of(target.compile(generate(network, config), config), network, config).error < TOLERANCE / 2
