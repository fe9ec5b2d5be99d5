"""Plans and builds a vision encoder, for the model's own device or for `images.device`."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from luce.build.builder import Build, build
from luce.codegen.encoder.generate import encoder_manifest, generate_encoder
from luce.codegen.formats import require_supported
from luce.codegen.plan import PAGE_TOKENS, ceil_div
from luce.conf.other_device import other_device, with_hardware_of
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.models.sources.projectors import dequantized_header, dequantized_projector
from luce.models.vision import image_processor, vision_network

MIB = 2**20
# What a GPU needs beside the manifest's sizes: the loader's staging buffer, the kernels' code and the batch.
GPU_OVERHEAD_BYTES = 48 * MIB


@dataclass(frozen=True)
class EncoderMemory:
    """The bytes of its device that an encoder takes for the largest image."""

    # With one stage's weights at a time, and only while it encodes.
    streamed: int
    # With all its weights, from the first image on.
    resident: int


@dataclass(frozen=True)
class PreparedEncoder:
    """All that another process needs to run the encoder. `device` is an index among the build's back end's."""

    build: Build
    projector: Path
    memory: EncoderMemory
    max_patches: int
    step_ms: float
    threads: int = 1
    device: int = 0

    @property
    def identity(self) -> str:
        """A hash of all that an image's embeddings depend on beside its pixels."""
        file = self.projector.stat()
        parts = (self.build.directory.name, str(self.projector), file.st_size, file.st_mtime_ns)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def encoder_memory(projector: Header, decoder: Header, config: Config) -> EncoderMemory:
    """It needs neither the weights nor a compiler."""
    own, _ = _own_device(config)
    on_gpu = own.hardware.backend is not Backend.cpu
    manifest, largest_group = encoder_manifest(
        vision_network(dequantized_header(projector) if on_gpu else projector), own
    )
    pages = ceil_div(_max_patches(projector, decoder, config), PAGE_TOKENS)
    resident = manifest.sizes.total(pages, slots=1) + on_gpu * GPU_OVERHEAD_BYTES
    return EncoderMemory(streamed=resident - manifest.sizes.weights + largest_group, resident=resident)


def prepare_encoder(projector: ModelFile, decoder: Header, config: Config, *, device: int = 0) -> PreparedEncoder:
    """`device` is the index of the model's device.

    A GPU's GEMMs take fp16 weights, so a quantized projector is first converted, once, into luce's cache.
    """
    own, index = _own_device(config, device)
    if own.hardware.backend is not Backend.cpu:
        for tensor in projector.header.tensors.values():
            require_supported(tensor, packed=True)
        projector = dequantized_projector(projector)
    # The builder names the config's model in its notice, and remembers the choice of it.
    named = replace(own, model=replace(own.model, name="the vision encoder"), choices={})
    return PreparedEncoder(
        build(generate_encoder(vision_network(projector.header), own), named),
        projector.path,
        encoder_memory(projector.header, decoder, config),
        _max_patches(projector.header, decoder, config),
        config.images.step_ms,
        own.hardware.compute_units,
        index,
    )


def _own_device(config: Config, index: int = 0) -> tuple[Config, int]:
    """Returns the config and the index of the encoder's device, given those of the model's."""
    if not config.images.device:
        return config, index
    device = other_device(config, config.images.device, "images.device")
    return with_hardware_of(config, device), device.index


def _max_patches(projector: Header, decoder: Header, config: Config) -> int:
    return image_processor(projector, decoder, config.images).max_tile_patches
