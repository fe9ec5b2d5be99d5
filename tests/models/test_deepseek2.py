"""GLM-4.7-Flash's MTP block and cache, and the other models of its GGUF architecture, which are refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from luce.conf.compose import load_config
from luce.conf.schema.context import KvType
from luce.errors import LuceError
from luce.models.checkpoint import checkpoint_header, import_checkpoint, require_supported_config
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.ops.latent_attention import LatentAttention
from luce.models.sources.resolve import configured_header
from support.oracles import Conversion, llama_convert
from support.oracles_models import VOCAB, oracle_model
from support.tiny import tiny_header


def checkpoint_with(folder, **changes):
    folder = shutil.copytree(oracle_model("deepseek2").checkpoint, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def with_settings(header, settings):
    """None removes a key."""
    metadata = header.metadata | {f"deepseek2.{key}": value for key, value in settings.items()}
    return replace(header, metadata={key: value for key, value in metadata.items() if value is not None})


def glm_header():
    return configured_header(load_config(["model=glm-4.7-flash", "hardware=cpu"]).model)


@pytest.mark.slow
def test_the_mtp_block_imports_as_llama_cpp_converts_it(tmp_path):
    folder, rng = checkpoint_with(tmp_path / "checkpoint", num_nextn_predict_layers=1), np.random.default_rng(0)
    weights = load_file(folder / "model.safetensors")
    shapes = {name.partition("layers.1.")[2]: weight.shape for name, weight in weights.items() if "layers.1." in name}
    shapes |= {f"{name}.weight": (256,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes |= {f"{name}.weight": (VOCAB, 256) for name in ("embed_tokens", "shared_head.head")}
    shapes["eh_proj.weight"] = (256, 512)
    weights |= {f"model.layers.2.{name}": rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")

    import_checkpoint(folder, "F32", tmp_path / "ours.gguf")
    llama_convert(Conversion(folder, tmp_path / "theirs.gguf", "f32", pre_tokenizer="glm4"))
    ours, theirs = ModelFile(tmp_path / "ours.gguf"), ModelFile(tmp_path / "theirs.gguf")
    copies = {"blk.2.nextn.embed_tokens.weight", "blk.2.nextn.shared_head_head.weight"}
    assert theirs.header.tensors.keys() - ours.header.tensors.keys() == copies
    assert all(np.array_equal(ours.data(name), theirs.data(name)) for name in ours.header.tensors)
    assert network_of(ours.header).mtp.layer == network_of(theirs.header).mtp.layer


@pytest.mark.slow
def test_a_fine_tune_that_has_lost_its_mtp_block_imports_without_it(tmp_path):
    folder = checkpoint_with(tmp_path / "checkpoint", num_nextn_predict_layers=1)
    import_checkpoint(folder, "F32", tmp_path / "ours.gguf")
    expected = ModelFile(oracle_model("deepseek2").path).header.tensors
    assert ModelFile(tmp_path / "ours.gguf").header.tensors == checkpoint_header(folder, "F32").tensors == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_interleave": False}, "rope_interleave"),
        ({"n_group": 4}, "expert_group_count = 4"),
        ({"norm_topk_prob": False}, "not normalized"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_other_checkpoints_are_refused_from_their_config(tmp_path, changes, cause):
    with pytest.raises(LuceError, match=cause):
        require_supported_config(checkpoint_with(tmp_path / "checkpoint", **changes))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"expert_gating_func": 1}, "softmax routing"),
        ({"expert_gating_func": None}, "softmax routing"),
        ({"expert_weights_norm": None}, "not normalized"),
        ({"attention.key_length_mla": None}, "attn_kv_b"),
        ({"attention.temperature_scale": 0.1}, "temperature_scale"),
        ({"rope.scaling.type": "yarn"}, "rope.scaling.type"),
        ({"rope.dimension_count": 320}, "cannot rotate"),
    ],
)
def test_other_files_are_refused_from_their_header(settings, cause):
    with pytest.raises(LuceError, match=cause):
        network_of(with_settings(tiny_header("deepseek2"), settings))


def test_an_early_file_of_glm_with_no_gating_function_still_gets_the_sigmoid():
    assert network_of(with_settings(glm_header(), {"expert_gating_func": None})) == network_of(glm_header())


def test_a_token_caches_one_row_in_the_more_precise_of_the_two_types():
    attention = next(network_of(glm_header()).find(LatentAttention))
    for types in ((KvType.q4_0, KvType.q8_0), (KvType.q8_0, KvType.tq3_0)):
        assert [cache.entry_bytes for cache in attention.caches(types)] == [576 // 32 * 34]
