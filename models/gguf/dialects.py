"""Brings the DeepSeek files of other writers to the keys and shapes of llama.cpp, which are those that luce reads."""

from dataclasses import replace
from typing import Any

from luce.models.gguf.header import Header

# ds4 (github.com/antirez/ds4) writes V4.1 with the keys of the checkpoint's config.json. V4's importer shares them.
CONFIG_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
    "qk_rope_head_dim": "rope.dimension_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "q_lora_rank": "attention.q_lora_rank",
    "o_lora_rank": "attention.output_lora_rank",
    "o_groups": "attention.output_group_count",
    "sliding_window": "attention.sliding_window",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "candidate_source_layer_id": "attention.indexer.candidate_source_layer",
    "candidate_topk_blocks": "attention.indexer.candidate_top_k_blocks",
    "candidate_block_size": "attention.indexer.candidate_block_size",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "scoring_func": "expert_gating_func",
    "swiglu_limit": "swiglu_clamp_exp",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
    "rope_scaling.factor": "rope.scaling.factor",
    "rope_scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope_scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope_scaling.original_max_position_embeddings": "rope.scaling.original_context_length",
    "engram.layer_ids": "ple.layers",
    "engram.multipliers": "ple.layer_multipliers",
    "engram.primes": "ple.head_vocab_sizes",
}
DEEPSEEK_ARCHITECTURES = ("deepseek4", "deepseek41")


def standardized(header: Header) -> Header:
    """The file's own keys stay. Drafters have the same grouped output projection as their targets."""
    if header.architecture in DEEPSEEK_ARCHITECTURES:
        header = replace(header, metadata=_with_llama_keys(header))
    groups = header.metadata.get(f"{header.architecture}.attention.output_group_count")
    return _with_output_groups(header, groups) if type(groups) is int and groups > 0 else header


def _with_llama_keys(header: Header) -> dict[str, Any]:
    prefix = f"{header.architecture}."
    given = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    settings = {new: given[old] for old, new in CONFIG_KEYS.items() if old in given} | given
    if "rope.scaling.factor" in settings:
        settings.setdefault("rope.scaling.type", "yarn")
    context = settings.get("rope.scaling.original_context_length")
    if type(context) is float and context.is_integer():
        settings["rope.scaling.original_context_length"] = int(context)
    # The key was copied from the checkpoint, whose MTP blocks most files leave out.
    if not any(".nextn." in name for name in header.tensors):
        settings["nextn_predict_layers"] = 0
    return {**header.metadata, **{prefix + key: value for key, value in settings.items()}}


def _with_output_groups(header: Header, groups: int) -> Header:
    """Most files stack the groups' matrices of `attn_output_a` into one of two dimensions."""
    tensors = dict(header.tensors)
    for name, tensor in header.tensors.items():
        if name.endswith(".attn_output_a.weight") and len(tensor.shape) == 2 and tensor.outputs % groups == 0:
            tensors[name] = replace(tensor, shape=(groups, tensor.outputs // groups, tensor.inputs))
    return replace(header, tensors=tensors)
