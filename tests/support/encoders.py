"""Vision encoders on each target, from the small models of support/vision.py or from shapes alone."""

from luce.codegen.encoder.generate import generate_encoder
from luce.engine.images.encoder_build import EncoderMemory, PreparedEncoder
from luce.models.sources.projectors import dequantized_projector
from luce.models.vision import vision_network


def prepared_on(target, file, *overrides, max_patches=1024, edit=lambda project: project):
    """Does what `prepare_encoder` does, in the emulator too. Every piece of work is a step of its own."""
    config, file = target.config(*overrides), file if target.is_cpu else dequantized_projector(file)
    built = target.compile(edit(generate_encoder(vision_network(file.header), config)), config)
    return PreparedEncoder(built, file.path, EncoderMemory(0, 0), max_patches, step_ms=0, threads=2)
