"""`luce bench images`: an image's time to first token (TTFT), and how long images stall another user, through HTTP."""

import base64
import io
import random
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import deepcopy
from itertools import count, islice, pairwise
from math import isqrt
from statistics import median
from string import ascii_lowercase
from time import perf_counter
from typing import Literal

from PIL import Image, ImageDraw
from pydantic import BaseModel

from luce.bench.host import Host, host_for
from luce.bench.local_server import LocalServer, local_server
from luce.bench.mtmd import time_first_token
from luce.bench.session import model_title
from luce.build.checks import require_working
from luce.conf.schema import Config
from luce.engine.scheduling.priority import SHORT_REPLY_TOKENS
from luce.errors import LuceError
from luce.models.sources.projectors import SYNTHETIC, fetch_projector
from luce.models.text.tokenizer import Tokenizer
from luce.models.vision import image_processor
from luce.models.vision.processor import ImageProcessor
from luce.pipeline import fetch_weights
from luce.progress import notice
from luce.serve.chat.conversation import Json
from luce.tables import aligned

QUESTION = "What does this show?"
_LINE_PIXELS, _CHARACTER_PIXELS = 24, 8


class FirstToken(BaseModel, frozen=True):
    """The medians over the rounds, for an image on an idle server."""

    image_tokens: int
    prompt_tokens: int
    # From sending a PNG until the reply arrives.
    client_ms: float
    # Encoding the pixels and prefilling the prompt, which is also what llama.cpp is timed on.
    engine_ms: float
    # The client's time for the server's first image, which loads the encoder.
    cold_ms: float
    llama_cpp_ms: float | None = None


class Burst(BaseModel, frozen=True):
    """One round in which several images arrive at once, while another user's reply is streamed."""

    # Until the last of the images has its first token.
    seconds: float
    # The gaps between the other user's frames: the median before the images, and then during them.
    idle_gap_ms: float
    median_gap_ms: float
    max_gap_ms: float


class ImagesResult(BaseModel, frozen=True):
    version: Literal[1] = 1
    model: str
    random_weights: bool
    host: Host
    # Whether the encoder's weights go to the device again for each image.
    streams_encoder: bool
    first_token: FirstToken
    burst_images: int
    burst_image_tokens: int
    bursts: list[Burst]


class Screenshots:
    """Square pages of text, of at most `tokens` tokens if the model keeps an image's size. No two are alike."""

    def __init__(self, processor: ImageProcessor, tokens: int) -> None:
        side, rng = isqrt(tokens) * processor.token_pixels, random.Random(tokens)
        self.size = side, side
        self.tokens = sum(tile.tokens for tile in processor.layout(side, side).tiles)
        self._page, self._numbers = Image.new("RGB", self.size, "white"), count()
        for top in range(0, side, _LINE_PIXELS):
            line = "".join(rng.choices(ascii_lowercase + 5 * " ", k=side // _CHARACTER_PIXELS))
            ImageDraw.Draw(self._page).text((0, top), line, "black", font_size=16)

    def next_request(self) -> Json:
        page, file = self._page.copy(), io.BytesIO()
        # A model that cuts the page into tiles must find every one of them changed.
        color = tuple(random.Random(f"{self.size} {next(self._numbers)}").randbytes(3))
        for left in range(0, page.width, 4 * _LINE_PIXELS):
            page.paste(color, (left, 0, left + _CHARACTER_PIXELS, page.height))
        page.save(file, "PNG", compress_level=1)
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
        return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}


def measure_images(config: Config, overrides: Sequence[str]) -> ImagesResult:
    """`overrides` are the command-line settings that gave `config`. The server's process is started with them."""
    settings, rounds = config.bench.images, config.bench.rounds
    config, overrides = _with_defaults(config, overrides)
    require_working(config)
    weights = fetch_weights(config)
    projector = fetch_projector(config.model, weights.header)
    processor = image_processor(projector.header, weights.header, config.images)
    lone, large = Screenshots(processor, settings.tokens), Screenshots(processor, settings.burst_tokens)
    letter = Tokenizer(weights.header).encode("a")[-1]
    with local_server(overrides) as server:
        if not server.props["modalities"]["vision"]:
            raise LuceError("the benchmark's server takes no images; the lines above say why")
        first_token = _time_first_token(server, lone, rounds)
        bursts = [
            _time_burst(server, [large.next_request() for _ in range(settings.burst)], letter) for _ in range(rounds)
        ]
    result = ImagesResult(
        model=config.model.name,
        random_weights=server.props["synthetic_weights"],
        host=host_for(config.hardware),
        streams_encoder=bool(server.props["memory"]["streamed_encoder"]),
        first_token=first_token,
        burst_images=settings.burst,
        burst_image_tokens=large.tokens,
        bursts=bursts,
    )
    if not config.bench.llama_cpp:
        return result
    text_tokens = first_token.prompt_tokens - lone.tokens
    try:
        peer = time_first_token(
            config, weights.path, projector.path, size=lone.size, text_tokens=text_tokens, repeats=rounds
        )
    except LuceError as error:
        notice(f"Leaving llama.cpp out: {error}.")
        return result
    if peer.image_tokens != lone.tokens:
        notice(f"llama.cpp gives the image {peer.image_tokens} tokens, and luce gives it {lone.tokens}.")
    first_token = first_token.model_copy(update={"llama_cpp_ms": median(peer.first_token_ms)})
    return result.model_copy(update={"first_token": first_token})


def images_report(result: ImagesResult) -> str:
    first = result.first_token
    times = {
        "through HTTP": first.client_ms,
        "in the engine": first.engine_ms,
        "llama.cpp's engine": first.llama_cpp_ms,
        "the first image, through HTTP": first.cold_ms,
    }
    bursts = [["Round", "Seconds", "Gap before, ms", "Median gap, ms", "Max gap, ms"]]
    for number, each in enumerate(result.bursts, 1):
        gaps = (each.idle_gap_ms, each.median_gap_ms, each.max_gap_ms)
        bursts.append([str(number), f"{each.seconds:.2f}", *(f"{gap:.1f}" for gap in gaps)])
    streamed = ", with a streamed encoder" if result.streams_encoder else ""
    return "\n".join(
        [
            model_title(result.model, result.random_weights, result.host) + streamed,
            "",
            f"One image of {first.image_tokens:,} tokens, in a prompt of {first.prompt_tokens:,}",
            *aligned([["Timed", "TTFT, ms"], *([name, f"{ms:.1f}"] for name, ms in times.items() if ms)]),
            "",
            f"Another user's stream, during {result.burst_images} images of {result.burst_image_tokens:,} tokens",
            *aligned(bursts),
        ]
    )


def _with_defaults(config: Config, overrides: Sequence[str]) -> tuple[Config, list[str]]:
    """Adds the settings that the benchmark needs and that the user has left unset, for this process and the server."""
    config, settings, added = deepcopy(config), config.bench.images, []
    if not config.images.max_tokens:
        config.images.max_tokens = max(settings.tokens, settings.burst_tokens)
        added.append(f"images.max_tokens={config.images.max_tokens}")
    if config.model.synthetic and not config.model.projector:
        config.model.projector = SYNTHETIC
        added.append(f"model.projector={SYNTHETIC}")
    return config, [*overrides, *added]


def _time_first_token(server: LocalServer, screenshots: Screenshots, rounds: int) -> FirstToken:
    client_ms, replies = [], []
    for body in [screenshots.next_request() for _ in range(1 + rounds)]:
        sent_at = perf_counter()
        replies.append(server.post("/v1/chat/completions", body))
        client_ms.append(1e3 * (perf_counter() - sent_at))
    return FirstToken(
        image_tokens=screenshots.tokens,
        prompt_tokens=replies[0]["usage"]["prompt_tokens"],
        client_ms=median(client_ms[1:]),
        engine_ms=median(reply["timings"]["prompt_ms"] for reply in replies[1:]),
        cold_ms=client_ms[0],
    )


def _time_burst(server: LocalServer, bodies: list[Json], letter: int) -> Burst:
    """The other user's reply repeats `letter`, since the server holds back a token that is not whole UTF-8."""
    with closing(server.frame_times([letter], {letter: 100})) as frames, ThreadPoolExecutor(1 + len(bodies)) as pool:
        # While a reply is still short it overtakes any prefill, which would flatter the gaps.
        before = list(islice(frames, SHORT_REPLY_TOKENS + 1))
        is_over = threading.Event()
        during = pool.submit(_until, is_over, frames)
        began = perf_counter()
        try:
            list(pool.map(server.post, ["/v1/chat/completions"] * len(bodies), bodies))
        finally:
            is_over.set()
        seconds, gaps = perf_counter() - began, _gaps_ms([before[-1], *during.result()])
    return Burst(
        seconds=seconds, idle_gap_ms=median(_gaps_ms(before)), median_gap_ms=median(gaps), max_gap_ms=max(gaps)
    )


def _until(is_over: threading.Event, frames: Iterator[float]) -> list[float]:
    times = []
    for arrival in frames:
        times.append(arrival)
        if is_over.is_set():
            return times
    raise LuceError("the streamed reply filled the context before the images were done; raise kv.context")


def _gaps_ms(times: Sequence[float]) -> list[float]:
    return [1e3 * (later - earlier) for earlier, later in pairwise(times)]
