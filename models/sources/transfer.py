"""Reads a hub file by HTTP range requests: its first bytes alone, or all of it in a download that resumes.

The hub's client deletes a partial file when it is interrupted, so luce fills the client's cache with weights itself.
"""

import hashlib
import re
import shutil
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote, unquote

from filelock import FileLock
from huggingface_hub import constants, errors, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from luce.errors import LuceError
from luce.progress import bar, notice

# A command that can do without the hub waits no longer than this for it.
LOOKUP_SECONDS = 10
# These are the pauses before each further attempt. An attempt that receives any bytes starts the count again.
RETRY_SECONDS = (0, 1, 2, 4, 8, 15)
_PARTIAL_NAME = re.compile(r"[0-9a-f]{16}\.(?P<name>.+)\.incomplete")
_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class RemoteFile:
    """`etag` is the SHA-256 of a large file, and the name of its blob in the cache."""

    repo: str
    name: str
    commit: str
    etag: str
    size: int

    @classmethod
    def find(cls, repo: str, name: str, revision: str | None) -> "RemoteFile":
        found = get_hf_file_metadata(hf_hub_url(repo, name, revision=revision), timeout=LOOKUP_SECONDS)
        if not found.commit_hash or not found.etag or found.size is None:
            raise errors.FileMetadataError("the server does not answer as the hub does; check HF_ENDPOINT and proxies")
        return cls(repo, name, found.commit_hash, found.etag, found.size)

    def chunks(self, start: int, end: int | None = None) -> Generator[bytes, None, None]:
        """Yields the bytes from `start` up to `end`, or up to the end of the file."""
        stop = self.size if end is None else min(end, self.size)
        headers = {"Range": f"bytes={start}-{'' if end is None else stop - 1}", "Accept-Encoding": "identity"}
        url, timeout = hf_hub_url(self.repo, self.name, revision=self.commit), constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=build_hf_headers() | headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            # A server may ignore the range, and send the whole file.
            offset = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            for chunk in response.iter_bytes():
                yield chunk[max(start - offset, 0) : stop - offset]
                offset += len(chunk)
                if offset >= stop:
                    return
        raise ConnectionError(f"the server sent {offset} of {stop} bytes")


def blobs_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "blobs")


def partial_downloads(repo: str) -> dict[Path, str]:
    """Maps each unfinished download to its file's name in the repository."""
    matches = {path: _PARTIAL_NAME.fullmatch(path.name) for path in blobs_folder(repo).glob("*.incomplete")}
    return {path: unquote(match["name"]) for path, match in matches.items() if match}


def require_room(files: Sequence[RemoteFile]) -> None:
    """Refuses a download that the disk cannot hold. What the cache has of the files already counts."""
    missing = [file for file in files if not _blob_path(file).exists()]
    started = [path for path in map(_partial_path, missing) if path.exists()]
    needed = sum(file.size for file in missing) - sum(path.stat().st_size for path in started)
    cache = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if needed > free:
        subject = f"{missing[0].name} and {len(missing) - 1} more need" if missing[1:] else f"{missing[0].name} needs"
        cause = f"{subject} {needed / 1e9:.2f} GB, and the disk has {free / 1e9:.2f} GB free"
        raise LuceError(f"{cause}; make room, or set HF_HOME to a folder on another disk")


def _blob_path(file: RemoteFile) -> Path:
    return blobs_folder(file.repo) / file.etag


def _partial_path(file: RemoteFile) -> Path:
    return blobs_folder(file.repo) / f"{file.etag[:16]}.{quote(file.name, safe='')}.incomplete"


def download_blob(file: RemoteFile) -> None:
    """Puts the file's contents where `hf_hub_download` finds them. It leaves two kinds of file to that function.

    A file without a SHA-256 is small. The hub serves the very largest files only by its own protocol.
    """
    if not _SHA256.fullmatch(file.etag) or file.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return
    blob, partial = _blob_path(file), _partial_path(file)
    lock = blob.parents[2] / ".locks" / blob.parents[1].name / f"{file.etag}.lock"  # the client's own lock
    for folder in (blob.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        if blob.exists():
            return
        for path, name in partial_downloads(file.repo).items():
            if name == file.name and path != partial:  # the publisher has replaced the file
                path.unlink(missing_ok=True)
        if _complete(partial, file) != file.etag:
            partial.unlink()
            raise LuceError(f"the download of {file.name} does not match its checksum; run the command again")
        partial.replace(blob)


def _complete(partial: Path, file: RemoteFile) -> str:
    """Appends what the partial file lacks. Returns the SHA-256 of the whole."""
    with partial.open("a+b") as output:
        if done := output.tell():
            notice(f"Resuming {file.name} at {done / 1e9:.2f} of {file.size / 1e9:.2f} GB.")
        output.seek(0)
        digest = hashlib.file_digest(output, "sha256")
        with bar(file.name, file.size, unit="B", initial=done) as advance:
            for chunk in _chunks_with_retries(file, done):
                output.write(chunk)
                digest.update(chunk)
                advance(len(chunk))
    return digest.hexdigest()


def _chunks_with_retries(file: RemoteFile, offset: int) -> Iterator[bytes]:
    pauses = iter(RETRY_SECONDS)
    while offset < file.size:
        try:
            for chunk in file.chunks(offset):
                offset += len(chunk)
                pauses = iter(RETRY_SECONDS) if chunk else pauses
                yield chunk
        except Exception as error:  # the hub's client passes on the exceptions of whichever transport it uses
            is_refusal = isinstance(error, errors.HfHubHTTPError) and error.response.is_client_error
            if is_refusal or (pause := next(pauses, None)) is None:
                raise
            time.sleep(pause)
