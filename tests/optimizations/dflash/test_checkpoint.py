"""Importing safetensors checkpoints, against llama.cpp's converter."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from luce.errors import LuceError
from luce.optimizations.dflash import checkpoint
from support.drafter_files import CONFIGS, OWN, checkpoint_target, converted_checkpoint, write_checkpoint
from support.drafters import assert_same_weights, open_drafter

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
        ({"dflash_config": OWN | {"output_multiplier": 16}}, "logit_scale = 16"),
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
