"""The 27B and its drafter compile for each GPU, with its matrix instructions and no spills in the decode kernels."""

import re

import pytest

from luce.build import builder
from luce.build.driver import LOG
from luce.codegen.encoder.generate import generate_encoder
from luce.conf.compose import load_config
from luce.conf.files import names
from luce.conf.schema.hardware import Backend, Matrix
from luce.models.families import network_of
from luce.models.sources.projectors import projector_header
from luce.models.sources.resolve import header_for
from luce.models.vision import vision_network
from luce.optimizations.pflash.program import scorer_config, scorer_project
from luce.pipeline import build_model
from support.disassembly import disassemble

pytestmark = pytest.mark.toolchain

IN_CI = ("rtx2080ti", "rtx3090", "h100", "rtx5090", "rx7900xtx", "strix-halo", "r9700")
OTHERS = [name for name in names("hardware") if name not in IN_CI and not re.match("cpu|sm_|gfx", name)]
# Each matrix layer's int8 instruction, and then its fp16 instruction.
INSTRUCTIONS = {
    Matrix.dot: ("IDP.4A",),
    Matrix.mma_turing: ("IMMA.8816.S8.S8", "HMMA.1688.F32"),
    Matrix.mma: ("IMMA.16832.S8.S8", "HMMA.16816.F32"),
    Matrix.wmma_rdna3: ("v_wmma_i32_16x16x16_iu8", "v_wmma_f32_16x16x16_f16"),
    Matrix.wmma_rdna4: ("v_wmma_i32_16x16x16_iu8", "v_wmma_f32_16x16x16_f16"),
}
WARPGROUP_INSTRUCTIONS = ("IMMA.16832.S8.S8", "IGMMA.64x32x32.U8.S8", "HGMMA.64x16x16.F32")
USES_MMA = r"\w+_gemm(_\d+)?_m(8|16|32)_kernel|(latent_)?attention(_\d+)?_(decode|prefill|q16)_kernel"
PREFILL_ONLY = re.compile(r"\w+_gemm(_\d+)?_(mid|large)_m_kernel|\w*attention(_\d+)?_prefill_kernel|\w+_chunk_\w+")
WITH_OTHER_OPS = [
    *("gpt-oss-20b", "gpt-oss-120b", "glm-4.7-flash", "qwen3-coder-next", "lfm2.5-1.2b", "lfm2-8b-a1b"),
    *("nemotron-3-nano-30b-a3b", "nemotron-3.5-lightning-30b-a3b", "nemotron-3-nano-4b"),
]
WITH_THE_SAME_OPS = [
    *("qwen3.8-27b", "qwen3.6-35b-a3b", "gemma-4-31b", "gemma-4-26b-a4b", "laguna-xs-2.1", "devstral-small-2-24b"),
    *("gemma-3-27b", "gemma-4-e2b", "gemma-4-e4b", "granite-4.1-8b", "muse-glimmer-30b", "phi-4-mini"),
]


def built(*overrides):
    config = load_config(overrides)
    build = build_model(header_for(config.model), config)
    code = disassemble(build, USES_MMA)
    expected = WARPGROUP_INSTRUCTIONS if config.hardware.has_warpgroup_mma else INSTRUCTIONS[config.hardware.matrix]
    assert [name for name in expected if name not in code] == []
    assert config.hardware.backend is Backend.hip or ("LDGSTS" in code) == config.hardware.async_copy
    assert not re.search(r"LDGSTS.*desc\[UR\d*[13579]\]", code)  # an illegal instruction; see vendor/ptx.h
    return build.manifest.resources


@pytest.mark.parametrize("hardware", [*IN_CI, *(pytest.param(name, marks=pytest.mark.every_gpu) for name in OTHERS)])
def test_the_27b_compiles_without_spills_in_decode(hardware):
    resources = built("model=qwen3.6-27b", f"hardware={hardware}")
    assert all(used.registers > 0 for used in resources.values())
    spilled = {name: used.spill_bytes for name, used in resources.items() if used.spill_bytes}
    assert {name: size for name, size in spilled.items() if not PREFILL_ONLY.fullmatch(name)} == {}


@pytest.mark.every_gpu
@pytest.mark.parametrize("hardware", ["rtx3090", "rtx5090", "r9700"])
@pytest.mark.parametrize("model", WITH_THE_SAME_OPS)
def test_the_other_large_models_compile(model, hardware):
    assert all(used.registers > 0 for used in built(f"model={model}", f"hardware={hardware}").values())


@pytest.mark.every_gpu
@pytest.mark.parametrize("hardware", ["rtx3090", "r9700"])
@pytest.mark.parametrize("model", WITH_OTHER_OPS)
def test_the_models_with_other_ops_compile_without_spills_in_decode(model, hardware):
    resources = built(f"model={model}", f"hardware={hardware}", "kv.type=q8_0")
    assert [name for name, used in resources.items() if used.spill_bytes and not PREFILL_ONLY.fullmatch(name)] == []


@pytest.mark.every_gpu
@pytest.mark.parametrize("hardware", ["rtx3090", "h100", "rtx5090", "r9700", "strix-halo"])
@pytest.mark.parametrize("kv_type", ["f16", "fp8_fp4"])
def test_deepseek_v4_compiles_without_spills_in_decode(kv_type, hardware):
    """Its first four layers have every kind of attention."""
    model = ["model=deepseek-v4-flash", "model.shapes.layers=4", "draft=none", "experts.offload=false"]
    config = load_config([*model, f"kv.type={kv_type}", f"hardware={hardware}", "batch.tokens=16", "batch.outputs=16"])
    resources = build_model(header_for(config.model), config).manifest.resources
    assert resources["compressed_attention_kernel"].registers > 0
    assert [name for name, used in resources.items() if used.spill_bytes and not PREFILL_ONLY.fullmatch(name)] == []


@pytest.mark.parametrize("hardware", ["rtx3090", "r9700"])
def test_offloaded_experts_compile(hardware):
    resources = built("model=qwen3.6-35b-a3b", f"hardware={hardware}", "experts.resident=0.6", "draft=none")
    assert any("exps_gemm" in name and used.registers > 0 for name, used in resources.items())


@pytest.mark.parametrize("hardware", ["rtx3090", "rx7900xtx", "r9700"])
def test_the_megakernel_compiles_with_a_quantized_cache(hardware):
    model = ["model=qwen3.5-0.8b", "model.quant=Q4_K_M", "kv.key_type=q4_0", "kv.value_type=tq3_0"]
    resources = built(*model, f"hardware={hardware}", "megakernel.enabled=true", "batch.tokens=16", "batch.outputs=16")
    assert any(name.startswith("megakernel") and used.registers > 0 for name, used in resources.items())


@pytest.mark.parametrize("hardware", ["rtx3090", "r9700"])
def test_the_scorer_compiles(hardware):
    config = scorer_config(load_config(["model=qwen3.6-27b", f"hardware={hardware}", "pflash.mode=auto"]))
    build = builder.build(scorer_project(network_of(header_for(config.model)), config), config)
    assert INSTRUCTIONS[config.hardware.matrix][-1] in disassemble(build, USES_MMA)


@pytest.mark.parametrize("hardware", ["h100", "rtx3090", "rtx2080ti", "rx7900xtx", "r9700"])
def test_the_vision_encoder_compiles_without_spills(hardware):
    config = load_config(["model=qwen3.8-27b", "model.projector=synthetic", f"hardware={hardware}"])
    build = builder.build(generate_encoder(vision_network(projector_header(config.model)), config), config)
    assert [name for name, used in build.manifest.resources.items() if used.spill_bytes] == []
    expected = "HGMMA" if config.hardware.has_warpgroup_mma else INSTRUCTIONS[config.hardware.matrix][-1]
    assert expected in disassemble(build, r"attention_kernel|\w+_gemm_kernel")
    assert "wgmma.mma_async instructions are serialized" not in (build.directory / LOG).read_text()


@pytest.mark.parametrize("model", ["smolvlm-256m", "qwen3.8-27b"])
def test_the_encoders_attention_writes_every_wgmmas_a_registers_within_its_loop(model):
    """ptxas has overwritten an A operand that was loaded before the loop, which the emulator cannot show."""
    config = load_config([f"model={model}", "model.projector=synthetic", "hardware=h100"])
    build = builder.build(generate_encoder(vision_network(projector_header(config.model)), config), config)
    _, loop = disassemble(build, "attention_kernel").split("BAR.SYNC")
    wgmmas = list(re.finditer(r"HGMMA\S+ R\d+, (R\d+),", loop))
    assert len(wgmmas) >= 8
    assert [wgmma[0] for wgmma in wgmmas if not re.search(rf"[A-Z]\S* {wgmma[1]},", loop[: wgmma.start()])] == []


@pytest.mark.every_gpu
@pytest.mark.parametrize(
    "machine",
    [
        *(f"hardware={card} experts.device=cpu" for card in ("rtx3090", "rtx5090")),
        "hardware=r9700 experts.device=strix-halo",
        "hardware=strix-halo",
    ],
)
@pytest.mark.parametrize("model", ["deepseek-v4-flash", "deepseek-v4.1-flash"])
def test_deepseek_and_its_drafter_compile_without_spills_in_decode(model, machine):
    resources = built(f"model={model}", *machine.split())
    assert [name for name, used in resources.items() if used.spill_bytes and not PREFILL_ONLY.fullmatch(name)] == []
