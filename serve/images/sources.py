"""Reads an image's source as clients write it: a data URL, bare base64, or a remote URL. A path is never opened."""

import binascii
import re
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from luce.errors import LuceError

_REMOTE = re.compile(r"\s*https?://", re.IGNORECASE)
_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
# Base64 has no dot, colon or backslash. It starts with a slash only for a JPEG.
_PATH = re.compile(r"\s*(?:/(?!9j/)|~|[^\n]{0,1024}[.:\\])")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class ImageSource:
    """`text` is empty if the request's part holds no image, as when it names an uploaded file."""

    text: str
    is_low_detail: bool = False

    @property
    def is_remote(self) -> bool:
        return bool(_REMOTE.match(self.text))

    def file(self) -> bytes:
        """Returns the bytes of a source that is not remote."""
        if not self.text:
            raise LuceError("the image is missing, and luce stores no uploaded files; send it as base64")
        header = _DATA_URL.match(self.text)
        if not header and _PATH.match(self.text):
            raise LuceError("luce never reads a local path; send the image as base64, or in a data URL")
        payload = self.text[header.end() if header else 0 :].encode()
        if b"%" in payload:
            payload = unquote_to_bytes(payload)
        if header and "base64" not in header[1].lower():
            return payload
        payload = payload.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        try:
            return binascii.a2b_base64(payload + b"=" * (-len(payload) % 4), strict_mode=True)
        except binascii.Error as error:
            raise LuceError("the image's base64 is truncated or invalid; encode the whole file") from error
