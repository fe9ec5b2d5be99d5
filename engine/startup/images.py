"""Prepares a model for images, and decides where its vision encoder's memory comes from.

The model's memory is planned as if it had no encoder, so images never shorten the context.
The encoder stays on the device only if it fits in what that plan leaves over, beside the headroom.
Otherwise it borrows the headroom during each image, and streams its weights through it a layer at a time.
Where even that does not fit, it runs on the CPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NoReturn

from luce.codegen.plan import PAGE_TOKENS, ceil_div
from luce.conf.detect.device import GIB
from luce.conf.other_device import other_device
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.engine.images.encoder import VisionEncoder
from luce.engine.images.encoder_build import EncoderMemory, encoder_memory, prepare_encoder
from luce.engine.images.inputs import Image
from luce.engine.runtime.runner import Runner
from luce.engine.scheduling.encodings import ImageEncoder
from luce.engine.startup.loading import Prepared
from luce.engine.startup.memory import MemoryPlan
from luce.engine.startup.self_test.encoder import require_encoder_self_test
from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.models.sources.projector_files import NoProjector
from luce.models.sources.projectors import fetch_projector, projector_header
from luce.models.vision import image_processor
from luce.progress import notice, notice_once


class ImageSetup:
    """The steps that add images to a model, which come before and after its memory is planned.

    A projector that luce has found by itself must not keep the model from serving text.
    So unless a setting asks for images, a step that fails only turns them off.
    """

    def __init__(self, config: Config, decoder: Header, *, fetch: bool = True) -> None:
        """Without `fetch` it reads only the projector's header, which is enough for planning."""
        self._decoder, self._is_required = decoder, bool(config.model.projector or config.images.device)
        self._file: ModelFile | None = None
        self._projector: Header | None = None
        self._cause = ""
        # The config for which to plan the model's memory.
        self.config = config
        with self._or_text_only():
            self._file = fetch_projector(config.model, decoder) if fetch else None
            self._projector = self._file.header if self._file else projector_header(config.model)
            self.config = self._with_room_for_an_image(config)

    def add_to_plan(self, plan: MemoryPlan, config: Config) -> MemoryPlan:
        """`plan` is the model's own, and `config` is resolved."""
        with self._or_text_only():
            if self._projector and not (config := self._with_device(self._projector, config, plan)).images.device:
                return _with_encoder(plan, encoder_memory(self._projector, self._decoder, config))
        return plan

    def add_to(self, prepared: Prepared, plan: MemoryPlan) -> Prepared:
        """Builds the encoder. `plan` is the model's own."""
        with self._or_text_only():
            if self._file and self._projector:
                config = self._with_device(self._projector, prepared.config, plan)
                encoder = prepare_encoder(self._file, self._decoder, config, device=prepared.device)
                processor = image_processor(self._projector, self._decoder, config.images)
                return replace(prepared, config=config, encoder=encoder, image_processor=processor)
        return replace(prepared, no_images=self._cause)

    def _with_room_for_an_image(self, config: Config) -> Config:
        """Raises `batch.tokens` for a model whose image must be in one pass, whatever a profile has tuned it to."""
        processor = self._projector and image_processor(self._projector, self._decoder, config.images)
        if not processor or not processor.bidirectional or processor.max_tile_tokens <= config.batch.tokens:
            return config
        tokens = ceil_div(processor.max_tile_tokens, PAGE_TOKENS) * PAGE_TOKENS
        notice_once(f"Using batch.tokens={tokens}, because this model prefills each image in one pass.")
        return replace(config, batch=replace(config.batch, tokens=tokens))

    def _with_device(self, projector: Header, config: Config, plan: MemoryPlan) -> Config:
        """Moves the encoder to the CPU if the plan leaves no room even to stream it."""
        if config.images.device or config.hardware.backend is Backend.cpu or plan.capacity is None or plan.problem:
            return config
        needed, spare = encoder_memory(projector, self._decoder, config).streamed, plan.capacity - plan.total
        if needed <= spare:
            return config
        cause = f"it needs {needed / GIB:.2f} GiB of the GPU, where {spare / GIB:.2f} GiB is left"
        notice_once(f"The vision encoder runs on the CPU, because {cause}. Lower kv.context or images.max_tokens.")
        return replace(config, images=replace(config.images, device="cpu"))

    @contextmanager
    def _or_text_only(self) -> Iterator[None]:
        try:
            yield
        except LuceError as error:
            if not isinstance(error, NoProjector):
                if self._is_required:
                    raise
                notice(f"Images are off: {error}.")
            self._projector, self._cause = None, str(error)


@dataclass(frozen=True)
class _FaultyEncoder:
    """Stands in for an encoder that failed its self-test, so that the model still serves text."""

    cause: str

    def encode(self, image: Image) -> NoReturn:
        raise LuceError(self.cause)


def plan_with_encoder(prepared: Prepared, plan: MemoryPlan) -> MemoryPlan:
    """Adds the encoder to the model's own plan, if the two share a device."""
    if not prepared.encoder or prepared.config.images.device:
        return plan
    return _with_encoder(plan, prepared.encoder.memory)


def open_encoder(runner: Runner, prepared: Prepared, plan: MemoryPlan) -> ImageEncoder | None:
    """Returns None for a model that takes no images. The runner closes the encoder. `plan` is the model's own."""
    if not prepared.encoder:
        return None
    try:
        require_encoder_self_test(prepared.encoder)
    except LuceError as error:
        notice(f"Requests with images will fail: {error}.")
        return _FaultyEncoder(str(error))
    if device := prepared.config.images.device:
        free_bytes = other_device(prepared.config, device, "images.device").require_present().free_bytes
        is_resident = prepared.encoder.memory.resident <= free_bytes
    else:
        is_resident = bool(plan_with_encoder(prepared, plan).encoder)
    encoder = VisionEncoder(prepared.encoder, resident=is_resident)
    runner.exit_stack.callback(encoder.close)
    return encoder


def _with_encoder(plan: MemoryPlan, memory: EncoderMemory) -> MemoryPlan:
    if plan.capacity is None or plan.total + memory.resident + plan.headroom <= plan.capacity:
        return replace(plan, encoder=memory.resident)
    return replace(plan, streamed_encoder=memory.streamed)
