from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType
from hypothesis import given
from hypothesis import strategies as st

from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.ops.attention import Attention, Rope
from luce.models.ops.delta_net import GatedDeltaNet
from luce.models.ops.elementwise import Activation, Softcap
from luce.models.ops.norms import RmsNorm
from luce.models.tensor import Tensor
from support.tiny import tiny_header


def with_settings(header, settings):
    return replace(header, metadata=header.metadata | {f"{header.architecture}.{k}": v for k, v in settings.items()})


def with_tensors(header, *tensors):
    added = {name: Tensor(name, shape, GGMLQuantizationType.F32) for name, shape in tensors}
    return replace(header, tensors=header.tensors | added)


def mixers(header):
    return [type(op) for op in network_of(header).find(Attention | GatedDeltaNet)]


def test_smollm3_has_no_rope_in_every_fourth_layer():
    layers = network_of(tiny_header("smollm3", layers=8)).layers
    assert [bool(layer.sublayers[0].find(Rope)) for layer in layers] == [True, True, True, False] * 2


def test_llama_scales_rope_only_when_its_file_has_the_factors():
    plain = tiny_header("llama")
    assert not any(op.frequency_factors for op in network_of(plain).find(Rope))
    scaled = network_of(with_tensors(plain, ("rope_freqs.weight", (32,))))
    assert {op.frequency_factors.name for op in scaled.find(Rope)} == {"rope_freqs.weight"}


@pytest.mark.parametrize(("tied", "name"), [(True, "token_embd.weight"), (False, "output.weight")])
def test_the_head_falls_back_on_the_embeddings(tied, name):
    assert network_of(tiny_header("qwen3", tied=tied)).lm_head_weight.name == name


def test_settings_may_differ_by_layer():
    header = with_settings(tiny_header("llama"), {"feed_forward_length": [512, 256], "attention.head_count": [4, 4]})
    narrow = [(f"blk.1.ffn_{role}.weight", (256, 256)) for role in ("gate", "up", "down")]
    assert [op.width for op in network_of(with_tensors(header, *narrow)).find(Activation)] == [512, 256]


def test_the_list_of_recurrent_layers_wins_over_the_interval():
    listed = {"full_attention_interval": 4, "attention.recurrent_layers": [True, False]}
    assert mixers(with_settings(tiny_header("qwen35"), listed)) == [GatedDeltaNet, Attention]


def without_setting(header, key):
    return replace(header, metadata={k: v for k, v in header.metadata.items() if k != f"{header.architecture}.{key}"})


@pytest.mark.parametrize("pattern", [2, [False, True] * 2])
def test_lagunas_pattern_is_a_period_or_a_list(pattern):
    header = with_settings(tiny_header("laguna", layers=4), {"attention.sliding_window_pattern": pattern})
    assert [op.window for op in network_of(header).find(Attention)] == [None, 24] * 2


def test_absent_keys_mean_what_they_do_in_llama_cpp():
    (softcap,) = network_of(without_setting(tiny_header("gemma4"), "final_logit_softcapping")).find(Softcap)
    assert softcap.cap == 30
    with pytest.raises(LuceError, match="RoPE scaling other than YaRN"):
        network_of(without_setting(tiny_header("laguna"), "rope.scaling.type"))


def test_an_mtp_block_is_left_unloaded():
    plain = tiny_header("qwen35")
    header = with_settings(plain, {"block_count": 3, "nextn_predict_layers": 1})
    assert network_of(with_tensors(header, ("blk.2.nextn.enorm.weight", (256,)))) == network_of(plain)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rope.scaling.type": "yarn"}, "rope.scaling.type = 'yarn'"),
        ({"rope.scale_linear": 4.0}, "rope.scale_linear"),
        ({"attention.max_alibi_bias": 8.0}, "max_alibi_bias"),
        ({"attention.clamp_kqv": 8.0}, "clamp_kqv"),
        ({"use_parallel_residual": True}, "use_parallel_residual"),
        ({"expert_count": 8}, "expert_count"),
        ({"expert_group_count": 8}, "expert_group_count"),
        ({"rope.freq_base": float("nan")}, "rope.freq_base is nan"),
        ({"rope.freq_base": "1e4; abort()"}, "rope.freq_base"),
        ({"attention.layer_norm_rms_epsilon": 0.0}, "epsilon is 0.0"),
        ({"block_count": 2**40}, "block_count"),
        ({"block_count": 4}, "lacks the tensor blk.2"),
        ({"block_count": 1}, "the tensor 'blk.1"),
        ({"nextn_predict_layers": 2}, "MTP"),
        ({"embedding_length": None}, "lacks the key qwen35.embedding_length"),
        ({"embedding_length": 512}, r"token_embd.weight has shape \(608, 256\)"),
        ({"attention.head_count": [4]}, "1 entries for 2 blocks"),
        ({"attention.head_count_kv": 3}, "cannot share"),
        ({"attention.value_length": 32}, "differ in size"),
        ({"rope.dimension_count": 128}, "cannot rotate"),
        ({"ssm.group_count": 3}, "cannot share"),
        ({"ssm.conv_kernel": 3}, "ssm_conv1d.weight has shape"),
    ],
)
def test_settings_that_would_give_wrong_numbers_are_refused(settings, cause):
    with pytest.raises(LuceError, match=cause):
        network_of(with_settings(tiny_header("qwen35"), settings))


@pytest.mark.parametrize("name", ["rope_freqs.weight", "blk.0.attn_q.bias", "blk.0.attn_q_norm.weight"])
def test_a_tensor_that_nothing_consumes_is_refused(name):
    with pytest.raises(LuceError, match=name):
        network_of(with_tensors(tiny_header("phi3"), (name, (64,))))


def test_rotated_weights_and_unknown_architectures_are_refused():
    header = tiny_header("qwen3")
    with pytest.raises(LuceError, match="Hadamard"):
        network_of(replace(header, metadata=header.metadata | {"prism.hadamard.block_size": 128}))
    with pytest.raises(LuceError, match=r"unknown architecture 'mamba'; use a model of .*gemma4, .*llama"):
        network_of(replace(header, architecture="mamba"))


def test_an_adapter_is_not_taken_for_a_damaged_model():
    with pytest.raises(LuceError, match="is an adapter"):
        network_of(replace(tiny_header("llama"), metadata={"general.type": "adapter"}))


SCALARS = st.integers(-2, 2**64) | st.floats() | st.booleans() | st.text(max_size=4)


@pytest.mark.parametrize("key", [key.partition(".")[2] for key in tiny_header("qwen35").metadata])
@given(value=SCALARS | st.lists(SCALARS, max_size=3))
def test_any_value_gives_plain_numbers_or_one_line(key, value):
    try:
        network = network_of(with_settings(tiny_header("qwen35"), {key: value}))
    except LuceError as error:
        assert "\n" not in str(error)
        return
    attention, rope, norm = (next(network.find(kind)) for kind in (Attention, Rope, RmsNorm))
    assert 1 <= rope.config.base <= 1e12 and 0 < norm.eps <= 1
    assert {type(n) for n in (network.trained_context, rope.config.dims, attention.heads)} == {int}
