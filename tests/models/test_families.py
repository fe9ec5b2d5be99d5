from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType
from hypothesis import given
from hypothesis import strategies as st

from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.ops import Attention, DeltaNet, Norm, Product, SwiGlu, Tensor
from support.tiny import SHAPES, tiny_header


def with_settings(header, settings):
    return replace(header, metadata=header.metadata | {f"{header.architecture}.{k}": v for k, v in settings.items()})


def with_tensors(header, *tensors):
    added = {name: Tensor(name, shape, GGMLQuantizationType.F32) for name, shape in tensors}
    return replace(header, tensors=header.tensors | added)


def mixers(header):
    return [type(op) for op in network_of(header).body if isinstance(op, Attention | DeltaNet)]


def test_matrices_that_read_one_input_share_a_product_and_adds_ride_on_norms():
    network = network_of(tiny_header("qwen35"))
    products = [[w.name.split(".")[2] for w in op.weights] for op in network.body if isinstance(op, Product)]
    assert products[:3] == [["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"], ["ssm_out"], ["ffn_gate", "ffn_up"]]
    assert products[4] == ["attn_q", "attn_k", "attn_v"]
    norms = [op for op in (*network.body, *network.head) if isinstance(op, Norm)]
    assert [norm.branch is not None for norm in norms] == [False, True, True, True, True]


@pytest.mark.parametrize("family", SHAPES)
def test_more_layers_need_no_more_values(family):
    few, many = ({op.out for op in network_of(tiny_header(family, layers=layers)).body} for layers in (2, 8))
    assert few == many


@pytest.mark.parametrize(("tied", "name"), [(True, "token_embd.weight"), (False, "output.weight")])
def test_the_head_falls_back_on_the_embeddings(tied, name):
    assert network_of(tiny_header("qwen3", tied=tied)).head[1].weights[0].name == name


def test_settings_may_differ_by_layer():
    header = with_settings(tiny_header("llama"), {"feed_forward_length": [512, 256], "attention.head_count": [4, 4]})
    narrow = [(f"blk.1.ffn_{role}.weight", (256, 256)) for role in ("gate", "up", "down")]
    body = network_of(with_tensors(header, *narrow)).body
    assert [op.out.width for op in body if isinstance(op, SwiGlu)] == [512, 256]


def test_the_list_of_recurrent_layers_wins_over_the_interval():
    listed = {"full_attention_interval": 4, "attention.recurrent_layers": [True, False]}
    assert mixers(with_settings(tiny_header("qwen35"), listed)) == [DeltaNet, Attention]


def without_setting(header, key):
    return replace(header, metadata={k: v for k, v in header.metadata.items() if k != f"{header.architecture}.{key}"})


@pytest.mark.parametrize("pattern", [2, [False, True] * 2])
def test_lagunas_pattern_is_a_period_or_a_list(pattern):
    header = with_settings(tiny_header("laguna", layers=4), {"attention.sliding_window_pattern": pattern})
    assert [op.window for op in network_of(header).body if isinstance(op, Attention)] == [None, 24] * 2


def test_absent_keys_mean_what_they_do_in_llama_cpp():
    assert network_of(without_setting(tiny_header("gemma4"), "final_logit_softcapping")).head[1].cap == 30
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
        ({"rope.dimension_count": 128}, "cannot turn"),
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
        network_of(with_tensors(tiny_header("llama"), (name, (64,))))


def test_rotated_weights_and_unknown_architectures_are_refused():
    header = tiny_header("qwen3")
    with pytest.raises(LuceError, match="Hadamard"):
        network_of(replace(header, metadata=header.metadata | {"prism.hadamard.block_size": 128}))
    with pytest.raises(LuceError, match="unknown architecture 'mamba'; use a model of llama, qwen3, qwen35"):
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
    attention = next(op for op in network.body if isinstance(op, Attention))
    assert 1 <= attention.rope.base <= 1e12 and 0 < attention.eps <= 1
    assert {type(n) for n in (network.trained_context, attention.rope.dims, attention.heads)} == {int}
