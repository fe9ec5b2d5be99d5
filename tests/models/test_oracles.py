"""The reference and the families against transformers and llama.cpp, on files that llama.cpp's converter wrote."""

import numpy as np
import pytest

from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.reference import Reference
from luce.models.text.chat import ChatTemplate
from luce.models.text.tokenizer import Tokenizer
from support.oracles import llama_logits, smollm2_gguf
from support.oracles_models import NAMES, oracle_model, smollm2_greedy
from support.routing import logits_with_routing_flips
from support.tiny import ALL_TYPES, SHAPES, tiny_model

pytestmark = pytest.mark.slow


def logits_of(file, tokens):
    return Reference(network_of(file.header), file).logits(tokens)


def llama_error(name):
    """On a CPU, llama.cpp looks GELU up in an fp16 table, which takes it this far from transformers too."""
    return 2e-3 if name.startswith("gemma") else 2e-4


@pytest.mark.parametrize("name", NAMES)
def test_small_models_match_transformers_and_llama_cpp(name):
    model = oracle_model(name)
    logits = logits_of(ModelFile(model.path), model.tokens)
    assert logits.std() > 0.5
    np.testing.assert_allclose(logits, model.transformers_logits, rtol=0, atol=2e-4)
    np.testing.assert_allclose(logits, model.llama_logits, rtol=0, atol=llama_error(name))


def test_the_small_models_cover_both_namings_and_an_mtp_block():
    split, merged = (ModelFile(oracle_model(name).path).header.tensors for name in ("qwen35", "qwen35-merged-mtp"))
    assert {"blk.0.attn_gate.weight", "blk.0.ssm_alpha.weight", "blk.3.attn_q.weight"} <= split.keys()
    assert {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight", "blk.1.attn_qkv.weight"} <= merged.keys()
    assert {"blk.2.nextn.eh_proj.weight", "blk.2.attn_output.weight"} <= merged.keys()


def test_smollm2_gives_the_greedy_tokens_of_transformers():
    prompt, answer = smollm2_greedy()
    file = ModelFile(smollm2_gguf())
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    assert ChatTemplate(file.header).encode(Tokenizer(file.header), question) == prompt
    assert logits_of(file, prompt + answer[:-1])[len(prompt) - 1 :].argmax(axis=1).tolist() == answer


@pytest.mark.parametrize("family", SHAPES)
def test_llama_cpp_reads_synthetic_files_as_luce_does(tmp_path, family):
    tokens = range(0, 600, 15)
    exact = tiny_model(tmp_path, family, types="F32")
    np.testing.assert_allclose(
        logits_of(exact, tokens), llama_logits(exact.path, tokens, exact=True), atol=llama_error(family)
    )
    mixed = tiny_model(tmp_path, family, types=ALL_TYPES)
    theirs = llama_logits(mixed.path, tokens)

    def errors_of(logits):
        return np.std(logits - theirs, axis=1)

    errors = errors_of(logits_with_routing_flips(mixed, tokens, errors_of, tolerance=0.05, margin=0.05))
    # llama.cpp rounds a GEMM's activations to 8 bits: about 1% an op. A misread type would give an error near 1.4.
    assert np.sqrt(np.mean(errors**2)) < 0.05
