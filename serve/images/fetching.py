"""Downloads an image from a client's URL, which must not become a way into the server's own network (SSRF)."""

import asyncio
import ipaddress
import socket
import time
from http import HTTPStatus
from importlib.metadata import version

import httpx

from luce.conf.schema.serve import ServeImagesConfig
from luce.errors import LuceError

MAX_REDIRECTS = 3
# These IPv6 addresses hold an IPv4 address in their last 32 bits: mapped, compatible, and NAT64's.
_EMBEDDING_IPV4 = tuple(map(ipaddress.ip_network, ("::ffff:0:0/96", "::/96", "64:ff9b::/96")))


def is_public(address: str) -> bool:
    """Loopback, private, link-local, shared, reserved and multicast addresses are not public."""
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        if any(parsed in network for network in _EMBEDDING_IPV4):
            return is_public(str(ipaddress.IPv4Address(parsed.packed[-4:])))
        if parsed.sixtofour or parsed.teredo or parsed.is_site_local:
            return False
    return parsed.is_global and not (parsed.is_multicast or parsed.is_reserved)


class Fetcher:
    """Fetches the images of one request, which share `fetch_seconds` and `fetch_mib`."""

    def __init__(self, settings: ServeImagesConfig) -> None:
        self._settings = settings
        self._seconds_left, self._bytes_left = settings.fetch_seconds, settings.fetch_mib * 2**20

    def fetch(self, url: str) -> bytes:
        settings, started = self._settings, time.monotonic()
        if not settings.fetch:
            raise LuceError("luce fetches no URL unless serve.images.fetch=true; send the image as base64")
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            return asyncio.run(asyncio.wait_for(self._follow_redirects(httpx.URL(url)), self._seconds_left))
        except TimeoutError as error:
            limit = f"serve.images.fetch_seconds={settings.fetch_seconds:g}"
            raise LuceError(f"fetching the request's images took over {limit}; send them as base64") from error
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
            cause = ascii(str(error)[:200] or type(error).__name__)[1:-1]
            raise LuceError(f"the image could not be fetched ({cause}); check the URL") from error
        finally:
            self._seconds_left -= time.monotonic() - started

    async def _follow_redirects(self, url: httpx.URL) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            *preferred, last = self._addresses_of(url)
            for address in (*preferred, last):
                try:
                    answer = await self._get(url, address)
                    break
                except httpx.ConnectError:
                    if address == last:
                        raise
            if isinstance(answer, bytes):
                return answer
            url = answer
        raise LuceError(f"the image's URL redirects more than {MAX_REDIRECTS} times; give its final URL")

    def _addresses_of(self, url: httpx.URL) -> list[str]:
        if url.scheme not in ("http", "https") or not url.host:
            raise LuceError("the image's URL, or a redirect from it, is not an http or https URL")
        found = socket.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
        addresses = list(dict.fromkeys(str(address[0]) for *_, address in found))
        if not self._settings.fetch_private and not all(map(is_public, addresses)):
            raise LuceError("the image's URL leads to a private address; allow that with serve.images.fetch_private")
        return addresses

    async def _get(self, url: httpx.URL, address: str) -> bytes | httpx.URL:
        """Returns the file, or the URL of a redirect.

        The connection goes to the address that was checked, through no proxy, since a second lookup could differ.
        """
        headers = {"Host": url.netloc.decode(), "Accept-Encoding": "identity", "User-Agent": f"luce/{version('luce')}"}
        pinned, tls_name = url.copy_with(host=address), {"sni_hostname": url.raw_host.decode()}
        # Loading the certificates takes tens of milliseconds, which plain HTTP need not pay.
        transport = httpx.AsyncHTTPTransport(verify=url.scheme == "https")
        async with (
            httpx.AsyncClient(transport=transport, trust_env=False, timeout=None) as client,
            client.stream("GET", pinned, headers=headers, extensions=tls_name) as response,
        ):
            if response.has_redirect_location:
                return url.join(response.headers["location"])
            if response.status_code != HTTPStatus.OK:
                raise LuceError(f"the image's URL answered with status {response.status_code}; check the URL")
            data = bytearray()
            async for chunk in response.aiter_raw():  # a compressed body is not inflated
                data += chunk
                self._bytes_left -= len(chunk)
                if self._bytes_left < 0:
                    limit = f"serve.images.fetch_mib={self._settings.fetch_mib}"
                    raise LuceError(f"the images that the request fetches are over {limit}; send smaller ones")
            return bytes(data)
