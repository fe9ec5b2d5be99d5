"""Vision encoders on every target, against transformers' embeddings and the NumPy reference."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pytest

from luce.conf.compose import load_config
from luce.conf.schema.model import VisionConfig
from luce.engine.images.encoder import VisionEncoder
from luce.engine.images.encoder_build import PreparedEncoder
from luce.engine.startup.self_test.encoder import encoder_result
from luce.models.gguf.file import ModelFile
from luce.models.reference.vision import encode
from luce.models.reference.weights import WeightReader
from luce.models.sources.projectors import fetch_projector
from luce.models.sources.resolve import fetch
from luce.models.vision import image_processor, vision_network
from luce.models.vision.processor import ImageProcessor
from luce.models.vision.transformer import ProjectorWeights
from support.encoders import CHUNKS, TINY_QWEN, noise, prepared_on, random_projector
from support.targets import CPU, EMULATED, EMULATED_SM_86, GPUS, Target, case, row_errors
from support.vision import NAMES, SETTINGS, SIZES, picture, small_vlm

pytestmark = pytest.mark.slow

# These patches make two chunks, of which one has two thread blocks of a GEMM. They also end inside a page of keys,
# and inside a merged token along both sides.
RAGGED_GRID = 25, 17
# A GPU rounds the operands of its MMAs to fp16.
CPU_TOLERANCE, GPU_TOLERANCE = 3e-5, 3e-3


@dataclass
class Case:
    target: Target
    name: str
    processor: ImageProcessor
    prepared: PreparedEncoder

    @property
    def tolerance(self):
        return CPU_TOLERANCE if self.target.is_cpu else GPU_TOLERANCE

    def error_against_transformers(self, prepared):
        with closing(VisionEncoder(prepared)) as encoder:
            found = [encoder.encode_at_once(tile) for size in SIZES for tile in self.processor.pixels(picture(*size))]
        return row_errors(np.vstack(found), np.vstack(small_vlm(self.name).embeddings)).max()


def error_against_reference(prepared, grid):
    """Where that is quick, the image follows a larger one, whose keys and values stay in the caches."""
    file = ModelFile(prepared.projector)
    network = vision_network(file.header)
    pixels = noise(network, *grid)
    with closing(VisionEncoder(prepared)) as encoder:
        if prepared.build.toolkit or prepared.build.manifest.backend == "cpu":  # The emulator is too slow for two.
            encoder.encode_at_once(noise(network, grid[0] + 1, grid[1]))
        found = encoder.encode_at_once(pixels)
    return row_errors(found, encode(network, WeightReader(ProjectorWeights(file)), pixels)).max()


@pytest.fixture(
    scope="module",
    params=[
        *(case(target, name) for target in (CPU, EMULATED[0], GPUS[0]) for name in NAMES),
        *(case(target, name) for target in (EMULATED_SM_86, *EMULATED[1:], *GPUS[1:3]) for name in NAMES[:2]),
    ],
)
def model(request):
    target, name = request.param
    config = load_config([f"model={small_vlm(name).checkpoint}", "hardware=cpu", *SETTINGS, "model.quant=F16"])
    decoder = fetch(config.model).header
    file = fetch_projector(config.model, decoder)
    return Case(target, name, image_processor(file.header, decoder, config.images), prepared_on(target, file, CHUNKS))


def test_an_imported_checkpoint_gives_transformers_embeddings(model):
    assert model.error_against_transformers(model.prepared) < model.tolerance


def test_an_image_of_several_chunks_gives_the_references_embeddings(model):
    assert error_against_reference(model.prepared, RAGGED_GRID) < model.tolerance


@pytest.mark.parametrize(("quant", "weights_error"), [("F16", 0), ("BF16", 0.01), ("Q8_0", 0.03)])
@pytest.mark.parametrize("model", [case(target, name) for target in (CPU, GPUS[0]) for name in NAMES], indirect=True)
def test_a_file_of_llama_cpps_converter_gives_transformers_embeddings(model, quant, weights_error):
    prepared = prepared_on(model.target, ModelFile(small_vlm(model.name).converted_projector(quant)), CHUNKS)
    assert model.error_against_transformers(prepared) < model.tolerance + weights_error


@pytest.mark.parametrize("target", [CPU, EMULATED[0], GPUS[0]])
def test_deepseeks_patches_of_14_and_its_unfolded_tokens(target, tmp_path):
    shapes = VisionConfig(family="deepseek4v", layers=1, hidden_size=128, heads=2, ffn=96, patch_size=14)
    file = random_projector(tmp_path, replace(shapes, metadata={"projector.scale_factor": 3}))
    tolerance = CPU_TOLERANCE if target.is_cpu else GPU_TOLERANCE
    assert error_against_reference(prepared_on(target, file), (7, 11)) < tolerance


@pytest.mark.parametrize("target", [GPUS[0], GPUS[2]])
@pytest.mark.parametrize("name", ["qwen3.8-27b", "gemma-4-31b"])
def test_the_published_shapes(target, name, tmp_path):
    config = load_config([f"model={name}", "hardware=cpu"]).model
    file = random_projector(tmp_path, replace(config.vision, layers=3), config.shapes.hidden_size)
    prepared = prepared_on(target, file, max_patches=8192)
    assert encoder_result(prepared).error < GPU_TOLERANCE
    assert error_against_reference(prepared, (72, 60)) < GPU_TOLERANCE


FAULTS = {
    "keys-for-values": ("gpu/ops/encoder_attention.h", "(PAGE_TOKENS + 16 * k_step)", "16 * k_step"),
    "unmasked-last-page": ("gpu/tiles/encoder_attention.h", "if (page == pages - 1) mask", "if (false) mask"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_test_notices_a_wrong_attention(fault, tmp_path):
    def with_fault(project):
        path, right, wrong = FAULTS[fault]
        assert right in project.files[path]
        return replace(project, files={**project.files, path: project.files[path].replace(right, wrong)})

    target, file = Target("sm_86", emulated=True), random_projector(tmp_path, TINY_QWEN)
    assert encoder_result(prepared_on(target, file)).error < GPU_TOLERANCE
    result = encoder_result(prepared_on(target, file, edit=with_fault))
    assert result.error > 2 * result.tolerance
