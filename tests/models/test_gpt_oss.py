"""gpt-oss as it was published, with MXFP4 experts and an untruncated YaRN ramp, and the variants that are refused."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.checkpoint import checkpoint_header, import_checkpoint, require_supported_config
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.ops.attention import Attention, Rope
from luce.models.reference import Reference
from luce.models.sources.resolve import configured_header
from support.oracles import Conversion, llama_convert
from support.oracles_models import oracle_model

# The values of E2M1's 16 codes.
LEVELS = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def checkpoint_with(folder, **changes):
    folder = shutil.copytree(oracle_model("gpt-oss").checkpoint, folder)
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["truncate"] = False
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Returns a checkpoint with MXFP4 experts, one that has the same values as floats, and the first one imported."""
    root, rng = tmp_path_factory.mktemp("gpt-oss"), np.random.default_rng(0)
    packed = checkpoint_with(root / "packed", quantization_config={"quant_method": "mxfp4"})
    floats = load_file(packed / "model.safetensors")
    stored = {name: values for name, values in floats.items() if not name.endswith("_proj")}
    for name in sorted(floats.keys() - stored.keys()):
        experts, inputs, outputs = floats[name].shape
        codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
        scales = rng.integers(120, 123, size=codes.shape[:-1], dtype=np.uint8)
        stored |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
        values = LEVELS[codes] * 2.0 ** (scales[..., None] - 127.0)
        floats[name] = values.reshape(experts, outputs, inputs).swapaxes(1, 2).astype(np.float32, order="C")
    save_file(stored, packed / "model.safetensors")
    save_file(floats, checkpoint_with(root / "floats") / "model.safetensors")
    import_checkpoint(packed, "F32", root / "imported.gguf")
    return packed, root / "floats", ModelFile(root / "imported.gguf")


@pytest.mark.slow
def test_the_published_form_gives_the_logits_of_transformers(published):
    import torch
    from transformers import AutoModelForCausalLM

    (packed, floats, file), tokens = published, oracle_model("gpt-oss").tokens
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(floats)(torch.tensor(tokens)[None]).logits[0].numpy()
    np.testing.assert_allclose(Reference(network_of(file.header), file).logits(tokens), expected, rtol=0, atol=2e-4)
    assert checkpoint_header(packed, "F32").tensors == file.header.tensors


@pytest.mark.slow
def test_mxfp4_experts_import_as_llama_cpp_converts_them(published, tmp_path):
    packed, _, ours = published
    llama_convert(Conversion(packed, tmp_path / "theirs.gguf", "f32", pre_tokenizer="gpt-4o"))
    theirs = ModelFile(tmp_path / "theirs.gguf")
    experts = [name for name, tensor in ours.header.tensors.items() if tensor.type.name == "MXFP4"]
    assert len(experts) == 6 and all(np.array_equal(ours.data(name), theirs.data(name)) for name in experts)
    assert network_of(ours.header) == network_of(theirs.header)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"swiglu_limit": 10.0}, "swiglu_limit = 10.0"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "other layers than every second"),
        ({"quantization_config": {"quant_method": "fp8"}}, "already quantized"),
    ],
)
def test_other_variants_are_refused_from_their_config(tmp_path, changes, cause):
    with pytest.raises(LuceError, match=cause):
        require_supported_config(checkpoint_with(tmp_path / "checkpoint", **changes))


def test_a_file_with_no_key_for_it_gets_the_ramp_of_transformers_in_every_layer():
    network = network_of(configured_header(load_config(["model=gpt-oss-20b", "hardware=cpu"]).model))
    (yarn,) = {rope.config.yarn for rope in network.find(Rope)}
    assert (yarn.first, yarn.last, yarn.magnitude) == pytest.approx((8.09, 17.40, 1.35), abs=0.005)
    assert [op.window for op in network.find(Attention)] == [128, None] * 12
