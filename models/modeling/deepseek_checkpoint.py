"""How DeepSeek V4's checkpoints name their settings and tensors.

DeepSeek and transformers each have names of their own. transformers saves under DeepSeek's unless it is told not to.
"""

from collections.abc import Mapping
from typing import Any

from luce.conf.schema.model import ShapesConfig
from luce.models.gguf.dialects import CONFIG_KEYS
from luce.models.modeling.family import Checkpoint
from luce.models.modeling.reader import unsupported

SQRT_SOFTPLUS = 4
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
# GGUF gives these keys' values as floats, and config.json may give whole numbers.
_FLOAT_KEYS = ("compress_rope_theta", "routed_scaling_factor", "swiglu_limit", "hc_eps")
_DEFAULTS = {
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "sliding_window": 128,
    "compress_rope_theta": 160000.0,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_shared_experts": 1,
    "num_hash_layers": 3,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
}


def complete_config(config: dict[str, Any]) -> dict[str, Any]:
    """Brings transformers' keys back to DeepSeek's, in which only the compressed layers' RoPE has a scaling."""
    config = dict(config)
    if layer_types := config.pop("layer_types", None):
        ratios = _RATIOS | config.get("compress_rates", {})
        config["compress_ratios"] = [ratios[layer_type] for layer_type in layer_types]
    if routing := config.get("mlp_layer_types"):
        config["num_hash_layers"] = routing.count("hash_moe")
        if routing != sorted(routing):
            raise unsupported("hash routing after a layer without it")
    if "compress" in (rope := config.get("rope_parameters", {})):
        if rope["main"].get("rope_type", "default") != "default":
            raise unsupported("RoPE scaling in its uncompressed layers")
        config["compress_rope_theta"] = rope["compress"]["rope_theta"]
        config["rope_parameters"] = rope["compress"] | {"rope_theta": rope["main"]["rope_theta"]}
    config.setdefault("partial_rotary_factor", config.get("qk_rope_head_dim", 64) / config["head_dim"])
    return config


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    if config["scoring_func"] != "sqrtsoftplus":
        raise unsupported(f"scoring_func = {config['scoring_func']!r}")
    if config.get("attention_factor", 1) != 1:
        raise unsupported("a magnitude in its YaRN")
    if len(config["compress_ratios"]) < shapes.layers:
        raise ValueError(f"compress_ratios has {len(config['compress_ratios'])} entries for {shapes.layers} layers")
    own = (*_DEFAULTS, "compress_ratios", "n_routed_experts")
    values = {key: float(config[key]) if key in _FLOAT_KEYS else config[key] for key in own if key in CONFIG_KEYS}
    shapes.ffn = 0
    shapes.metadata.pop("rope.scaling.yarn_attn_factor", None)
    shapes.metadata |= {CONFIG_KEYS[key]: value for key, value in values.items()}
    shapes.metadata |= {"expert_gating_func": SQRT_SOFTPLUS, "hash_layer_count": config["num_hash_layers"]}
    if config.get("vision_n_layers"):
        shapes.metadata["vision"] = True


def _compressor_names(role: str, deepseek: str, transformers: str) -> dict[str, tuple[str, ...]]:
    return {
        f"{role}_kv": (f"{deepseek}.wkv.weight", f"{transformers}.kv_proj.weight"),
        f"{role}_gate": (f"{deepseek}.wgate.weight", f"{transformers}.gate_proj.weight"),
        f"{role}_ape": (f"{deepseek}.ape", f"{transformers}.position_bias"),
        f"{role}_norm": (f"{deepseek}.norm.weight", f"{transformers}.kv_norm.weight"),
    }


_MATRICES = {"gate": "w1", "down": "w2", "up": "w3"}
_MIXING_PARTS = ("fn", "base", "scale")
_TENSOR_NAMES = {
    "token_embd": ("embed.weight",),
    "output": ("head.weight",),
    "attn_norm": ("attn_norm.weight",),
    "ffn_norm": ("ffn_norm.weight",),
    "attn_sinks": ("attn.attn_sink", "self_attn.sinks"),
    "attn_q_a": ("attn.wq_a.weight", "self_attn.q_a_proj.weight"),
    "attn_q_a_norm": ("attn.q_norm.weight", "self_attn.q_a_norm.weight"),
    "attn_q_b": ("attn.wq_b.weight", "self_attn.q_b_proj.weight"),
    "attn_kv": ("attn.wkv.weight", "self_attn.kv_proj.weight"),
    # transformers' renaming turns DeepSeek's `kv_norm` into `norm` as it saves.
    "attn_kv_a_norm": ("attn.kv_norm.weight", "attn.norm.weight", "self_attn.kv_norm.weight"),
    "attn_output_a": ("attn.wo_a.weight", "self_attn.o_a_proj.weight"),
    "attn_output_b": ("attn.wo_b.weight", "self_attn.o_b_proj.weight"),
    "indexer.attn_q_b": ("attn.indexer.wq_b.weight", "self_attn.compressor.indexer.q_b_proj.weight"),
    "indexer.proj": ("attn.indexer.weights_proj.weight", "self_attn.compressor.indexer.scorer.weights_proj.weight"),
    **_compressor_names("attn_compressor", "attn.compressor", "self_attn.compressor"),
    **_compressor_names("indexer_compressor", "attn.indexer.compressor", "self_attn.compressor.indexer"),
    "ffn_gate_inp": ("ffn.gate.weight",),
    "ffn_gate_tid2eid": ("ffn.gate.tid2eid", "mlp.gate.tid2eid"),
    "exp_probs_b.bias": ("ffn.gate.bias", "mlp.gate.e_score_correction_bias"),
    "exp_probs_b_vl.bias": ("ffn.gate.bias_vl",),
    **{f"ffn_{part}_exps": (f"ffn.experts.{{}}.{name}.weight",) for part, name in _MATRICES.items()},
    **{f"ffn_{part}_shexp": (f"ffn.shared_experts.{name}.weight",) for part, name in _MATRICES.items()},
    **{f"output_hc_{part}": (f"hc_head_{part}", f"hc_head.hc_{part}") for part in _MIXING_PARTS},
    **{
        f"hc_{sublayer}_{part}": (f"hc_{sublayer}_{part}", f"{sublayer}_hc.{part}")
        for sublayer in ("attn", "ffn")
        for part in _MIXING_PARTS
    },
}

CHECKPOINT = Checkpoint(
    "deepseek_v4",
    read_config=read_config,
    config_defaults=_DEFAULTS,
    tensor_names=_TENSOR_NAMES,
    complete_config=complete_config,
    # A hash-routed layer may keep a bias that nothing reads. The others belong to the vision encoder.
    ignored_tensors=(r"layers\.\d+\.ffn\.gate\.bias$", r"vision\.|aligner\.|image_"),
    quant_methods=("fp8",),
)
