"""Access control: the API key, and the defences against cross-site requests and DNS rebinding.

Any web page that the user opens can send requests to a loopback port, and with DNS rebinding it can read the responses.
So a request's Host must be one of this server's names, and its Origin must be its own or in `serve.cors_origins`.
"""

import hmac
import ipaddress
from urllib.parse import urlsplit

from fastapi import Request

from luce.conf.schema.serve import ServeConfig
from luce.serve.http.cors import is_cors_origin
from luce.serve.http.errors import ApiError


def require_own_site(request: Request, settings: ServeConfig) -> None:
    allowed = {name.lower() for name in settings.allowed_hosts}
    host, origin = request.headers.get("host"), request.headers.get("origin")
    if host is not None:  # every browser sends one
        name = _host_name(f"//{host}")
        if not (_is_address(name) or name in ("localhost", settings.host.lower()) or allowed & {name, "*"}):
            message = f"the host {host[:80]!r} is not this server's; add its name to serve.allowed_hosts"
            raise ApiError(message, status=403, code="foreign_host")
    is_own = origin is None or origin.partition("://")[2] == host or _host_name(origin) in allowed
    if origin is not None and not is_own and not is_cors_origin(origin, settings):
        message = f"a page at {origin[:80]!r} may not use this server; add that origin to serve.cors_origins"
        raise ApiError(message, status=403, code="foreign_origin")


def require_key(request: Request, key: str) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    candidates = [token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    if not any(hmac.compare_digest(text.encode("latin-1"), key.encode()) for text in candidates):
        raise ApiError(
            "the API key is missing or wrong; send serve.api_key as `Authorization: Bearer KEY`",
            status=401,
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )


def _host_name(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    """An IP address is a safe Host, because DNS rebinding needs a name."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
