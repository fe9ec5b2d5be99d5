"""The settings of `luce serve`."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from luce.conf.schema.hardware import Amount


@dataclass
class ServeImagesConfig:
    # The max images in one request, its history included.
    max_count: PositiveInt = 256
    # A file that has more pixels is refused from its header. Pillow has a limit of its own above the max value.
    max_megapixels: Annotated[float, Field(gt=0, le=175)] = 65.0
    # Memory for the pixels of recent images, so that an image that is sent again as history is not decoded again.
    # The server and the engine's process each take up to this much.
    cache_mib: NonNegativeInt = 512
    # The pixels that the requests in flight may hold together. A further request is told to retry later.
    in_flight_mib: PositiveInt = 2048
    # The max tokens of an image that is sent with `detail: low`.
    low_detail_tokens: PositiveInt = 256
    # Whether http and https URLs are fetched, and whether they may lead to this machine or to a private network.
    fetch: bool = False
    fetch_private: bool = False
    # All the downloads of one request share these limits.
    fetch_mib: PositiveInt = 64
    fetch_seconds: Annotated[float, Field(ge=0.1, le=3600)] = 20.0


@dataclass
class ServeConfig:
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    api_key: str | None = None
    # The Host headers that are accepted, besides localhost, `host` and IP addresses. "*" accepts any.
    allowed_hosts: list[str] = field(default_factory=list)
    max_running: PositiveInt = 8
    # The max requests in the queue. A further request is refused, and told to retry later.
    max_waiting: NonNegativeInt = 256
    # The tokens of one prefill chunk while other requests are decoding.
    # A smaller chunk lowers their inter-token latency, and a larger one prefills faster.
    prefill_chunk_tokens: PositiveInt = 256
    # Clients resend every image in every turn. This holds 50 screenshots of almost 2 MiB each, as base64.
    body_mib: PositiveInt = 128
    # Memory for the token ids of recent replies, so that a reply sent back as history gets the same ids.
    # 0 turns this cache off.
    replay_mib: NonNegativeInt = 64
    heartbeat_seconds: Annotated[float, Field(ge=0.01, le=3600)] = 5.0
    # An engine that spends longer than this on one step is taken to hang, and is restarted.
    stall_seconds: Annotated[float, Field(ge=0.1, le=86400)] = 600.0
    # After SIGTERM, requests in flight have this long to finish.
    drain_seconds: Annotated[float, Field(ge=0, le=86400)] = 5.0
    # Whether each API request gets a line on standard error.
    log_requests: bool = True
    # A request is parsed, rendered and tokenized in a worker process, with this much CPU time and memory.
    prepare_seconds: Annotated[float, Field(ge=0.1, le=3600)] = 10.0
    prepare_mib: Annotated[int, Field(ge=64, le=2**20)] = 1024
    # Compiling the request's JSON schemas may take this much of that time.
    schema_seconds: Annotated[float, Field(ge=0.1, le=3600)] = 3.0
    # The requests that are prepared at once. As many again may be slow ones, which have run for over a second.
    prepare_workers: Annotated[int, Field(ge=1, le=32)] = 4
    # A client has this long to send a request's headers, and may pause for this long inside the body.
    read_seconds: Annotated[float, Field(ge=0.1, le=3600)] = 20.0
    # The origins of the web pages that may call the server, such as http://localhost:3000. "*" allows any.
    cors_origins: list[str] = field(default_factory=list)
    # Further models, each as its name or source and then its own settings: "smollm2-135m kv.context=4096 device=cpu".
    models: list[str] = field(default_factory=list)
    # The max models that are loaded on one device at once. If unset, as many as fit stay loaded.
    max_loaded: PositiveInt | None = None
    # A model that has had no request for this long is unloaded. 0 keeps it loaded.
    idle_minutes: Annotated[float, Field(ge=0, le=10**6)] = 0.0
    images: ServeImagesConfig = field(default_factory=ServeImagesConfig)


@dataclass
class PrefixCacheConfig:
    """Each budget is in units of 10^9 bytes. A budget of 0 turns that tier off."""

    # On the device, the cache borrows the KV pages and state slots that no request is using.
    # If unset, it may borrow all of them.
    device_gb: Amount | None = None
    ram_gb: Amount = 4.0
    disk_gb: Amount = 10.0
    # A shorter prefix is not cached, and snapshots of the recurrent state are at least this far apart.
    min_tokens: PositiveInt = 32
    # The cache is written to disk after the engine has been idle for `idle_seconds`.
    # At a shutdown it is written for at most `shutdown_seconds`, and whatever is left of `serve.drain_seconds`.
    idle_seconds: Annotated[float, Field(ge=0, le=86400)] = 10.0
    shutdown_seconds: Annotated[float, Field(ge=0, le=86400)] = 3.0
    log_misses: bool = True
    # When a model is unloaded, the cache is written for at most this long.
    unload_seconds: Annotated[float, Field(ge=0, le=86400)] = 30.0

    @property
    def is_off(self) -> bool:
        return self.device_gb == self.ram_gb == 0
