"""Each vector path against the NumPy reference. The conformance tests run only this machine's fastest path."""

import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from luce.codegen.formats import Encoding, encoding_for
from luce.conf.detect.cpu import runnable_archs
from luce.models.families import network_of
from luce.models.gguf.quant_mix import is_experts, retype
from luce.models.network import Layer
from luce.models.reference import Reference
from luce.pipeline import generate
from support.networks import MemoryWeights, linears, network_of_blocks, rms_norm
from support.targets import Target, logits_of, row_errors
from support.tiny import ALL_TYPES, SHAPES, random_model, tiny_header, tiny_model

pytestmark = pytest.mark.slow

CPU = Target("cpu")
# This is odd, and more than a GEMM panel or a KV page.
TOKENS = 71
PATHS = runnable_archs()
if platform.machine() == "x86_64":
    PATHS.append(pytest.param("neon", marks=pytest.mark.toolchain))


def logits_on(arch, network, weights, tokens, folder):
    setting = f"hardware.arch={arch}"
    if arch not in runnable_archs():
        return logits_under_qemu(generate(network, CPU.config(setting)), weights, tokens, folder)
    with CPU.runner(network, weights, setting) as runner:
        return logits_of(runner, runner.new_sequence(), tokens, [len(tokens)])


def logits_under_qemu(project, weights, tokens, folder):
    files = {**project.files, "driver.cpp": Path(__file__).with_name("driver.cpp").read_text()}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)

    def compile_with(*arguments):
        subprocess.run(["aarch64-linux-gnu-g++", "-std=c++17", *project.flags, *arguments], cwd=folder, check=True)

    units = [name for name in files if name.endswith(".cpp")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda unit: compile_with("-I.", "-c", unit, "-o", f"{unit}.o"), units))
    compile_with("-static", "-pthread", *(f"{unit}.o" for unit in units), "-o", "driver")
    data = b"".join([*(weights.data(tensor.name) for tensor in project.manifest.tensors), np.int32(tokens)])
    # This is an early core with the dot-product extension, so a newer instruction would trap.
    command = ["qemu-aarch64", "-cpu", "cortex-a76", folder / "driver"]
    output = subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout
    return np.frombuffer(output, np.float32).reshape(len(tokens), -1)


def inputs_far_from_ties(rng, rows, width):
    """Returns values that Q32 and Q256 quantize differently, and whose codes no last-bit error can change."""
    blocks = rng.integers(-127, 128, (rows, width // 32, 32)).astype(np.float32)
    blocks[0], blocks[1] = 127, -127  # the largest dot products
    blocks[2:, :, 0] = 127
    blocks[2:, 1::2] /= 3
    blocks[2, :8] = 0  # a block with no scale
    return blocks.reshape(rows, width)


@pytest.mark.parametrize("arch", PATHS)
def test_gemms_of_every_type_are_exact_to_float_precision(arch, tmp_path):
    weights, width, outputs = MemoryWeights(), 512, 37
    matrices = tuple(weights.random(outputs, width, kind) for kind in ALL_TYPES)
    for matrix in matrices:
        block, _ = GGML_QUANT_SIZES[matrix.type]
        if encoding_for(matrix.type) is Encoding.Q32:  # row 0 gets the highest codes, which nearly overflow int16
            weights.data(matrix.name).reshape(outputs, width // block, -1)[0, :, 4:] = 0xFF
    table = weights.floats(inputs_far_from_ties(weights.rng, outputs * len(matrices), width))
    network = network_of_blocks(table, rms_norm(weights.floats(np.ones(width))), linears(*matrices))
    tokens = list(range(TOKENS))
    plain, rounded = (Reference(network, weights, gpu_rounding=rounding).logits(tokens) for rounding in (False, True))

    found = logits_on(arch, network, weights, tokens, tmp_path)

    for index, matrix in enumerate(matrices):
        expected = plain if encoding_for(matrix.type) is Encoding.FLOAT else rounded
        columns = np.s_[:, index * outputs : (index + 1) * outputs]
        assert row_errors(found[columns], expected[columns]).max() < 2e-5, matrix.type.name


@pytest.mark.parametrize("arch", PATHS)
def test_a_hybrid_model(arch, tmp_path):
    # With fp32 GEMMs, the fp16 KV cache is the only rounding. A head size of 96 is no multiple of the widest tile.
    file = tiny_model(tmp_path, "qwen35", types=["IQ4_NL", *["F32"] * 99], head_dim=96, ssm_head_dim=96, heads=6)
    network, tokens = network_of(file.header), np.random.default_rng(0).integers(600, size=TOKENS).tolist()
    found = logits_on(arch, network, file, tokens, tmp_path)
    assert row_errors(found, Reference(network, file).logits(tokens)).max() < 1e-3


@pytest.mark.parametrize("arch", PATHS)
def test_experts_that_keep_their_codebook_indices(arch, tmp_path):
    # A token uses both experts, so rounding cannot change its routing.
    metadata = SHAPES["qwen3moe"].metadata | {"expert_count": 2, "expert_used_count": 2}
    kinds = iter(["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ2_XXS"])
    header = tiny_header("qwen3moe", layers=2, metadata=metadata)
    file = random_model(tmp_path, retype(header, lambda each: Type[next(kinds) if is_experts(each) else "F32"]))
    whole, tokens = network_of(file.header), list(range(TOKENS))
    network = replace(whole, layers=tuple(Layer(layer.sublayers[1:]) for layer in whole.layers))
    found = logits_on(arch, network, file, tokens, tmp_path)
    assert row_errors(found, Reference(network, file, gpu_rounding=True).logits(tokens)).max() < 0.02
