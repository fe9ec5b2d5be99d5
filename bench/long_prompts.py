"""`luce bench long-prompts`: the time to first token (TTFT), inter-token latency and peak GPU memory, through HTTP."""

import random
import threading
from collections.abc import Sequence
from string import ascii_lowercase
from types import TracebackType
from typing import Literal, Self

from pydantic import BaseModel

from luce.bench.host import Host, device_for, host_for
from luce.bench.local_server import LocalServer, local_server
from luce.bench.report import optional
from luce.bench.session import model_title
from luce.build.checks import require_working
from luce.conf.schema import Config
from luce.conf.schema.hardware import HardwareConfig
from luce.models.text.tokenizer import Tokenizer
from luce.pipeline import fetch_weights
from luce.serve.chat.conversation import Json
from luce.tables import aligned

WARM_UP_TOKENS = 3000
POLL_SECONDS = 0.05
# The entries of the server's memory plan that are bytes of device memory.
_PLANNED_PARTS = ("weights", "drafter", "scorer", "encoder", "kv", "state", "scratch", "driver")


class LongPrompt(BaseModel, frozen=True):
    prompt_tokens: int
    # Fewer than `prompt_tokens` if PFlash compressed the prompt.
    prefilled_tokens: int
    # At the client.
    first_token_seconds: float
    # The mean over the tokens after the first, at the server.
    inter_token_ms: float
    # The peak so far. It is None for a device that shares the host's memory.
    peak_bytes: int | None


class LongPromptsResult(BaseModel, frozen=True):
    version: Literal[1] = 1
    model: str
    random_weights: bool
    host: Host
    planned_bytes: int
    prompts: list[LongPrompt]


class PeakMemory:
    """Polls the driver for the largest drop in the GPU's free memory, so other programs' allocations count too."""

    def __init__(self, hardware: HardwareConfig) -> None:
        self._hardware = hardware
        self._initial_free = self._min_free = self._free_bytes()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._stopped.set()
        self._thread.join()

    @property
    def bytes(self) -> int | None:
        return self._initial_free - self._min_free if self._initial_free else None

    def _poll(self) -> None:
        while self._initial_free and not self._stopped.wait(POLL_SECONDS):
            self._min_free = min(self._min_free, self._free_bytes())

    def _free_bytes(self) -> int:
        device = device_for(self._hardware)
        return device.free_bytes if device and not device.unified_memory else 0


def measure_long_prompts(config: Config, overrides: Sequence[str]) -> LongPromptsResult:
    """`overrides` are the command-line settings that gave `config`. The server's process is started with them."""
    settings = config.bench.long_prompts
    require_working(config)
    tokenizer = Tokenizer(fetch_weights(config).header)
    rng = random.Random(0)
    with PeakMemory(config.hardware) as peak, local_server(overrides) as server:
        server.complete(_random_prompt(tokenizer, min(WARM_UP_TOKENS, *settings.tokens), rng), settings.reply_tokens)
        prompts = [
            _time(server, _random_prompt(tokenizer, tokens, rng), settings.reply_tokens, peak)
            for tokens in settings.tokens
        ]
    return LongPromptsResult(
        model=config.model.name,
        random_weights=server.props["synthetic_weights"],
        host=host_for(config.hardware),
        planned_bytes=_planned_bytes(server.props["memory"]),
        prompts=prompts,
    )


def long_prompts_report(result: LongPromptsResult) -> str:
    table = [["Prompt tokens", "Prefilled", "TTFT, s", "Inter-token, ms", "Peak, GB"]]
    for each in result.prompts:
        counts = [f"{each.prompt_tokens:,}", f"{each.prefilled_tokens:,}"]
        times = [f"{each.first_token_seconds:.2f}", f"{each.inter_token_ms:.2f}"]
        table.append([*counts, *times, optional((each.peak_bytes or 0) / 1e9, ".2f")])
    title = model_title(result.model, result.random_weights, result.host)
    return "\n".join([f"{title}, {result.planned_bytes / 1e9:.2f} GB planned", "", *aligned(table)])


def _planned_bytes(plan: Json) -> int:
    experts: int = sum(int(size) * count for size, count in plan["expert_slots"]["device"].items())
    return experts + sum(int(plan[part]) for part in _PLANNED_PARTS)


def _random_prompt(tokenizer: Tokenizer, tokens: int, rng: random.Random) -> str:
    """Returns random three-letter words, so that no two prompts share a prefix. PFlash needs text, not token ids."""
    text = "".join(" " + "".join(rng.choices(ascii_lowercase, k=3)) for _ in range(tokens))
    return tokenizer.decode(tokenizer.encode(text)[:tokens])


def _time(server: LocalServer, prompt: str, reply_tokens: int, peak: PeakMemory) -> LongPrompt:
    reply = server.complete(prompt, reply_tokens)
    return LongPrompt(
        prompt_tokens=sum(reply.timings[count] for count in ("prompt_n", "cache_n", "dropped_n")),
        prefilled_tokens=reply.timings["prompt_n"],
        first_token_seconds=reply.first_frame_at - reply.sent_at,
        inter_token_ms=reply.timings["predicted_ms"] / (reply_tokens - 1),
        peak_bytes=peak.bytes,
    )
