"""The checks that code generation makes before any compiler runs."""

from dataclasses import replace

import pytest

from luce.codegen.generate import plan_of
from luce.codegen.gpu.specs import Quantize
from luce.codegen.kernel_spec import PortableSpec
from luce.codegen.program import Program
from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.sources.resolve import header_for
from luce.pipeline import generate, plan_memory, resolve_memory
from support.tiny import tiny_header

# Each with the unfused calls that its embeddings need.
DENSE_MODELS = {
    **dict.fromkeys(("devstral-small-2-24b", "gemma-3-27b", "granite-4.1-8b", "phi-4-mini"), 0),
    **{"muse-glimmer-30b": 1, "gemma-4-e2b": 4, "gemma-4-e4b": 4},
}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("hardware=rtx3090 kernels.gpu.large_m.n_warps=16 kernels.gpu.large_m.m_warps=4", "64 warps"),
        ("hardware=rtx2080ti kernels.gpu.large_m.n_warps=8 kernels.gpu.large_m.warp_tiles=4", "shared memory"),
        (
            "hardware=h100 kernels.gpu.attention.transposed.enabled=false kernels.gpu.attention.prefill.query_warps=16",
            "registers a thread",
        ),
        ("hardware=h100 kernels.gpu.w8a8.block_m=192 kernels.gpu.w8a8.block_n=160", "registers a thread"),
    ],
)
def test_a_plan_beyond_the_hardware_is_refused(settings, cause):
    config = load_config(["model=qwen3.6-27b", "draft=none", *settings.split()])
    with pytest.raises(LuceError, match=cause):
        generate(network_of(header_for(config.model)), config)


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["rtx3090", "r9700"])
@pytest.mark.parametrize("model", DENSE_MODELS)
def test_a_dense_model_fits_and_renders_with_no_portable_op_in_a_layer(model, hardware):
    config = load_config([f"model={model}", f"hardware={hardware}"])
    network = network_of(header_for(config.model))
    config = resolve_memory(network, config)
    plan = plan_memory(generate(network, config).manifest, config)
    assert not plan.problem and plan.context >= 32768
    calls = plan_of(Program.forward_pass(network), config).forward_calls
    unfused = [call for call in calls if call.serves(100) and isinstance(call.kernel.spec, PortableSpec | Quantize)]
    assert len(unfused) == DENSE_MODELS[model]


@pytest.mark.parametrize("hardware", ["cpu", "rtx3090", "r9700"])
def test_no_text_of_a_file_reaches_the_source(hardware):
    text = 'x"; */\n#error planted {{ 7 * 7 }} ]] $(planted)'
    clean = tiny_header("qwen35", types="Q4_K")
    table = clean.tensors["token_embd.weight"]
    metadata = {**clean.metadata, "general.name": text, text: text, "tokenizer.chat_template": text}
    hostile = replace(clean, metadata=metadata, tensors={**clean.tensors, text: replace(table, name=text)})
    config = load_config([f"hardware={hardware}", f"megakernel.enabled={hardware != 'cpu'}"])
    config.model.name = text
    try:
        network = network_of(hostile)
    except LuceError:
        network = network_of(replace(hostile, tensors=clean.tensors))
    assert not [name for name, source in generate(network, config).files.items() if "planted" in name + source]


@pytest.mark.parametrize("key", ["block_count", "attention.layer_norm_rms_epsilon", "rope.freq_base"])
@pytest.mark.parametrize("value", ["1; planted()", float("nan"), [1, "planted"]])
def test_a_size_that_is_no_number_is_refused(key, value):
    header = tiny_header("qwen35")
    assert f"qwen35.{key}" in header.metadata
    with pytest.raises(LuceError, match=key):
        network_of(replace(header, metadata={**header.metadata, f"qwen35.{key}": value}))
