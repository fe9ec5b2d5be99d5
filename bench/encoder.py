"""`luce bench encoder`: the time of a vision encoder alone, from pixels on the host to embeddings on the host."""

from contextlib import closing
from itertools import pairwise
from math import isqrt
from statistics import median
from time import perf_counter
from typing import Literal

import numpy as np
from pydantic import BaseModel

from luce.bench.host import Host, host_for
from luce.bench.session import model_title
from luce.build.checks import require_working
from luce.conf.schema import Config
from luce.engine.images.encoder import VisionEncoder
from luce.engine.images.encoder_build import MIB, PreparedEncoder, prepare_encoder
from luce.engine.startup.self_test.encoder import require_encoder_self_test
from luce.models.ops.vision import CHANNELS
from luce.models.sources.projectors import SYNTHETIC, fetch_projector, synthetic_projector
from luce.models.sources.resolve import fetch, header_for
from luce.models.vision import image_processor
from luce.models.vision.processor import Pixels
from luce.tables import aligned


class EncoderTimes(BaseModel, frozen=True):
    # The median over the rounds, after one that warms up.
    milliseconds: float
    # The longest time for which another request would have waited.
    max_step_ms: float
    planned_bytes: int


class EncoderResult(BaseModel, frozen=True):
    version: Literal[1] = 1
    model: str
    random_weights: bool
    host: Host
    patches: int
    resident: EncoderTimes
    streamed: EncoderTimes


def measure_encoder(config: Config) -> EncoderResult:
    """Times the largest square tile that `images.max_tokens` allows. It never loads the decoder."""
    require_working(config)
    model = config.model
    if is_random := model.projector == SYNTHETIC or (model.synthetic and not model.projector):
        decoder, projector = header_for(model), synthetic_projector(model)
    else:
        decoder = fetch(model).header
        projector = fetch_projector(model, decoder)
    processor = image_processor(projector.header, decoder, config.images)
    prepared = prepare_encoder(projector, decoder, config)
    require_encoder_self_test(prepared)
    side = isqrt(processor.max_tile_tokens) * processor.token_pixels
    pixels = np.random.default_rng(0).integers(256, size=(side, side, CHANNELS), dtype=np.uint8)
    return EncoderResult(
        model=model.name,
        random_weights=is_random,
        host=host_for(config.hardware),
        patches=(side // processor.patch_size) ** 2,
        resident=_time(prepared, pixels, config.bench.rounds, resident=True),
        streamed=_time(prepared, pixels, config.bench.rounds, resident=False),
    )


def encoder_report(result: EncoderResult) -> str:
    rows = [["Weights", "Time, ms", "Longest step, ms", "Planned memory, MiB"]]
    for name, each in {"resident": result.resident, "streamed": result.streamed}.items():
        rows.append([name, f"{each.milliseconds:.1f}", f"{each.max_step_ms:.1f}", f"{each.planned_bytes / MIB:,.0f}"])
    title = model_title(result.model, result.random_weights, result.host)
    return "\n".join([title, "", f"The vision encoder, on {result.patches:,} patches", *aligned(rows)])


def _time(prepared: PreparedEncoder, pixels: Pixels, rounds: int, *, resident: bool) -> EncoderTimes:
    with closing(VisionEncoder(prepared, resident=resident)) as encoder:
        steps = [_step_milliseconds(encoder, pixels) for _ in range(1 + rounds)][1:]
    return EncoderTimes(
        milliseconds=median(map(sum, steps)),
        max_step_ms=max(map(max, steps)),
        planned_bytes=prepared.memory.resident if resident else prepared.memory.streamed,
    )


def _step_milliseconds(encoder: VisionEncoder, pixels: Pixels) -> list[float]:
    moments = [perf_counter(), *(perf_counter() for _ in encoder.encode_pixels(pixels)), perf_counter()]
    return [1e3 * (end - start) for start, end in pairwise(moments)]
