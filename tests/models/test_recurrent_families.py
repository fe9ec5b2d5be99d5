"""What is particular to Nemotron-H, Qwen3-Next and LFM2: their other layouts, their refusals and their sizes."""

import json
from dataclasses import replace

import numpy as np
import pytest

from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.checkpoint import require_supported_config
from luce.models.checkpoint.config import read_config, shapes_of
from luce.models.families import network_of
from luce.models.ops.attention import Attention
from luce.models.ops.mamba import Mamba2
from luce.models.ops.moe import Route
from luce.models.ops.short_conv import GatedShortConv
from luce.models.reference import Reference
from luce.models.sources.resolve import configured_header
from luce.models.sources.shapes import float_header
from support.oracles import llama_logits
from support.tiny import random_model, tiny_header, with_early_layout

# As in the first checkpoints, which predate `layers_block_type` and `layer_types`.
NEMOTRON = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*E",
    **{"hidden_size": 256, "vocab_size": 608, "max_position_embeddings": 4096},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "attention_head_dim": 128},
    **{"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 128, "conv_kernel": 4},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "time_step_limit": [0.0, float("inf")]},
    **{"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128},
}
LFM2 = {
    "model_type": "lfm2",
    "full_attn_idxs": [1],
    **{"hidden_size": 256, "vocab_size": 608, "max_position_embeddings": 4096, "num_hidden_layers": 3},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "block_ff_dim": 6656},
}


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def network_from(folder, config):
    return network_of(float_header(shapes_of(*read_config(with_config(folder, config)))))


def test_an_early_nemotron_config_gives_its_pattern_of_layers(tmp_path):
    ops = list(network_from(tmp_path, NEMOTRON).find(Mamba2 | Route | Attention))
    assert list(map(type, ops)) == [Mamba2, Route, Attention, Route]
    assert ops[2].head_dim == 128


def test_an_early_lfm2_config_gives_its_layers_and_its_ffn_size(tmp_path):
    network = network_from(tmp_path, LFM2)
    assert list(map(type, network.find(GatedShortConv | Attention))) == [GatedShortConv, Attention, GatedShortConv]
    # This is LFM2-350M's.
    assert {tensor.outputs for tensor in network.weights if "ffn_up" in tensor.name} == {4608}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (NEMOTRON | {"moe_latent_size": 128}, r"latent experts \(moe_latent_size\)"),
        (NEMOTRON | {"time_step_limit": [0.001, float("inf")]}, "time_step_limit"),
        (NEMOTRON | {"time_step_limit": [0.0, 100.0]}, "time_step_limit"),
        (NEMOTRON | {"mlp_hidden_act": "silu"}, "mlp_hidden_act = 'silu'"),
        (NEMOTRON | {"use_bias": True}, "use_bias"),
        (NEMOTRON | {"n_group": 2}, "expert_group_count"),
        (NEMOTRON | {"norm_topk_prob": False}, "expert_weights_norm"),
        (NEMOTRON | {"hybrid_override_pattern": "ME*-"}, "the layer pattern"),
        (NEMOTRON | {"n_groups": 3}, "cannot make 8 heads in 3 groups"),
        (LFM2 | {"conv_bias": True}, "conv_bias"),
        (LFM2 | {"model_type": "lfm2_moe", "use_expert_bias": False}, "use_expert_bias"),
    ],
)
def test_a_variant_that_luce_does_not_compute_is_refused_from_its_config(tmp_path, config, cause):
    with pytest.raises(LuceError, match=cause):
        require_supported_config(with_config(tmp_path, config))


def test_latent_experts_are_refused_from_a_gguf_header():
    header = tiny_header("nemotron_h_moe")
    with pytest.raises(LuceError, match="latent experts"):
        network_of(replace(header, metadata=header.metadata | {"nemotron_h_moe.moe_latent_size": 1024}))


@pytest.mark.parametrize(("name", "file_bytes"), [("lfm2.5-1.2b", 730_895_168), ("lfm2-8b-a1b", 5_044_779_712)])
def test_lfm2_fills_the_published_file(name, file_bytes):
    header = configured_header(load_config([f"model={name}", "hardware=cpu"]).model)
    assert 2e6 < file_bytes - header.nbytes < 3e6  # The rest is the header, which is mostly the tokenizer.


@pytest.mark.slow
def test_an_early_qwen3next_file_is_read_as_llama_cpp_reads_it(tmp_path):
    file, tokens = random_model(tmp_path, with_early_layout(tiny_header("qwen3next", types="F32"))), range(0, 600, 15)
    assert "blk.0.ssm_in.weight" in file.header.tensors
    ours = Reference(network_of(file.header), file).logits(tokens)
    np.testing.assert_allclose(ours, llama_logits(file.path, tokens, exact=True), atol=2e-4)
