"""DeepSeek V4 and V4.1: the reference against transformers and llama.cpp, the files' dialects, and the checkpoints."""

import json
import shutil
import struct
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.checkpoint import import_checkpoint, require_supported_config
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.ngrams import NO_TOKEN, ngram_windows
from luce.models.ops.engram import NgramEmbed
from luce.models.reference import Reference
from luce.models.sources.resolve import configured_header
from support.oracles import llama_logits
from support.oracles_deepseek import deepseek_oracle
from support.tiny_deepseek import deepseek_header, deepseek_model, in_ds4_dialect, in_shards

TOKENS = np.random.default_rng(0).integers(608, size=300).tolist()
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def logits_of(file, tokens, **settings):
    metadata = file.header.metadata | {f"{file.header.architecture}.{key}": value for key, value in settings.items()}
    return Reference(network_of(replace(file.header, metadata=metadata)), file).logits(tokens)


def imported(checkpoint, path):
    import_checkpoint(checkpoint, "F32", path)
    return ModelFile(path)


@pytest.mark.slow
def test_v4_matches_transformers_and_llama_cpp_under_both_namings(tmp_path):
    oracle = deepseek_oracle()
    file = imported(oracle.checkpoint, tmp_path / "model.gguf")
    logits = logits_of(file, oracle.tokens)
    assert logits.std() > 0.5
    np.testing.assert_allclose(logits, oracle.logits, rtol=0, atol=2e-4)
    np.testing.assert_allclose(logits, llama_logits(file.path, oracle.tokens, exact=True), rtol=0, atol=2e-4)
    assert np.abs(logits_of(file, oracle.tokens, **{"attention.indexer.top_k": 7}) - logits).max() > 0.1
    assert imported(oracle.renamed_checkpoint, tmp_path / "renamed.gguf").path.read_bytes() == file.path.read_bytes()


@pytest.mark.slow
def test_v41_matches_llama_cpp_where_selection_and_candidates_matter(tmp_path):
    file = deepseek_model(tmp_path, "deepseek41", types="F32")
    logits = logits_of(file, TOKENS)
    np.testing.assert_allclose(logits, llama_logits(file.path, TOKENS, exact=True), rtol=0, atol=2e-4)
    for change in ({"attention.indexer.candidate_source_layer": -1}, {"attention.indexer.top_k": 5}):
        assert np.abs(logits_of(file, TOKENS[:80], **change) - logits[:80]).max() > 0.1


def save_raw(tensors, path):
    """`tensors` has a safetensors type and an array for each name. The library cannot write FP8 from NumPy."""
    table, end = {}, 0
    for name, (kind, values) in tensors.items():
        table[name] = {"dtype": kind, "shape": values.shape, "data_offsets": [end, end := end + values.nbytes]}
    text = json.dumps(table).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(each.tobytes() for _, each in tensors.values()))


@pytest.mark.slow
def test_a_checkpoint_as_deepseek_publishes_it_imports_without_loss(tmp_path):
    """It has FP8 with a scale for every 128 by 128, experts in FP4, a drafter, and the first config's keys."""
    folder, rng = shutil.copytree(deepseek_oracle().checkpoint, tmp_path / "checkpoint"), np.random.default_rng(0)
    tensors, expected = {"mtp.0.norm.weight": ("F32", np.ones(256, np.float32))}, {}
    for name, values in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.").replace("attn.norm.", "attn.kv_norm.")
        scale, (rows, columns) = name.replace(".weight", ".scale"), np.atleast_2d(values).shape
        if ".experts." in name:
            codes, exponents = rng.integers(16, size=values.shape), rng.integers(118, 124, (rows, columns // 32))
            tensors[name] = "I8", (codes[:, ::2] + 16 * codes[:, 1::2]).astype(np.uint8)
            tensors[scale] = "F8_E8M0", exponents.astype(np.uint8)
            expected[name] = E2M1[codes] * np.exp2(exponents - 127).repeat(32, axis=1)
        elif ".wq_" in name or ".wo_" in name:
            codes = (16 * values).astype(ml_dtypes.float8_e4m3fn)
            exponents = rng.integers(120, 126, (-(-rows // 128), -(-columns // 128)))
            tensors[name], tensors[scale] = ("F8_E4M3", codes), ("F8_E8M0", exponents.astype(np.uint8))
            expected[name] = codes * np.kron(np.exp2(exponents - 127), np.ones((128, 128)))[:rows, :columns]
        else:
            tensors[name] = "I64" if "tid2eid" in name else "F32", values
    save_raw(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    for key in ("layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor", "compress_rates"):
        del config[key]
    config |= {
        "compress_ratios": [0, 4, 128, 4, 0],
        "num_hash_layers": 2,
        "qk_rope_head_dim": 64,
        "compress_rope_theta": 40000,
        "rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 512},
        "expert_dtype": "fp4",
        "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    }
    (folder / "config.json").write_text(json.dumps(config))

    file = imported(folder, tmp_path / "model.gguf")
    assert file.header.metadata == imported(deepseek_oracle().checkpoint, tmp_path / "plain.gguf").header.metadata
    reference, table = Reference(network_of(file.header), file), file.header.tensors
    assert table["blk.1.ffn_up_exps.weight"].type is Type.MXFP4
    up = reference.floats(table["blk.1.ffn_up_exps.weight"])[5]
    np.testing.assert_array_equal(up, expected["layers.1.ffn.experts.5.w3.weight"])
    for role, name in (("attn_q_b", "wq_b"), ("attn_output_a", "wo_a")):
        found = reference.floats(table[f"blk.1.{role}.weight"])
        np.testing.assert_array_equal(found.ravel(), expected[f"layers.1.attn.{name}.weight"].ravel())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"norm_topk_prob": False}, "expert_weights_norm"),
        ({"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]}, "hash routing after"),
        ({"compress_rates": {"compressed_sparse_attention": 8}}, "compression ratio of 8"),
    ],
)
def test_other_checkpoints_are_refused_from_their_config(tmp_path, changes, cause):
    config = json.loads((deepseek_oracle().checkpoint / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(LuceError, match=cause):
        require_supported_config(tmp_path)


def test_ds4s_dialect_in_shards_gives_the_same_logits(tmp_path):
    theirs, ours = in_ds4_dialect(deepseek_model(tmp_path, "deepseek41"), tmp_path / "ds4.gguf")
    expected = logits_of(ours, TOKENS[:12])
    np.testing.assert_allclose(logits_of(theirs, TOKENS[:12]), expected, rtol=0, atol=1e-5)
    shards = in_shards(ours, tmp_path)
    np.testing.assert_array_equal(logits_of(ModelFile(shards[1]), TOKENS[:12]), expected)
    shards[2].unlink()
    with pytest.raises(LuceError, match=r"00003-of-00003\.gguf' is missing"):
        ModelFile(shards[0])


@pytest.mark.parametrize(("kind", "name"), [(101, "Q4_0_ROCMFP4_FAST"), (107, "Q2_0_ROCMFP2")])
def test_luceboxs_private_types_are_refused_by_name(tmp_path, kind, name):
    path = deepseek_model(tmp_path, "deepseek4", layers=1).path
    data, tensor = bytearray(path.read_bytes()), b"blk.0.ffn_up_exps.weight"
    struct.pack_into("<I", data, data.index(tensor) + len(tensor) + 4 + 3 * 8, kind)
    (tmp_path / "rocm.gguf").write_bytes(data)
    with pytest.raises(LuceError, match=f"{name}, which only Lucebox.* model=deepseek-v4-flash"):
        ModelFile(tmp_path / "rocm.gguf")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("attention.compress_ratios", [0, 2], "2 entries for 5 layers"),
        ("attention.compress_ratios", [0, 2, 1, 1, 1], "entries that layer 2 reads"),
        ("attention.indexer.candidate_source_layer", 2, "candidates of layer 2"),
        ("engram.token_map", [0] * 600, "600 entries for 608 tokens"),
        ("ple.head_offsets", [2**20] * 12, "per_layer_token_embd"),
        ("ple.head_vocab_sizes", [0] * 12, "head_vocab_sizes"),
    ],
)
def test_an_inconsistent_header_is_refused(key, value, cause):
    header = deepseek_header("deepseek41")
    with pytest.raises(LuceError, match=cause):
        network_of(replace(header, metadata=header.metadata | {f"deepseek41.{key}": value}))


def test_a_nodes_ngrams_follow_its_ancestors_and_end_at_an_image():
    windows = ngram_windows([-(2**200), 5], [6, 7, 8, 9], 4, parents=[-1, 0, 0, 2])
    assert windows.tolist() == [[6, 5, NO_TOKEN, NO_TOKEN], [7, 6, 5, NO_TOKEN], [8, 6, 5, NO_TOKEN], [9, 8, 6, 5]]


def test_the_configs_have_the_published_sizes():
    v4, v41 = (configured_header(load_config([f"model=deepseek-{name}-flash"]).model) for name in ("v4", "v4.1"))
    assert (len(v4.tensors), round(v4.nbytes / 1e9, 1)) == (1328, 86.7)
    rows = [sum(lookup.hashing.primes) for lookup in network_of(v41).find(NgramEmbed)]
    assert rows == [384_006_168, 384_016_682]
    # The published file has 365,713,686,528 bytes, and 264 for each row of its tables.
    assert v41.nbytes - (272 - 264) * sum(rows) == pytest.approx(365_713_686_528, rel=1e-4)
