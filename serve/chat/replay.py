"""Caches the exact tokens of recent replies, so that one turn's tokens are a prefix of the next turn's prompt.

A reply that is sent back as history seldom renders to the tokens that were sampled, which would miss the prefix cache.
Clients drop its reasoning and reorder its arguments, templates print `true` as `True`, and text may tokenize
differently.
"""

import hashlib
import io
import json
import threading
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from luce.progress import notice
from luce.serve.chat.conversation import Message
from luce.storage import read_checked, write_checked

_VERSION = 2
_ENTRY_BYTES, _HASH_BYTES = 600, 100  # Python's overhead for an entry, and for a hash in it


def digest_of(value: object, before: bytes = b"") -> bytes:
    return hashlib.sha256(before + json.dumps(value, sort_keys=True).encode()).digest()


def extend_digest(digest: bytes, message: Message) -> bytes:
    """Extends a conversation's digest with a message. Reasoning is not hashed, because a client may leave it out."""
    text = message.text.strip() if message.role == "assistant" else message.text
    return digest_of(
        (message.role, message.name, text, [(call.name, call.arguments) for call in message.calls]), digest
    )


def hash_reasoning(messages: Iterable[Message]) -> frozenset[int]:
    return frozenset(zlib.crc32(digest_of(text)) for message in messages if (text := message.reasoning.strip()))


@dataclass(frozen=True)
class Replay:
    """The tokens of a prompt and its reply, without the stop token."""

    tokens: Sequence[int]
    # A hash of each reasoning block in the tokens. A client that sends any other reasoning has edited the history.
    reasoning_hashes: frozenset[int]

    @property
    def bytes(self) -> int:
        return _ENTRY_BYTES + 4 * len(self.tokens) + _HASH_BYTES * len(self.reasoning_hashes)


class ReplayCache:
    """A thread-safe LRU cache of replays, keyed by the conversation's digest."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity = capacity_bytes
        self._entries: OrderedDict[bytes, Replay] = OrderedDict()
        self._lock = threading.Lock()
        self.size = 0

    def get(self, digest: bytes) -> Replay | None:
        with self._lock:
            if digest in self._entries:
                self._entries.move_to_end(digest)
            return self._entries.get(digest)

    def first_of(self, digests: Sequence[bytes]) -> tuple[int, Replay] | None:
        """Returns the index of the first digest that has a replay, and that replay."""
        return next(((index, replay) for index, digest in enumerate(digests) if (replay := self.get(digest))), None)

    def put(self, digest: bytes, tokens: list[int], reasoning_hashes: frozenset[int]) -> None:
        replay = Replay(array("i", tokens), reasoning_hashes)
        if replay.bytes > self._capacity:
            return
        with self._lock:
            if replaced := self._entries.pop(digest, None):
                self.size -= replaced.bytes
            self._entries[digest] = replay
            self.size += replay.bytes
            while self.size > self._capacity:
                self.size -= self._entries.popitem(last=False)[1].bytes

    def save(self, path: Path) -> None:
        """Saves the cache. Without it, a conversation would miss the on-disk prefix cache after a restart."""
        arrays: dict[str, Any] = {"version": _VERSION}
        with self._lock:
            for digest, replay in self._entries.items():
                arrays[digest.hex()] = np.array(list(replay.reasoning_hashes), np.uint32)
                arrays[f"{digest.hex()}-tokens"] = np.asarray(replay.tokens)
        np.savez(archive := io.BytesIO(), **arrays)
        try:
            write_checked(path, archive.getvalue())
        except OSError as error:
            notice(f"The tokens of recent replies could not be saved: {error}")

    def load(self, path: Path) -> None:
        """Ignores a file that is missing, damaged or of another version."""
        if (archive := read_checked(path)) is None:
            return
        with np.load(io.BytesIO(archive)) as arrays:
            for name in arrays.files[1::2] if arrays["version"] == _VERSION else ():
                self.put(bytes.fromhex(name), arrays[f"{name}-tokens"].tolist(), frozenset(arrays[name].tolist()))


@dataclass(frozen=True)
class ReplyRecorder:
    """Stores the reply to the conversation that has this digest and these hashes of its reasoning."""

    replays: ReplayCache
    digest: bytes
    reasoning_hashes: frozenset[int]
    # A prompt with images is stored with its placeholders. These are those tokens, and the length that they expand to.
    unexpanded: tuple[list[int], int] | None = None

    def __call__(self, reply: Message, tokens: list[int]) -> None:
        if self.unexpanded:
            prompt, expanded_length = self.unexpanded
            tokens = prompt + tokens[expanded_length:]
        self.replays.put(extend_digest(self.digest, reply), tokens, self.reasoning_hashes | hash_reasoning([reply]))
