"""Models that luce had no hand in: made by transformers, written by llama.cpp's converter, with the logits of both."""

import hashlib
import inspect
import json
import tempfile
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from support import oracles_tokenizers
from support.oracles import CACHE, DRIVER, Conversion, cached, digest, llama_convert, llama_logits, smollm2_checkpoint
from support.oracles_tokenizers import write_tokenizer

VOCAB = 608
# Long enough to cross two page edges, and any chunk edge of a small batch.
PROMPT_TOKENS = 150

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}


def _qwen35(*, interval, value_heads, state_dim, rotated, sections, **settings):
    rope = {"rope_theta": 1e5, "partial_rotary_factor": rotated, "mrope_section": sections, "mrope_interleaved": True}
    return {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": interval,
        "layer_types": ["linear_attention"] * (interval - 1) + ["full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": state_dim,
        "linear_value_head_dim": state_dim,
        "rope_parameters": {"rope_type": "default", **rope},
        **settings,
    }


_EXPERTS = {"num_experts": 12, "moe_intermediate_size": 64}
_SHARED_EXPERT = {**_EXPERTS, "num_experts_per_tok": 3, "shared_expert_intermediate_size": 128}
# Of the 32 pairs, 8 keep their frequency, 3 are interpolated and the rest are divided by the factor.
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
_SMOLLM3 = {
    "model_type": "smollm3",
    "num_hidden_layers": 4,
    "tie_word_embeddings": True,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
_QWEN3_MOE = {"model_type": "qwen3_moe", **_EXPERTS, "num_experts_per_tok": 3, "norm_topk_prob": True}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 40,
    "global_head_dim": 128,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
    "rope_parameters": None,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 8.0,
    "beta_slow": 1.0,
}
_LAGUNA = {
    "model_type": "laguna",
    "layer_types": ["full_attention", "sliding_attention"],
    "num_attention_heads_per_layer": [4, 6],
    "sliding_window": 40,
    "moe_routed_scaling_factor": 2.5,
    "rope_parameters": {
        "full_attention": {**_YARN, "rope_theta": 500.0, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
    },
}
# In other families than Laguna, llama.cpp ignores a file's `beta_fast` and `beta_slow`.
_USUAL_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 512}
# With this hidden size and such narrow experts, about one in a hundred of SwiGLU's inputs is clamped.
# llama.cpp always truncates YaRN's ramp, so tests/models/test_gpt_oss.py checks the published setting.
_GPT_OSS = {
    "model_type": "gpt_oss",
    "hidden_size": 960,
    "intermediate_size": 64,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "sliding_window": 40,
    "rope_parameters": {**_USUAL_YARN, "truncate": True},
}
# Only the converter reads the last two keys.
_GLM = {
    "model_type": "glm4_moe_lite",
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 96,
    "v_head_dim": 64,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "scoring_func": "sigmoid",
}
_QWEN_YARN = {"rope_parameters": _USUAL_YARN}
_NEMOTRON_H = {
    "model_type": "nemotron_h",
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "full_attention", "mlp"],
    "mamba_num_heads": 8,
    "mamba_head_dim": 80,
    "n_groups": 2,
    "ssm_state_size": 64,
    "layer_norm_epsilon": 1e-6,
}
# As in Nemotron 3 Nano, 256 divides none of the FFNs' widths.
_NEMOTRON_H_MOE = _NEMOTRON_H | {
    "layers_block_type": ["linear_attention", "moe", "full_attention"],
    "hidden_size": 320,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 192,
    "moe_shared_expert_intermediate_size": 384,
    "routed_scaling_factor": 2.5,
}
_QWEN3_NEXT = _qwen35(interval=2, value_heads=6, state_dim=64, rotated=0.5, sections=None, **_SHARED_EXPERT) | {
    "model_type": "qwen3_next",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e5, "partial_rotary_factor": 0.5},
}
_LFM2 = {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "tie_word_embeddings": True, "norm_eps": 1e-6}
_LFM2_MOE = _LFM2 | _EXPERTS | {"model_type": "lfm2_moe", "num_dense_layers": 1, "num_experts_per_tok": 3}
_NO_TOKEN_IDS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
_VISION_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# The queries' scale takes five values within the prompt.
_MINISTRAL3_ROPE = {"original_max_position_embeddings": 32, "beta_fast": 2.0, "llama_4_scaling_beta": 0.3}
_MINISTRAL3 = {
    "model_type": "ministral3",
    "rope_parameters": _YARN | _MINISTRAL3_ROPE | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
    "wrapper": {"model_type": "mistral3", "vision_config": _VISION_TOWER | {"model_type": "pixtral", "head_dim": 16}},
}
# llama.cpp's converter records no pattern of sliding layers, so a global layer needs five before it.
_GEMMA3 = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "intermediate_size": 128,
    "sliding_window": 40,
    "query_pre_attn_scalar": 64,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "wrapper": {"model_type": "gemma3", "vision_config": _VISION_TOWER},
}
_GEMMA4_E = _GEMMA4 | {
    "num_hidden_layers": 4,
    "intermediate_size": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": VOCAB,
}
_GRANITE = {
    "model_type": "granite",
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
_MUSE_GLIMMER = {
    "model_type": "muse_glimmer_text",
    **_NO_TOKEN_IDS,
    "rms_norm_eps": 1e-2,  # So large a value tells it from the post-norms' own.
    "sliding_window": 40,
    "qk_scale_factor": 1.5,
    "output_multiplier": 0.75,
    "final_logit_softcapping": 3.0,
    "wrapper": {
        "model_type": "muse_glimmer",
        "vision_config": _VISION_TOWER,
        "out_hidden_size": 128,
        "projector_hidden_size": 32,
    },
}
# The prompt is longer than the original context, so both oracles use the long factors.
_PHI4_MINI = {
    "model_type": "phi3",
    **_NO_TOKEN_IDS,
    "tie_word_embeddings": True,
    "original_max_position_embeddings": 64,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0] * 24,
        "long_factor": [1 + pair / 2 for pair in range(24)],
    },
}

# name -> (transformers' config, how it is converted). A config with a `wrapper` is that multimodal model's text_config.
RECIPES = {
    "llama": ({"model_type": "llama", "tie_word_embeddings": True}, {}),
    "llama3.1": ({"model_type": "llama", "rope_parameters": _LLAMA3_ROPE}, {"pre_tokenizer": "llama-bpe"}),
    "smollm3": (_SMOLLM3, {"pre_tokenizer": "smaug-bpe"}),
    "qwen2": ({"model_type": "qwen2"}, {"pre_tokenizer": "qwen2"}),
    "qwen2-merged": ({"model_type": "qwen2"}, {"pre_tokenizer": "qwen2", "options": ("--fuse-qkv",)}),
    "qwen2-yarn": ({"model_type": "qwen2"} | _QWEN_YARN, {"pre_tokenizer": "qwen2"}),
    "qwen3moe-yarn": (_QWEN3_MOE | _QWEN_YARN, {"pre_tokenizer": "qwen2"}),
    "deepseek2": (_GLM, {"pre_tokenizer": "glm4"}),
    "gpt-oss": (_GPT_OSS, {"pre_tokenizer": "gpt-4o"}),
    "qwen3moe": (_QWEN3_MOE, {"pre_tokenizer": "qwen2"}),
    "qwen3": ({"model_type": "qwen3", "head_dim": 128}, {}),
    "qwen3-merged": ({"model_type": "qwen3", "tie_word_embeddings": True}, {"options": ("--fuse-qkv",)}),
    # The 27B's layer pattern, head sizes and three value heads to a key head, under the published files' names.
    "qwen35": (
        _qwen35(interval=4, value_heads=6, state_dim=128, rotated=0.25, sections=[11, 11, 10], head_dim=256),
        {"merged": False, "options": ("--no-mtp",)},
    ),
    "qwen35-merged-mtp": (
        _qwen35(interval=2, value_heads=4, state_dim=64, rotated=0.5, sections=[6, 5, 5], mtp_num_hidden_layers=1),
        {"options": ("--fuse-qkv",)},
    ),
    "qwen35moe": (
        _qwen35(interval=2, value_heads=4, state_dim=64, rotated=0.5, sections=[6, 5, 5], **_SHARED_EXPERT)
        | {"model_type": "qwen3_5_moe_text"},
        {"options": ("--no-mtp",)},
    ),
    "qwen3next": (_QWEN3_NEXT, {"pre_tokenizer": "qwen2", "options": ("--no-mtp",)}),
    "nemotron_h": (_NEMOTRON_H, {"pre_tokenizer": "pixtral"}),
    "nemotron_h_moe": (_NEMOTRON_H_MOE, {"pre_tokenizer": "pixtral"}),
    "lfm2": (_LFM2, {"pre_tokenizer": "lfm2"}),
    "lfm2moe": (_LFM2_MOE, {"pre_tokenizer": "lfm2"}),
    "gemma4": (_GEMMA4, {"pre_tokenizer": "gemma4"}),
    "gemma4-moe": (_GEMMA4 | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 3}, {"pre_tokenizer": "gemma4"}),
    "laguna": (_LAGUNA | _SHARED_EXPERT, {"pre_tokenizer": "laguna"}),
    "ministral3": (_MINISTRAL3, {"pre_tokenizer": "tekken"}),
    "gemma3": (_GEMMA3, {"pre_tokenizer": "gemma3"}),
    "gemma4-e": (_GEMMA4_E, {"pre_tokenizer": "gemma4"}),
    "granite": (_GRANITE, {"pre_tokenizer": "dbrx"}),
    "muse-glimmer": (_MUSE_GLIMMER, {"pre_tokenizer": "llama4"}),
    "phi4-mini": (_PHI4_MINI, {"pre_tokenizer": "gpt-4o"}),
    "phi4": ({"model_type": "phi3", "pad_token_id": None, "eos_token_id": None}, {"pre_tokenizer": "dbrx"}),
}
NAMES = tuple(RECIPES)


@dataclass(frozen=True)
class OracleModel:
    """The file is F32, with matrices that float16 holds exactly. Logits are [token, vocab], of deviation near 1."""

    checkpoint: Path
    path: Path
    tokens: list[int]
    transformers_logits: np.ndarray
    llama_logits: np.ndarray


def oracle_model(name):
    """One of NAMES. Those that the cache lacks are made together, since most of the time goes to importing PyTorch."""
    folder = _folder_of(name)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / "lock"):
            _make_small_models([each for each in NAMES if not _folder_of(each).exists()])
    answers = np.load(folder / f"{name}.npz")
    logits = answers["transformers"], answers["llama"]
    return OracleModel(folder / name, folder / f"{name}.gguf", answers["tokens"].tolist(), *logits)


def smollm2_greedy():
    """The tokens of a chat prompt, and the 32 that transformers' SmolLM2-135M adds greedily in float32."""

    def make(path):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        question = [{"role": "user", "content": "Why is the sky blue?"}]
        prompt = AutoTokenizer.from_pretrained(smollm2_checkpoint()).apply_chat_template(
            question, add_generation_prompt=True, return_tensors="pt"
        )
        model = AutoModelForCausalLM.from_pretrained(smollm2_checkpoint(), dtype=torch.float32)
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=32)[0].tolist()
        length = prompt["input_ids"].shape[1]
        path.write_text(json.dumps([tokens[:length], tokens[length:]]))

    prompt, answer = json.loads(cached(f"smollm2-greedy-{digest(__file__)}.json", make).read_text())
    return prompt, answer


def _folder_of(name):
    """A model is made again when its own recipe changes, or the code that makes every model does."""
    makers = [inspect.getsource(function) for function in (_make_small_models, _write_checkpoint)]
    helpers = digest(oracles_tokenizers.__file__, DRIVER / "convert.py")
    key = hashlib.sha256(repr((RECIPES[name], _COMMON, PROMPT_TOKENS, makers, helpers)).encode()).hexdigest()
    return CACHE / "small-models" / f"{name}-{key[:12]}"


def _make_small_models(names):
    if not names:  # Another process has just made them.
        return
    tokens = np.random.default_rng(0).integers(VOCAB, size=PROMPT_TOKENS)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        expected, jobs = {}, {}
        for name in names:
            (settings, conversion), folder = RECIPES[name], Path(scratch, name)
            expected[name] = _write_checkpoint(folder / name, _COMMON | settings, tokens)
            options = {"pre_tokenizer": "gpt-2"} | conversion
            jobs[name] = Conversion(folder / name, folder / f"{name}.gguf", "f32", **options)
            write_tokenizer(folder / name, options["pre_tokenizer"], VOCAB)
        llama_convert(*jobs.values())
        for name, job in jobs.items():
            llama = llama_logits(job.target, tokens, exact=True)
            np.savez(job.target.parent / f"{name}.npz", tokens=tokens, transformers=expected[name], llama=llama)
            job.target.parent.rename(_folder_of(name))


def _write_checkpoint(folder, settings, tokens):
    """Returns transformers' logits for `tokens`."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    kind, config = AutoModelForCausalLM, deepcopy(settings)
    if wrapper := config.pop("wrapper", None):
        kind = AutoModelForImageTextToText
        config = wrapper | {"text_config": config, "tie_word_embeddings": settings["tie_word_embeddings"]}
    model = kind.from_config(AutoConfig.for_model(**config), dtype=torch.float32).eval()
    with torch.no_grad():
        # The stock initialisation is too faint, and its norms too even, to show a misread convention.
        for name, weight in model.state_dict().items():
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(-5, 0, len(weight))[torch.randperm(len(weight))])
            elif name.endswith("lm_head.weight") and settings["tie_word_embeddings"]:
                continue
            elif weight.ndim == 1:
                weight.add_(0.2 * torch.randn_like(weight))
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)
            if settings["model_type"] == "gemma4_text" and ".k_norm." in name:  # its attention has no scale of its own
                weight.mul_(len(weight) ** -0.5)
            weight.copy_(weight.half())
        logits = model(torch.tensor(tokens)[None]).logits[0].numpy()
    model.save_pretrained(folder)

    if settings.get("mtp_num_hidden_layers"):  # transformers has no MTP block, so the last layer lends its shapes
        weights, width = load_file(folder / "model.safetensors"), settings["hidden_size"]
        last = f"layers.{settings['num_hidden_layers'] - 1}."
        mtp = {f"layers.0.{name.partition(last)[2]}": weight.shape for name, weight in weights.items() if last in name}
        mtp |= {f"{norm}.weight": (width,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        mtp["fc.weight"] = (width, 2 * width)
        weights = {name: weight.clone() for name, weight in weights.items()}
        for name, shape in mtp.items():  # as strong as the model's own weights
            weights[f"mtp.{name}"] = (torch.randn(shape) * (shape[-1] ** -0.5 if shape[1:] else 0.2)).half().float()
        save_file(weights, folder / "model.safetensors")
    return logits
