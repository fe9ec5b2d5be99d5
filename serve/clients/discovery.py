"""Each running server writes its address to a file, where other commands find it. The file never holds the API key."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, ValidationError

from luce.conf.schema import Config
from luce.progress import notice, notice_once
from luce.serve.chat.capabilities import TemplateCapabilities
from luce.serve.pool.names import name_key
from luce.storage import home, replacing


class Endpoint(BaseModel, frozen=True):
    host: str
    port: int
    model: str
    context: int
    max_tokens: int
    needs_key: bool
    # What the chat template supports. Each is None if it is not known.
    tool_calls: bool | None = None
    reasoning: bool | None = None
    # The server's other models.
    others: tuple["Endpoint", ...] = ()
    images: bool = False

    @property
    def all_models(self) -> list["Endpoint"]:
        return [self, *self.others]

    def with_first(self, name: str) -> "Endpoint | None":
        """Returns this server with the named model in the default's place, or None if it has no such model."""
        models = [each.model_copy(update={"others": ()}) for each in self.all_models]
        chosen = next((each for each in models if name_key(each.model) == name_key(name)), None)
        return chosen and chosen.model_copy(update={"others": tuple(each for each in models if each is not chosen)})

    @property
    def url(self) -> str:
        """Returns the URL for a client on this machine."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return url_of(host, self.port)


class _Record(BaseModel):
    version: Literal[1] = 1
    # The start time identifies the process, because a killed server leaves its file behind and process ids are reused.
    process: int
    started: float
    endpoint: Endpoint


def endpoint_of(
    config: Config,
    host: str,
    port: int,
    context: int,
    template: TemplateCapabilities | None = None,
    *,
    images: bool = False,
) -> Endpoint:
    return Endpoint(
        host=host,
        port=port,
        model=config.model.name,
        context=context,
        max_tokens=config.generate.max_tokens,
        needs_key=bool(config.serve.api_key),
        tool_calls=template.call_format is not None if template else None,
        reasoning=template.supports_reasoning if template else None,
        images=images,
    )


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def record(endpoint: Endpoint, *others: Endpoint) -> None:
    endpoint = endpoint.model_copy(update={"others": others}) if others else endpoint
    process = psutil.Process()
    entry = _Record(process=process.pid, started=process.create_time(), endpoint=endpoint)
    try:
        with replacing(_own_path()) as temporary:
            temporary.write_text(entry.model_dump_json(), encoding="utf-8")
    except OSError as error:
        notice_once(f"`luce connect` will not find this server: {error}")


def forget() -> None:
    with suppress(OSError):
        _own_path().unlink()


def running() -> list[Endpoint]:
    """Returns the endpoints of the running servers, the newest first."""
    entries = []
    for path in _own_path().parent.glob("*.json"):
        with suppress(OSError, ValidationError, psutil.Error):
            entry = _Record.model_validate_json(path.read_bytes())
            # A process's reported start time shifts when the system clock is adjusted.
            if abs(psutil.Process(entry.process).create_time() - entry.started) < 2:
                entries.append(entry)
    return [entry.endpoint for entry in sorted(entries, key=lambda entry: -entry.started)]


def newest(port: str | None = None, model: str | None = None) -> Endpoint | None:
    """Finds a running server, on `port` and with `model` if they are given. That model comes first in the result."""
    on_port = [server for server in running() if port in (None, str(server.port))]
    servers = on_port if model is None else [found for server in on_port if (found := server.with_first(model))]
    if len(servers) > 1:
        notice(f"Servers run on ports {', '.join(str(server.port) for server in servers)}; choose with serve.port.")
    return servers[0] if servers else None


def _own_path() -> Path:
    return home() / "servers" / f"{psutil.Process().pid}.json"
