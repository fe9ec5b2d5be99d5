"""Vision encoders on each target, from the small models of support/vision.py or from shapes alone."""

import numpy as np
from gguf import GGMLQuantizationType

from luce.codegen.encoder.generate import generate_encoder
from luce.conf.schema.model import VisionConfig
from luce.engine.images.encoder_build import EncoderMemory, PreparedEncoder
from luce.models.gguf.file import ModelFile
from luce.models.sources.projectors import dequantized_projector, write_synthetic_projector
from luce.models.vision import vision_network
from luce.models.vision.shapes import header_of_shapes

# A CPU's chunks have this size too.
CHUNKS = "kernels.gpu.encoder.chunk_patches=256"
TINY_QWEN = VisionConfig(family="qwen3vl_merger", layers=3, hidden_size=144, heads=2, ffn=72, image_size=96)


def random_projector(folder, shapes, output_size=64, matrix_type=GGMLQuantizationType.F16):
    write_synthetic_projector(header_of_shapes(shapes, output_size, matrix_type), folder / "mmproj.gguf")
    return ModelFile(folder / "mmproj.gguf")


def prepared_on(target, file, *overrides, max_patches=1024, edit=lambda project: project):
    """Does what `prepare_encoder` does, in the emulator too. Every piece of work is a step of its own."""
    config, file = target.config(*overrides), file if target.is_cpu else dequantized_projector(file)
    built = target.compile(edit(generate_encoder(vision_network(file.header), config)), config)
    return PreparedEncoder(built, file.path, EncoderMemory(0, 0), max_patches, step_ms=0, threads=2)


def noise(network, rows, columns):
    """An image of so many patches."""
    shape = rows * network.patch_size, columns * network.patch_size, 3
    return np.random.default_rng([rows, columns]).integers(256, size=shape, dtype=np.uint8)
