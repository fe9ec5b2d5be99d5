"""The configs' tensor tables against published files, and the quant mixes against llama.cpp's quantizer."""

from collections import Counter

import pytest

from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.gguf.quant_mix import QUANT_MIXES, with_quant_mix
from luce.models.sources.resolve import configured_header
from support.oracles import llama_quantize
from support.tiny import tiny_header, tiny_model


def configured(name, *overrides):
    return configured_header(load_config([f"model={name}", "hardware=cpu", *overrides]).model)


def test_the_flagship_has_the_published_payloads():
    header = configured("qwen3.6-27b")
    assert header.nbytes == 16_806_250_496
    assert sum(tensor.size for tensor in header.tensors.values()) == 26_895_998_464
    header_bytes = 16_817_244_384 - header.nbytes
    assert configured("qwen3.6-27b", "model.quant=IQ4_XS").nbytes + header_bytes == 15_440_005_344


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("qwen3.6-27b", {"F32": 449, "Q6_K": 65, "Q5_K": 48, "Q4_K": 289}),
        ("qwen3.5-27b", {"F32": 353, "Q8_0": 96, "Q6_K": 43, "Q5_K": 96, "Q4_K": 263}),
        ("qwen3.5-0.8b", {"F32": 133, "Q8_0": 36, "Q6_K": 17, "Q5_K": 36, "Q4_K": 98}),
        ("gemma-4-26b-a4b", {"F32": 392, "Q8_0": 28, "Q6_K": 14, "Q4_K": 192, "Q5_0": 32}),
        ("laguna-xs-2.1", {"F32": 239, "Q6_K": 60, "Q4_K": 379}),
    ],
)
def test_q4_k_m_has_the_type_counts_of_the_published_file(name, counts):
    assert Counter(t.type.name for t in configured(name, "model.quant=Q4_K_M").tensors.values()) == counts


@pytest.mark.parametrize(
    ("name", "file_bytes"),
    [("qwen3-coder-30b-a3b", 18_556_649_472), ("qwen2.5-coder-32b", 19_851_336_672), ("llama-3.1-8b", 4_920_739_232)],
)
def test_the_tensors_fill_the_published_q4_k_m_file(name, file_bytes):
    # The rest of the file is its header, which is mostly the tokenizer.
    assert 5e6 < file_bytes - configured(name).nbytes < 8e6


@pytest.mark.parametrize(
    ("name", "tensors", "file_bytes", "header_mb"),
    [("gpt-oss-20b", 459, 12_109_566_560, 13), ("glm-4.7-flash", 844, 18_312_339_808, 9)],
)
def test_a_config_has_the_tensors_of_the_published_file(name, tensors, file_bytes, header_mb):
    header = configured(name)
    assert (len(header.tensors), round((file_bytes - header.nbytes) / 1e6)) == (tensors, header_mb)


def test_llama_31_has_its_rope_frequency_factors():
    assert configured("llama-3.1-8b").tensors["rope_freqs.weight"].shape == (64,)


def test_the_35b_has_the_published_counts_and_gemma_31b_its_tensors():
    counts = Counter(tensor.type.name for tensor in configured("qwen3.6-35b-a3b").tensors.values())
    assert counts == {"F32": 361, "Q8_0": 251, "Q6_K": 4, "Q5_K": 37, "Q4_K": 80}
    assert len(configured("gemma-4-31b").tensors) == 833


def test_qwen38_has_the_mix_of_the_published_file():
    header = configured("qwen3.8-27b")
    assert Counter(tensor.type.name for tensor in header.tensors.values()) == {
        **{"F32": 360, "Q8_0": 98, "Q6_K": 8},
        **{"Q5_K": 51, "Q4_K": 55, "IQ4_XS": 211, "IQ3_S": 46, "IQ3_XXS": 17, "Q3_K": 9},
        **{"IQ2_S": 7, "IQ2_XS": 2, "IQ4_NL": 1, "Q2_K": 1},
    }
    read = [tensor for name, tensor in header.tensors.items() if not name.startswith(("token_embd", "blk.64."))]
    assert sum(tensor.nbytes for tensor in read) == pytest.approx(13.345e9, rel=0.002)


@pytest.mark.parametrize(
    ("name", "usual", "millions"),
    [
        ("qwen3.5-0.8b", "BF16", 752),
        ("qwen3-0.6b", "BF16", 752),
        ("smollm2-135m", "Q8_0", 135),
        ("smollm2-360m", "Q8_0", 362),
        ("smollm2-1.7b", "Q8_0", 1711),
        ("smollm3-3b", "Q8_0", 3075),
        ("gpt-oss-120b", "Q8_0", 116829),
    ],
)
def test_each_config_describes_a_whole_model(name, usual, millions):
    header = configured(name)
    assert network_of(header).lm_head_weight.type.name == usual
    assert round(sum(tensor.size for tensor in header.tensors.values()) / 1e6) == millions


# Each is deep enough for the rules that depend on depth. As in SmolLM2, 256 does not divide llama's hidden size.
QUANTIZED_SHAPES = {
    "qwen35": {"layers": 10, "kv_heads": 1, "ffn": 256},
    "llama": {"layers": 9, "hidden_size": 96, "ffn": 256},
    "qwen2": {"layers": 9, "ffn": 256},
    "smollm3": {"layers": 9, "kv_heads": 1, "ffn": 256},
    "qwen3moe": {"layers": 9, "kv_heads": 1},
    "deepseek2": {"layers": 3, "ffn": 256},
    "nemotron_h_moe": {"layers": 11, "hidden_size": 96},
    "lfm2": {"layers": 9, "ffn": 256},
}


@pytest.fixture(scope="module", params=QUANTIZED_SHAPES)
def float_model(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("float"), request.param, vocab=272, **QUANTIZED_SHAPES[request.param])


@pytest.mark.slow
@pytest.mark.parametrize("quant", sorted(QUANT_MIXES.keys() - {"F32"}))
def test_quant_mixes_match_the_quantizer(float_model, tmp_path, quant):
    quantized = ModelFile(llama_quantize(float_model.path, tmp_path / "quantized.gguf", quant))
    assert with_quant_mix(float_model.header, quant).tensors == quantized.header.tensors


@pytest.mark.parametrize(
    ("quant", "overrides", "message"),
    [
        ("Q4_KM", {}, "did you mean 'Q4_K_M'"),
        ("Q8_0", {"ffn_dwon": "F16"}, "did you mean 'ffn_down'"),
        ("Q8_0", {"ffn_down": "BF17"}, "did you mean 'BF16'"),
        ("Q8_0", {"ffn_down": "F16*two BF16"}, "unknown quant type 'F16.two'"),
        ("Q8_0", {"ffn_down": ""}, "unknown quant type ''"),
    ],
)
def test_misspellings_get_the_nearest_name(quant, overrides, message):
    with pytest.raises(LuceError, match=message):
        with_quant_mix(tiny_header("llama"), quant, overrides)
