"""A small DeepSeek V4 that transformers made and ran. llama.cpp's converter takes only checkpoints in FP4."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support.oracles import cached, digest
from support.oracles_tokenizers import write_tokenizer

VOCAB = 608
# Two groups of 128 close, and the indexer keeps 6 of up to 75 entries.
PROMPT_TOKENS = 300
CONFIG = {
    "model_type": "deepseek_v4",
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 128,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 96,
    "o_groups": 2,
    "o_lora_rank": 64,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "num_hash_layers": 2,
    "swiglu_limit": 1.5,
    "sliding_window": 24,
    "compress_ratios": [0, 4, 128, 4],
    "compress_rope_theta": 4e4,
    "index_n_heads": 32,
    "index_head_dim": 64,
    "index_topk": 6,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512},
}


@dataclass(frozen=True)
class DeepseekOracle:
    """The same weights under DeepSeek's names and under transformers' own. Float16 holds them exactly."""

    checkpoint: Path
    renamed_checkpoint: Path
    tokens: list[int]
    logits: np.ndarray


def deepseek_oracle():
    folder = cached(f"deepseek4-{digest(__file__)}", _make)
    answers = np.load(folder / "answers.npz")
    return DeepseekOracle(folder / "deepseek", folder / "transformers", answers["tokens"].tolist(), answers["logits"])


def _make(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    tokens = np.random.default_rng(0).integers(VOCAB, size=PROMPT_TOKENS)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if name.endswith("tid2eid"):
                weight.copy_(torch.rand(VOCAB, CONFIG["n_routed_experts"]).argsort(dim=1)[:, : weight.shape[1]])
                continue
            if weight.ndim == 1 or name.endswith("position_bias"):
                weight.add_((0.2 if weight.ndim == 1 else 1.0) * torch.randn_like(weight))
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)
            weight.copy_(weight.half())
        logits = model(torch.tensor(tokens)[None]).logits[0].numpy()
    for name in ("deepseek", "transformers"):
        model.save_pretrained(folder / name, save_original_format=name == "deepseek")
        write_tokenizer(folder / name, "gpt-2", VOCAB)
    np.savez(folder / "answers.npz", tokens=tokens, logits=logits)
