import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from gguf import dequantize
from safetensors.numpy import load_file, save_file

from luce.errors import LuceError
from luce.models.checkpoint import import_checkpoint
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.reference import Reference
from luce.models.text.bpe import pre_tokenizer_of
from luce.models.text.tokenizer import Tokenizer
from support.oracles import llama_logits, llama_quantize, smollm2_checkpoint, smollm2_gguf
from support.oracles_models import NAMES, oracle_model
from support.oracles_tokenizers import TEXT

pytestmark = pytest.mark.slow

TOKENIZER_KEYS = [f"tokenizer.ggml.{key}" for key in ("tokens", "eos_token_id")]
# llama.cpp converts SentencePiece from tokenizer.model, which has scores in place of merges.
BPE_KEYS = [f"tokenizer.ggml.{key}" for key in ("model", "token_type", "merges")]
# The others differ only in names that the importer does not write.
IMPORTED = [name for name in NAMES if "merged" not in name]


def imported(folder, layout, tmp_path):
    import_checkpoint(folder, layout, tmp_path / "imported.gguf")
    return ModelFile(tmp_path / "imported.gguf")


def assert_same_model(ours, theirs):
    # The converter may give a vector as a lone row.
    rows = [tensor for tensor in theirs.header.tensors.values() if tensor.shape == (1, tensor.size)]
    tensors = theirs.header.tensors | {row.name: replace(row, shape=(row.size,)) for row in rows}
    assert ours.header.tensors == tensors
    assert network_of(ours.header) == network_of(replace(theirs.header, tensors=tensors))
    is_bpe = theirs.header.metadata["tokenizer.ggml.model"] != "llama"
    # One pre-tokenizer may have several names.
    assert not is_bpe or pre_tokenizer_of(ours.header.metadata) == pre_tokenizer_of(theirs.header.metadata)
    assert Tokenizer(ours.header).encode(TEXT, as_prompt=True) == Tokenizer(theirs.header).encode(TEXT, as_prompt=True)
    for key in (*TOKENIZER_KEYS, *BPE_KEYS * is_bpe, "tokenizer.chat_template"):
        assert ours.header.metadata.get(key) == theirs.header.metadata.get(key), key
    for name, tensor in ours.header.tensors.items():
        if name.endswith("ssm_a"):  # NumPy's exp and PyTorch's may differ in the last place
            np.testing.assert_array_max_ulp(*(dequantize(file.data(name), tensor.type) for file in (ours, theirs)), 2)
        elif name == "rope_freqs.weight" and ours.header.architecture == "llama":  # The converter computes in float32.
            np.testing.assert_allclose(
                *(dequantize(file.data(name), tensor.type) for file in (ours, theirs)), rtol=1e-6
            )
        else:
            assert np.array_equal(ours.data(name), theirs.data(name)), name


@pytest.mark.parametrize("name", IMPORTED)
def test_each_family_imports_as_llama_cpp_converts_it(tmp_path, name):
    model = oracle_model(name)
    file = imported(model.checkpoint, "F32", tmp_path)
    assert_same_model(file, ModelFile(model.path))
    np.testing.assert_allclose(llama_logits(file.path, model.tokens, exact=True), model.llama_logits, rtol=0, atol=2e-5)
    text, theirs = TEXT + "é 🦙<think>", tokenizers.Tokenizer.from_file(str(model.checkpoint / "tokenizer.json"))
    assert Tokenizer(file.header).encode(text, as_prompt=True) == theirs.encode(text, add_special_tokens=False).ids


def test_stacked_experts_import_as_numbered_ones_do(tmp_path):
    model = oracle_model("qwen35moe")
    folder = shutil.copytree(model.checkpoint, tmp_path / "checkpoint")
    weights = load_file(folder / "model.safetensors")
    blocks = [name.removesuffix(".0.up_proj.weight") for name in weights if name.endswith(".0.up_proj.weight")]
    assert len(blocks) == 2
    for block in blocks:
        gate, up, down = (
            np.stack([weights.pop(f"{block}.{expert}.{role}_proj.weight") for expert in range(12)])
            for role in ("gate", "up", "down")
        )
        weights |= {f"{block}.gate_up_proj": np.concatenate([gate, up], 1), f"{block}.down_proj": down}
    save_file(weights, folder / "model.safetensors")
    assert_same_model(imported(folder, "F32", tmp_path), ModelFile(model.path))


def test_gemma_imports_as_it_was_published_with_a_vision_tower(tmp_path):
    model = oracle_model("gemma4-moe")
    folder = shutil.copytree(model.checkpoint, tmp_path / "checkpoint")
    text = json.loads((folder / "config.json").read_text())
    del text["per_layer_config"], text["tie_word_embeddings"]
    text |= {"global_head_dim": 128, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    weights = load_file(folder / "model.safetensors")
    weights = {name.replace("model.", "model.language_model.", 1): weight for name, weight in weights.items()}
    weights |= {f"model.{part}.weight": np.zeros(4, np.float32) for part in ("vision_tower.a", "embed_vision.b")}
    save_file(weights, folder / "model.safetensors")
    quantized = llama_quantize(model.path, tmp_path / "theirs.gguf", "Q8_0")
    assert_same_model(imported(folder, "Q8_0", tmp_path), ModelFile(quantized))


@pytest.mark.parametrize("layout", ["F16", "Q8_0"])
def test_smollm2_imports_as_llama_cpp_converts_it(tmp_path, layout):
    theirs = ModelFile(smollm2_gguf(layout=layout))
    assert_same_model(imported(smollm2_checkpoint(), layout, tmp_path), theirs)


def test_shards_a_vision_tower_and_an_mtp_block_leave_the_logits_alone(tmp_path):
    model = oracle_model("qwen35-merged-mtp")
    folder = shutil.copytree(model.checkpoint, tmp_path / "checkpoint")
    config = {"model_type": "qwen3_5", "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weights = {name.replace("model.", "model.language_model.", 1): weight for name, weight in weights.items()}
    weights["model.visual.pos_embed.weight"] = np.zeros(4, np.float32)
    shards = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weight for name, weight in weights.items() if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    file = imported(folder, "F16", tmp_path)
    logits = Reference(network_of(file.header), file).logits(model.tokens)
    np.testing.assert_allclose(logits, model.transformers_logits, rtol=0, atol=2e-4)


def test_importing_needs_no_pytorch(tmp_path):
    script = (
        "import sys, pathlib; from luce.models.checkpoint import import_checkpoint;"
        "import_checkpoint(pathlib.Path(sys.argv[1]), 'BF16', pathlib.Path(sys.argv[2]));"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, oracle_model("qwen35").checkpoint, tmp_path / "m.gguf"], check=True)


def edit(name, **changes):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-100])


def add_byte_order_mark(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")


def add_bias(folder):
    bias = {"model.layers.0.self_attn.q_proj.bias": np.ones(256, np.float32)}
    save_file(load_file(folder / "model.safetensors") | bias, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (edit("config.json", model_type="gpt2"), "unknown architecture 'gpt2'"),
        (edit("config.json", rope_scaling={"rope_type": "longrope"}), "RoPE scaling"),
        (edit("config.json", rope_scaling={"type": "yarn", "factor": 4}), "rope.scaling.type = 'yarn'"),
        (edit("config.json", rope_scaling={"rope_type": "proportional"}), "RoPE frequency factors"),
        (edit("config.json", layer_types=["sliding_attention"] * 2, sliding_window=8), "sliding_window = 8"),
        (edit("config.json", hidden_act="gelu"), "activation 'gelu'"),
        (edit("config.json", quantization_config={"bits": 4}), "already quantized"),
        (edit("config.json", intermediate_size=256), "where config.json implies"),
        (edit("config.json", num_hidden_layers=3), "lacks 'layers.2"),
        (edit("config.json", hidden_size="wide"), "embedding_length is 'wide'"),
        (edit("tokenizer.json", pre_tokenizer={"type": "Metaspace"}), "tokenizer is of an unknown kind"),
        (add_bias, "q_proj.bias"),
        (add_byte_order_mark, "UTF-8 BOM"),
        (cut("config.json"), "config.json is not JSON"),
        (cut("model.safetensors"), "download all of it again"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json"),
    ],
)
def test_a_checkpoint_that_is_damaged_or_unlike_its_family_is_refused(tmp_path, damage, cause):
    folder = shutil.copytree(oracle_model("llama").checkpoint, tmp_path / "checkpoint")
    damage(folder)
    with pytest.raises(LuceError, match=cause) as caught:
        imported(folder, "Q8_0", tmp_path)
    assert "\n" not in str(caught.value)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("phi4-mini", {"rope_scaling": {"long_factor": [1.0]}}, "1 values for rope_factors_long"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"hidden_activation": "silu"}, "activation 'silu'"),
        ("laguna", {"moe_router_logit_softcapping": 30.0}, "moe_router_logit_softcapping"),
        ("phi4", {"sliding_window": 2047}, "sliding-window attention"),
        ("qwen35moe", {"moe_intermediate_size": 32}, "where config.json implies"),
    ],
)
def test_settings_that_a_family_does_not_apply_are_refused(tmp_path, name, changes, cause):
    folder = shutil.copytree(oracle_model(name).checkpoint, tmp_path / "checkpoint")
    edit("config.json", **changes)(folder)
    with pytest.raises(LuceError, match=cause):
        imported(folder, "Q8_0", tmp_path)
