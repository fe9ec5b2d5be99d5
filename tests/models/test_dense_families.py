"""What Mistral 3, Gemma 3, the small Gemma 4, Phi-4-mini and Muse Glimmer need beyond the oracle models' tests."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file

from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.checkpoint import import_checkpoint, require_supported_config
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.ops.attention import Attention, Rope
from luce.models.sources.resolve import configured_header
from luce.models.tensor import Tensor
from support.oracles import Conversion, llama_convert
from support.oracles_models import oracle_model
from support.tiny import SHAPES, tiny_header


def configured(name):
    return configured_header(load_config([f"model={name}", "hardware=cpu"]).model)


def copy_of(name, tmp_path, change=lambda text: None):
    """Copies an oracle model's checkpoint. `change` edits the config of its language model."""
    folder = shutil.copytree(oracle_model(name).checkpoint, tmp_path / "checkpoint")
    config = json.loads((folder / "config.json").read_text())
    change(config.get("text_config", config))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def imported(folder):
    import_checkpoint(folder, "F32", folder.parent / "imported.gguf")
    return ModelFile(folder.parent / "imported.gguf")


@pytest.mark.parametrize(("name", "file_bytes"), [("granite-4.1-8b", 5_347_914_400), ("phi-4-mini", 2_491_874_688)])
def test_the_tensors_fill_the_published_file_but_for_its_tokenizer(name, file_bytes):
    assert 3e6 < file_bytes - configured(name).nbytes < 7e6


def test_devstral_and_muse_glimmer_have_the_published_tensors():
    devstral, glimmer = configured("devstral-small-2-24b"), configured("muse-glimmer-30b")
    assert (len(devstral.tensors), round(sum(each.size for each in devstral.tensors.values()) / 1e7)) == (363, 2357)
    assert (len(glimmer.tensors), glimmer.nbytes) == (731, 15_865_108_480)


def test_devstral_s_yarn_keeps_the_magnitude():
    assert next(network_of(configured("devstral-small-2-24b")).find(Rope)).config.yarn.magnitude == 1


def test_only_the_global_layers_of_gemma_3_scale_rope_and_the_27b_has_its_own_softmax_scale():
    attentions = list(network_of(configured("gemma-3-27b")).find(Attention))
    found = [(op.window, op.q.config.base, op.q.config.yarn.factor) for op in attentions[:12]]
    assert found == [*[(1024, 1e4, 1)] * 5, (None, 1e6, 8)] * 2
    assert attentions[0].softmax_scale == pytest.approx(168**-0.5)


@pytest.mark.parametrize(("name", "sliding_owner"), [("gemma-4-e2b", 13), ("gemma-4-e4b", 22)])
def test_the_last_layers_of_a_small_gemma_4_read_the_last_cache_of_their_kind(name, sliding_owner):
    attentions = list(network_of(configured(name)).find(Attention))
    owners, readers = attentions[sliding_owner : sliding_owner + 2], attentions[sliding_owner + 2 :]
    assert [op.writes_kv for op in attentions] == [True] * (sliding_owner + 2) + [False] * len(readers)
    assert {(op.window, op.shared_cache) for op in readers} == {(op.window, op.shared_cache) for op in owners}
    assert not any(op.shared_cache for op in attentions[:sliding_owner])


@pytest.mark.parametrize("shared", [2, 3, 500])
def test_a_layer_with_no_cache_to_share_is_refused(shared):
    header = tiny_header("gemma4-e")
    with pytest.raises(LuceError, match="no earlier layer has the keys"):
        network_of(replace(header, metadata=header.metadata | {"gemma4.attention.shared_kv_layers": shared}))


def test_the_unused_keys_and_values_of_a_published_gemma_4_file_are_not_loaded():
    plain = tiny_header("gemma4-e")
    unused = {f"blk.2.{role}.weight": (128, 256) for role in ("attn_k", "attn_v")} | {"blk.2.attn_k_norm.weight": (64,)}
    tensors = plain.tensors | {name: Tensor(name, shape, Type.F32) for name, shape in unused.items()}
    assert network_of(replace(plain, tensors=tensors)) == network_of(plain)


@pytest.mark.parametrize(("original", "kind"), [(1024, "long"), (SHAPES["phi3"].context, "short")])
def test_longrope_takes_the_long_factors_if_they_extend_the_context(original, kind):
    rope = {"frequency_factors": True, "scaling": {"original_context_length": original}}
    network = network_of(tiny_header("phi3", metadata={"rope": rope}))
    assert {op.frequency_factors.name for op in network.find(Rope)} == {f"rope_factors_{kind}.weight"}


@pytest.mark.slow
def test_gemma_3_imports_from_the_sparse_config_that_it_was_published_with(tmp_path):
    def as_published(text):
        for key in ("layer_types", "rope_parameters", "rms_norm_eps", "tie_word_embeddings", "hidden_activation"):
            del text[key]
        text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}

    file = imported(copy_of("gemma3", tmp_path, as_published))
    assert network_of(file.header) == network_of(ModelFile(oracle_model("gemma3").path).header)


@pytest.mark.slow
def test_a_gemma_3_checkpoint_keeps_its_own_softmax_scale(tmp_path):
    file = imported(copy_of("gemma3", tmp_path, lambda text: text.update(query_pre_attn_scalar=16)))
    assert {op.softmax_scale for op in network_of(file.header).find(Attention)} == {0.25}


@pytest.mark.slow
def test_the_unused_keys_of_a_published_gemma_4_checkpoint_are_left_out(tmp_path):
    folder = copy_of("gemma4-e", tmp_path)
    weights = load_file(folder / "model.safetensors")
    unused = {name.replace(".0.", ".2."): weight for name, weight in weights.items() if ".0.self_attn." in name}
    save_file(unused | weights, folder / "model.safetensors")
    assert imported(folder).header.tensors.keys() == ModelFile(oracle_model("gemma4-e").path).header.tensors.keys()


@pytest.mark.slow
def test_mistral_s_fp8_weights_import_as_llama_cpp_converts_them(tmp_path):
    import torch
    from safetensors import torch as files

    folder = copy_of("ministral3", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))
    weights = {name: weight.clone() for name, weight in files.load_file(folder / "model.safetensors").items()}
    for name in [name for name in weights if "language_model" in name and name.endswith("_proj.weight")]:
        scale = (weights[name].abs().max() / 448).bfloat16()
        weights[name] = (weights[name] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        weights |= {f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): scale.clone()}
    files.save_file(weights, folder / "model.safetensors")
    llama_convert(Conversion(folder, tmp_path / "theirs.gguf", "f32", "tekken"))

    ours, theirs = imported(folder), ModelFile(tmp_path / "theirs.gguf")
    assert ours.header.tensors == theirs.header.tensors
    assert [name for name in ours.header.tensors if not np.array_equal(ours.data(name), theirs.data(name))] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("ministral3", {"sliding_window": 4096}, "sliding_window = 4096"),
        ("ministral3", {"is_causal": False}, "is_causal"),
        ("ministral3", {"rope_scaling": {"mscale": 0.7}}, "its own mscale"),
        ("ministral3", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "each block"),
        ("ministral3", {"model_type": "mistral4"}, "unknown architecture 'mistral4'"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"model_type": "gemma3n_text"}, "unknown architecture 'gemma3n_text'"),
        ("granite", {"model_type": "granitemoehybrid"}, "unknown architecture 'granitemoehybrid'"),
        ("muse-glimmer", {"post_norm_eps": 1e-5}, "post_norm_eps"),
        ("muse-glimmer", {"layer_rope_theta": [1e4, 1e4]}, "NoPE in other layers"),
    ],
)
def test_a_variant_is_refused_from_its_config_alone(tmp_path, name, changes, cause):
    folder = copy_of(name, tmp_path, lambda text: text.update(changes))
    (folder / "model.safetensors").unlink()
    with pytest.raises(LuceError, match=cause):
        require_supported_config(folder)
