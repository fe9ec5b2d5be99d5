"""Small random models of DeepSeek V4 and V4.1, in which every sparse path matters within 300 tokens.

The indexers have 16 heads, because with few heads many scores are exactly 0, and the oracles break such ties at will.
"""

from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type

from luce.conf.schema.model import ShapesConfig
from luce.models.gguf.dialects import CONFIG_KEYS
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.models.gguf.writing import write_gguf
from luce.models.modeling.engram import SHARED_TABLE
from luce.models.sources.synthetic import random_fp8_rows
from luce.models.tensor import Tensor
from support.drafters import random_drafter
from support.tiny import random_model, with_types

_METADATA = {
    "expert_count": 6,
    "expert_used_count": 2,
    "expert_feed_forward_length": 256,
    "expert_shared_count": 1,
    "expert_gating_func": 4,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.5,
    "swiglu_clamp_exp": 1.5,
    "attention.q_lora_rank": 256,
    "attention.output_group_count": 2,
    "attention.output_lora_rank": 128,
    "attention.sliding_window": 24,
    "attention.compress_rope_freq_base": 4e4,
    "attention.indexer.head_count": 16,
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 6,
    "hyper_connection": {"count": 4, "sinkhorn_iterations": 20, "epsilon": 1e-6},
    "rope": {"scaling": {"type": "yarn", "factor": 8.0, "original_context_length": 512}},
}
_V4 = {"hash_layer_count": 1, "attention.compress_ratios": [0, 4, 128]}
# Layers 1 and 3 compress and select, layer 2 reuses all, and layer 4 selects among the candidates of layer 3.
_V41 = {
    "hash_layer_count": 0,
    "attention.compress_ratios": [0, 2, 2, 1, 1],
    "attention.kv_source_layers": [1, 3],
    "attention.indexer.source_layers": [1, 3, 4],
    "attention.indexer.candidate_source_layer": 3,
    "attention.indexer.candidate_top_k_blocks": 7,
    "attention.indexer.candidate_block_size": 4,
    "embedding_length_per_layer_input": 256,
    "engram.pad_token_id": 2,
    "ple": {"layers": [1, 3], "ngram_size": 4, "heads_per_ngram": 2, "head_vocab_size": 50},
}
_COMMON = ShapesConfig(hidden_size=256, heads=4, kv_heads=1, head_dim=128, rope_dims=64, vocab=608, context=4096)
DEEPSEEK_SHAPES = {
    "deepseek4": replace(_COMMON, family="deepseek4", layers=3, metadata=_METADATA | _V4),
    "deepseek41": replace(_COMMON, family="deepseek41", layers=5, eps=1e-20, metadata=_METADATA | _V41),
}


def deepseek_header(family, *, types="F16", metadata=None, **shapes):
    """As `tiny_header`, but `metadata` changes only the keys that it has."""
    usual = DEEPSEEK_SHAPES[family]
    return with_types(replace(usual, metadata=usual.metadata | (metadata or {}), **shapes), types)


def deepseek_model(folder, family, *, seed=0, **changes):
    return random_model(folder, deepseek_header(family, **changes), seed)


def dspark_shapes(family, **options):
    """The shapes of a DSpark drafter for `deepseek_header(family)`, as options of `random_drafter`."""
    metadata = {key: value for key, value in _METADATA.items() if "indexer" not in key}
    metadata |= {"rope.dimension_count": 64, "hyper_connection.single_pass": family == "deepseek41"}
    model = DEEPSEEK_SHAPES[family]
    shapes = {"kv_heads": 1, "head_dim": model.head_dim, "block": 5, "eps": model.eps, "rope_base": model.rope_base}
    # As in the published drafters, no feature layer comes just before an Engram layer, which llama.cpp would include.
    shapes["feature_layers"] = [1, 2] if family == "deepseek4" else [1, 3]
    return {**shapes, "metadata": metadata, **options}


def dspark_drafter(folder, target, **options):
    """Writes a drafter for the ModelFile `target`, and returns its path."""
    family = target.header.architecture
    return random_drafter(Path(folder) / f"{family}-dspark.gguf", target, "dspark", **dspark_shapes(family, **options))


def rewritten(path, header, data):
    """Writes a file with this header. `data(name)` gives each tensor's bytes."""
    write_gguf(header, path, lambda tensor: [data(tensor.name)])
    return ModelFile(path)


def in_ds4_dialect(file, path):
    """Returns a V4.1 model with ds4's keys, tables and gates, and the same model with its tables rounded likewise."""
    ours, keys = file.header, {new: old for old, new in CONFIG_KEYS.items()}
    settings = {key.removeprefix("deepseek41."): value for key, value in ours.metadata.items() if "deepseek41." in key}
    own = {keys[key]: value for key, value in settings.items() if key in keys}
    classes, layers = settings["engram.token_map"], settings["ple.layers"]
    own |= {"scoring_func": "sqrtsoftplus", "rope_theta": 10000, "rope_scaling.original_max_position_embeddings": 512.0}
    own |= {"engram.token_map": classes, "engram.pad_id": classes[2], "engram.encoding": "e4m3_e8m0_32_row264"}
    metadata = {key: value for key, value in ours.metadata.items() if key.startswith("tokenizer.")}
    metadata |= {f"deepseek41.{key}": value for key, value in own.items()} | {"general.alignment": 16384}

    tensors, data, rng = dict(ours.tensors), {}, np.random.default_rng(0)
    table = tensors.pop(SHARED_TABLE)
    rows = random_fp8_rows(rng, table.outputs, 264).reshape(-1, 264)
    starts = settings["ple.head_offsets"][:: len(settings["ple.head_offsets"]) // len(layers)]
    for layer, own_rows in zip(layers, np.split(rows, starts[1:]), strict=True):
        gate = tensors.pop(f"blk.{layer}.engram_gate.weight")
        key_norm = rng.choice(np.float32([0.5, 2]), gate.size)
        parts = {"embd": own_rows, "q_norm": file.data(gate.name).view(np.float32) / key_norm, "k_norm": key_norm}
        for part, values in parts.items():
            name = f"blk.{layer}.engram_{part}.weight"
            tensors[name] = Tensor(name, values.shape, Type.I8) if part == "embd" else replace(gate, name=name)
            data[name] = values
    for name, tensor in ours.tensors.items():
        if name.endswith("attn_output_a.weight"):
            tensors[name] = replace(tensor, shape=(tensor.matrices * tensor.outputs, tensor.inputs))
    theirs = rewritten(path, Header("deepseek41", metadata, tensors), lambda n: data[n] if n in data else file.data(n))

    codes = rows[:, :256].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    decoded = codes * np.exp2(rows[:, 256:] - np.float32(127)).repeat(32, axis=1)
    with_f32_table = replace(ours, tensors=ours.tensors | {SHARED_TABLE: replace(table, type=Type.F32)})
    twin = path.with_name(f"twin-{path.name}")
    return theirs, rewritten(twin, with_f32_table, lambda name: decoded if name == SHARED_TABLE else file.data(name))


def in_shards(file, folder, count=3):
    """Splits a model as llama-gguf-split does, with only the metadata in the first shard. Returns their paths."""
    paths = [Path(folder) / f"model-Q2-{number + 1:05}-of-{count:05}.gguf" for number in range(count)]
    names = [[], *np.array_split(list(file.header.tensors), count - 1)]
    for number, (path, own) in enumerate(zip(paths, names, strict=True)):
        split = {"split.no": number, "split.count": count, "split.tensors.count": len(file.header.tensors)}
        metadata = split if number else file.header.metadata | split
        tensors = {name: file.header.tensors[name] for name in map(str, own)}
        write_gguf(Header(file.header.architecture, metadata, tensors), path, lambda tensor: [file.data(tensor.name)])
    return paths
