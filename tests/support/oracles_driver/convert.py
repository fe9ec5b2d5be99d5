"""Runs llama.cpp's converter on several checkpoints, importing PyTorch once: convert.py LLAMA_SOURCE JOBS_AS_JSON"""

import json
import re
import runpy
import sys
from contextlib import ExitStack
from unittest.mock import patch

source, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path[:1] = [source, f"{source}/gguf-py"]

from conversion.base import ModelBase  # noqa: E402

load_hparams = ModelBase.load_hparams


def without_default_experts(*arguments, **options):
    """transformers gives a dense Nemotron-H default expert settings, which make the converter take it for an MoE."""
    config = load_hparams(*arguments, **options)
    if "mlp" in (layers := config.get("layers_block_type") or ()):
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-"}
        config = {key: value for key, value in config.items() if not re.search("experts|_group$", key)}
        config["hybrid_override_pattern"] = "".join(letters[layer] for layer in layers)
    return config


ModelBase.load_hparams = staticmethod(without_default_experts)

for job in jobs:
    with ExitStack() as patches:
        patches.enter_context(patch("conversion.qwen.Qwen3_5TextModel.no_mtp", False))  # --no-mtp outlives its job
        if job["pre_tokenizer"]:  # the converter knows tokenizers by a hash, so it cannot name a made-up one
            patches.enter_context(
                patch("conversion.base.TextModel.get_vocab_base_pre", return_value=job["pre_tokenizer"])
            )
        if not job["merged"]:  # as it was when the published files were made
            patches.enter_context(patch("conversion.qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES", ()))
        sys.argv = ["convert_hf_to_gguf.py", *job["arguments"]]
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
