"""Importing safetensors checkpoints, against llama.cpp's converter."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import dequantize
from ml_dtypes import float8_e4m3fn

from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.optimizations.dflash import checkpoint
from support.drafter_files import CONFIGS, OWN, checkpoint_target, converted_checkpoint, write_checkpoint
from support.drafters import assert_same_weights, open_drafter
from support.oracles import Conversion, llama_convert

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def target():
    return checkpoint_target().path


@pytest.mark.parametrize("name", CONFIGS)
def test_an_import_is_what_llama_cpps_converter_makes(name, target, capsys):
    folder, converted = converted_checkpoint(name)
    ours = open_drafter(folder, target, "draft.quant=F32")
    assert_same_weights(ours, open_drafter(converted, target))
    assert (ours.drafter.feature_layers, ours.drafter.shifted) == ((0, 2), name == "dspark")
    masks = {"dflash": [(12, True), (None, False)], "dflash2": [(12, False), (None, False)]}
    assert [(layer.window, layer.causal) for layer in ours.drafter.layers] == masks.get(name, [(None, False)] * 2)
    assert capsys.readouterr().err == ""


def nvfp4_checkpoint(folder, blocks=16):
    """Layer 0's up projection is stored as ModelOpt stores it, with random codes and scales."""
    rng, module = np.random.default_rng(0), "layers.0.mlp.up_proj"
    tensors = {
        f"{module}.weight": rng.integers(256, size=(96, 128), dtype=np.uint8),
        f"{module}.weight_scale": rng.uniform(0.1, 400, (96, blocks)).astype(float8_e4m3fn),
        f"{module}.weight_scale_2": np.array(3e-4, np.float32),
        f"{module}.input_scale": np.array(0.5, np.float32),
    }
    quantization = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return write_checkpoint(folder, "dflash", tensors, quantization_config=quantization)


def test_an_nvfp4_matrix_imports_with_the_values_of_llama_cpps_converter(tmp_path, target):
    folder, options = nvfp4_checkpoint(tmp_path / "nvfp4"), ("--target-model-dir", checkpoint_target().checkpoint)
    llama_convert(Conversion(folder, tmp_path / "theirs.gguf", "f32", pre_tokenizer="gpt-2", options=options))
    theirs, ours = ModelFile(tmp_path / "theirs.gguf"), open_drafter(folder, target, "draft.quant=F32").file
    scale = theirs.data("blk.0.ffn_up.scale").view(np.float32)
    expected = dequantize(theirs.data("blk.0.ffn_up.weight"), Type.NVFP4).ravel() * scale
    np.testing.assert_array_equal(ours.data("blk.0.ffn_up.weight").view(np.float32).ravel(), expected)
    with pytest.raises(LuceError, match="up_proj is no NVFP4 matrix"):
        open_drafter(nvfp4_checkpoint(tmp_path / "damaged", blocks=8), target)


def test_a_checkpoint_is_imported_once_at_q8_0(tmp_path, target, monkeypatch):
    folder = write_checkpoint(tmp_path / "brouillon [é]", "dflash2")
    first = open_drafter(folder, target)
    layer = first.drafter.layers[0]
    assert (layer.q.type, layer.q_norm.type, layer.ffn_convolution.base.type) == (Type.Q8_0, Type.F32, Type.F32)
    monkeypatch.delattr(checkpoint, "import_drafter")
    assert open_drafter(folder, target, "draft.block=16").file.path == first.file.path


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_target_layers": 64}, "one with 64 layers, and this has 4"),
        ({"dflash_config": OWN | {"attention_value_scale": 16}}, "value_scale = 16"),
        ({"dflash_config": OWN | {"target_layer_ids": "0,2"}}, "cannot read the checkpoint"),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, "set draft.mask_token"),
        ({"dflash_config": [1]}, "cannot read the checkpoint"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "yarn"}}, "lacks the key dflash.rope.scaling.factor"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"block_size": 2**40}, "block_size"),
        ({"head_dim": 64}, r"attn_q.weight has shape \(128, 256\)"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"tensors": {"layers.0.mlp.up_proj.bias": np.ones(96, np.float32)}}, "the tensor .*up_proj.bias"),
        ({"tensors": {"norm.weight": np.ones(256, np.int8)}}, "stored as I8"),
        ({"tensors": {"norm.weight": np.full(256, np.nan, np.float32)}}, "not finite"),
    ],
)
def test_a_checkpoint_that_would_draft_badly_is_refused(tmp_path, target, changes, cause):
    with pytest.raises(LuceError, match=cause):
        open_drafter(write_checkpoint(tmp_path, "dflash", **changes), target)


def test_other_folders_are_refused(tmp_path, target):
    with pytest.raises(LuceError, match="holds no drafter"):
        open_drafter(checkpoint_target().checkpoint, target)
    with pytest.raises(LuceError, match=r"has no config\.json"):
        open_drafter(tmp_path, target)
    with pytest.raises(LuceError, match=r"set draft\.quant"):
        open_drafter(write_checkpoint(tmp_path, "dflash"), target, "draft.quant=Q4_K_M")
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(LuceError, match="mask_embedding"):
        open_drafter(tmp_path, target)
