"""The fields of llama.cpp, vLLM, SGLang, OpenRouter and Mistral that luce does not honour.

Each field has its neutral values, which have no effect there either. Null, false, 0 and an empty value always pass.
"""

from collections.abc import Mapping

from luce.serve.chat.content import log_once
from luce.serve.http.errors import unsupported

_NO_ADAPTERS = "luce loads no LoRA adapters; merge the adapter into the weights"
_NO_CODE = "luce runs no code of a client's; use logit_bias or a grammar"
_NO_WATERMARK = "luce adds no watermark"
# Ignoring one of these would give a wrong result. Each has the message of its refusal.
_REFUSED = {
    "lora": _NO_ADAPTERS,
    "lora_path": _NO_ADAPTERS,
    "logits_processors": _NO_CODE,
    "custom_logit_processor": _NO_CODE,
    "watermark": _NO_WATERMARK,
    "watermarking": _NO_WATERMARK,
    "bad_words": "luce bans only single tokens; use logit_bias",
    "stop_regex": "luce matches only literal stop strings; use stop",
    "n_indent": "only /infill stops at an indentation; use stop",
    "grammar_lazy": "a grammar covers the whole answer here; use strict tools",
    "structural_tag": "use strict tools or response_format",
    "use_beam_search": "luce has no beam search; use n",
    "chat_template": "a request cannot bring a template; set model.chat_template",
    "prompt_embeds": "luce takes no embeddings; send text or token ids",
    "image_data": "send each image as a content part of a chat message",
    "input_ids": "send token ids as the prompt of /v1/completions",
    "prompt_logprobs": "use echo with logprobs on /v1/completions",
    "logprob_token_ids": "luce gives the logprobs of the sampled and the most likely tokens only",
    "return_tokens_as_token_ids": "luce gives tokens as text and bytes",
    "post_sampling_probs": "luce's logprobs are the model's own, before sampling",
    "guardrails": "luce has no moderation",
    "safe_prompt": "luce adds no safety prompt; write one in a system message",
}
# A reply is still valid without one of these, so the request passes, and the log names the field.
_LOGGED: dict[str, tuple[object, ...]] = {
    # Samplers
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "mirostat", "mirostat_mode", "dynatemp_range", "top_a"), ()),
    **dict.fromkeys(("typical_p", "tfs_z", "min_keep"), (1,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "t_max_predict_ms"), (-1,)),
    **dict.fromkeys(("samplers", "repetition_detection", "reasoning_budget_message", "vllm_xargs"), ()),
    # Additions to the prompt
    **dict.fromkeys(("plugins", "task", "add_special_tokens", "mm_processor_kwargs"), ()),
    "verbosity": ("medium",),
    # Additions to the response
    **dict.fromkeys(("return_token_ids", "return_prompt_token_ids", "return_prompt_text", "return_tokens"), ()),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_meta_info", "response_fields"), ()),
    # The cache and the scheduler
    **dict.fromkeys(("cache_salt", "extra_key", "priority"), ()),
}
# For these, true is the neutral value.
_LOGGED_IF_FALSE = ("cache_prompt", "add_generation_prompt")


def check_foreign_fields(fields: Mapping[str, object], *, continues: bool = False) -> None:
    """`continues` says that the request continues its last message, for which vLLM wants no generation prompt."""
    for name, why in _REFUSED.items():
        if _has_effect(fields.get(name)):
            raise unsupported(name, why)
    ignored = [name for name, neutral in _LOGGED.items() if fields.get(name) and fields[name] not in neutral]
    ignored += [name for name in _LOGGED_IF_FALSE if fields.get(name) is False and not continues]
    for name in ignored:
        log_once("The request field {} is ignored, because luce lacks that feature.", name)


def _has_effect(value: object) -> bool:
    """An adapter at scale 0 has no effect, and nor has a watermark that is not enabled."""
    if isinstance(value, list):
        return any(type(item) is int or _has_effect(item) for item in value)
    if isinstance(value, dict):
        return bool(value.get("scale", value.get("enabled", value)))
    return bool(value)
