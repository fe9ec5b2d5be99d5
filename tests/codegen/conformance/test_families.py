"""Whole models through compiled kernels, against transformers, llama.cpp and the reference."""

from functools import partial

import pytest

from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.reference import Reference
from support.oracles_models import NAMES, oracle_model
from support.routing import logits_with_routing_flips
from support.targets import EACH_KIND, logits_of, row_errors
from support.tiny import tiny_model


def shift_of_routing_flips(weights, tokens, found):
    """Returns how the logits move where two experts' scores are so close that fp16's rounding has swapped them."""
    flipped = logits_with_routing_flips(weights, tokens, partial(row_errors, found), tolerance=5e-3, margin=1e-3)
    return flipped - Reference(network_of(weights.header), weights).logits(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("target", EACH_KIND)
@pytest.mark.parametrize(
    "name", [name for name in NAMES if name not in ("llama", "qwen3-merged") and "yarn" not in name]
)
def test_logits_match_transformers_and_llama_cpp(target, name):
    model = oracle_model(name)
    weights = ModelFile(model.path)
    with target.runner(network_of(weights.header), weights) as runner:
        found = logits_of(runner, runner.new_sequence(), model.tokens, [70, 59, 1, 20])
    # The KV cache is fp16, and on a GPU so are the GEMMs' activations.
    shift = shift_of_routing_flips(weights, model.tokens, found)
    assert row_errors(found, model.transformers_logits + shift).max() < 5e-3
    assert row_errors(found, model.llama_logits + shift).max() < 5e-3


@pytest.mark.parametrize("target", EACH_KIND)
def test_widths_that_are_no_multiple_of_256(target, tmp_path):
    """SmolLM2 has such widths, along with interleaved RoPE pairs and a tied embedding."""
    weights = tiny_model(
        tmp_path, "llama", types=("Q8_0", "Q5_0"), hidden_size=320, ffn=544, heads=5, kv_heads=1, layers=1
    )
    network, tokens = network_of(weights.header), list(range(100, 175))
    with target.runner(network, weights) as runner:
        found = logits_of(runner, runner.new_sequence(), tokens, [66, 1, 8])
    assert row_errors(found, Reference(network, weights, gpu_rounding=True).logits(tokens)).max() < 0.02
