"""`luce bench swapping`: what it costs to reload a model, and to keep a second one loaded beside it."""

from collections.abc import Sequence
from statistics import median
from typing import Literal

from pydantic import BaseModel

from luce.bench.host import Host, host_for
from luce.bench.local_server import LocalServer, local_server
from luce.bench.session import model_title
from luce.bench.streaming import PROMPT
from luce.conf.schema import Config
from luce.engine.startup.loading import device_at
from luce.errors import LuceError
from luce.tables import aligned

# In each round, this many replies are timed with the second model unloaded, and as many with it loaded.
_REPLIES = 3


class SwappingResult(BaseModel, frozen=True):
    version: Literal[1] = 1
    model: str
    idle_model: str
    random_weights: bool
    host: Host
    # For each round: the TTFT of a request to the unloaded model.
    reload_seconds: list[float]
    # The device memory in use, beyond what was in use before the server started. Each is the max over the rounds.
    loaded_bytes: int
    unloaded_bytes: int
    # The median decode speed that a client sees, without and with the idle model.
    alone_tokens_per_second: float
    beside_tokens_per_second: float


def measure_swapping(config: Config, overrides: Sequence[str]) -> SwappingResult:
    """`overrides` are the command-line settings that gave `config`. The server's process is started with them."""
    if len(config.serve.models) != 1:
        raise LuceError("this benchmark needs one further model; name it, as in serve.models=qwen3.5-0.8b")
    free_at_start = device_at(config.hardware, 0).free_bytes

    def bytes_in_use() -> int:
        return free_at_start - device_at(config.hardware, 0).free_bytes

    reload_seconds, loaded, unloaded, alone, beside = [], [], [], [], []
    with local_server(overrides) as server:
        model, idle_model = (each["id"] for each in server.props["models"])
        _load_beside(server, idle_model)  # the first loads include the self-tests, and fill the page cache
        for _ in range(config.bench.rounds):
            server.post("/v1/models/unload", {})
            unloaded.append(bytes_in_use())
            first = server.complete(PROMPT, 1)
            reload_seconds.append(first.last_frame_at - first.sent_at)
            loaded.append(bytes_in_use())
            alone += _decode_speeds(server, config.bench.reply_tokens)
            _load_beside(server, idle_model)
            beside += _decode_speeds(server, config.bench.reply_tokens)
        return SwappingResult(
            model=model,
            idle_model=idle_model,
            random_weights=server.props["synthetic_weights"],
            host=host_for(config.hardware),
            reload_seconds=reload_seconds,
            loaded_bytes=max(loaded),
            unloaded_bytes=max(unloaded),
            alone_tokens_per_second=median(alone),
            beside_tokens_per_second=median(beside),
        )


def swapping_report(result: SwappingResult) -> str:
    alone, beside = result.alone_tokens_per_second, result.beside_tokens_per_second
    table = [
        ["Figure", "Value"],
        ["TTFT of the unloaded model in each round, s", " ".join(f"{each:.2f}" for each in result.reload_seconds)],
        ["Device memory while it is loaded, MiB", f"{result.loaded_bytes / 2**20:,.0f}"],
        ["Device memory after unloading, MiB", f"{result.unloaded_bytes / 2**20:,.0f}"],
        ["Decode alone, tok/s", f"{alone:,.1f}"],
        [f"Decode beside the idle {result.idle_model}, tok/s", f"{beside:,.1f}"],
        ["Cost of the idle model", f"{1 - beside / alone:.1%}"],
    ]
    return "\n".join([model_title(result.model, result.random_weights, result.host), "", *aligned(table)])


def _load_beside(server: LocalServer, idle_model: str) -> None:
    server.post("/v1/models/load", {})
    server.post("/v1/models/load", {"model": idle_model})
    if any(state != "loaded" for state in server.get("/health")["models"].values()):
        raise LuceError("the two models do not fit the device together; lower kv.context")


def _decode_speeds(server: LocalServer, reply_tokens: int) -> list[float]:
    replies = [server.complete(PROMPT, reply_tokens) for _ in range(_REPLIES)]
    return [reply_tokens / (reply.last_frame_at - reply.sent_at) for reply in replies]
