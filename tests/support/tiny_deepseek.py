"""Small random models of DeepSeek V4 and V4.1, in which every sparse path matters within 300 tokens.

The indexers have 16 heads, because with few heads many scores are exactly 0, and the oracles break such ties at will.
"""

from dataclasses import replace

from luce.conf.schema.model import ShapesConfig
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
