"""Lists, loads and unloads the models of a running server, for `luce models`."""

import os

import httpx

from luce.errors import LuceError
from luce.serve.chat.conversation import Json
from luce.serve.clients.connect import KEY_VARIABLE
from luce.serve.clients.discovery import Endpoint

_CONNECT_SECONDS = 5


def list_models(server: Endpoint) -> list[Json]:
    models: list[Json] = _call(server, "GET", "/v1/models")["data"]
    return models


def load_model(server: Endpoint, name: str | None) -> None:
    """None stands for the default model."""
    _call(server, "POST", "/v1/models/load", {"model": name})


def unload_model(server: Endpoint, name: str | None) -> None:
    """None stands for every model."""
    _call(server, "POST", "/v1/models/unload", {"model": name})


def _call(server: Endpoint, method: str, path: str, body: Json | None = None) -> Json:
    headers = {b"x-api-key": os.fsencode(os.environ.get(KEY_VARIABLE, ""))} if server.needs_key else {}
    # There is no read timeout, because a load or an unload waits for the running requests.
    timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)
    try:
        response = httpx.request(
            method, server.url + path, json=body, headers=headers, timeout=timeout, trust_env=False
        )
    except httpx.HTTPError as error:
        raise LuceError(f"the server at {server.url} does not answer ({error}); see its log") from error
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise LuceError(f"the server at {server.url} needs its key; set {KEY_VARIABLE} to serve.api_key")
    reply: Json = response.json()
    if not response.is_success:
        raise LuceError(reply["error"]["message"])
    return reply
