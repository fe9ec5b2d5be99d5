"""The scale that an NVFP4 file has for each matrix, and for each expert's, against llama.cpp and the reference."""

from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type

from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.gguf.quant_mix import is_matrix
from luce.models.reference import Reference
from luce.models.sources.synthetic import write_synthetic
from luce.models.tensor import Tensor
from luce.pipeline import generate
from support.oracles import llama_logits
from support.targets import EACH_KIND, Target, logits_of, row_errors
from support.tiny import SHAPES, tiny_header

TOKENS = list(range(0, 600, 15))
# With every expert chosen, rounding cannot tip a choice.
ALL_EXPERTS = SHAPES["qwen3moe"].metadata | {"expert_count": 3, "expert_used_count": 3}


def with_scales(header, matrices):
    """Random weights make each scale a number from 0.7 to 1.3."""
    names = {each.name.replace("weight", part): each.matrices for each in matrices for part in ("scale", "input_scale")}
    return replace(header, tensors=header.tensors | {name: Tensor(name, (n,), Type.F32) for name, n in names.items()})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # The embedding, k and the experts' up matrices have other types and no scale, so that GEMMs mix both kinds.
    types = ("IQ1_M", "NVFP4", "IQ1_S", "NVFP4", "NVFP4", "NVFP4", "Q4_K", "NVFP4", "NVFP4")
    header = tiny_header("qwen3moe", types=types, layers=1, metadata=ALL_EXPERTS)
    path = tmp_path_factory.mktemp("scales") / "model.gguf"
    write_synthetic(with_scales(header, [each for each in header.tensors.values() if each.type is Type.NVFP4]), path)
    return ModelFile(path)


@pytest.mark.slow
def test_the_reference_applies_the_scales_as_llama_cpp_does(model):
    theirs = llama_logits(model.path, TOKENS)
    unscaled = replace(model.header, tensors={k: v for k, v in model.header.tensors.items() if "scale" not in k})
    error, without = (
        row_errors(Reference(network_of(h), model).logits(TOKENS), theirs) for h in (model.header, unscaled)
    )
    # llama.cpp rounds a GEMM's activations to 8 bits.
    assert error.max() < 0.04 and without.min() > 0.1


@pytest.mark.parametrize("target", EACH_KIND)
@pytest.mark.slow
def test_the_kernels_apply_the_scales(target, model):
    network = network_of(model.header)
    with target.runner(network, model) as runner:
        found = logits_of(runner, runner.new_sequence(), TOKENS, [30, 1, 9])
    assert row_errors(found, Reference(network, model, gpu_rounding=True).logits(TOKENS)).max() < 0.03


def test_gemma_s_own_scale_of_each_expert_is_applied_once():
    assert not any(tensor.scale for tensor in network_of(tiny_header("gemma4", types="NVFP4")).weights)


def test_a_scale_that_no_kernel_applies_is_refused():
    header = tiny_header("qwen3", types="NVFP4")
    table = next(filter(is_matrix, header.tensors.values()))
    with pytest.raises(LuceError, match=r"cannot apply the tensor 'token_embd\.scale'"):
        generate(network_of(with_scales(header, [table])), Target("cpu").config())
