"""A least-recently-used cache with a budget in bytes."""

from collections import OrderedDict
from typing import Generic, TypeVar

Value = TypeVar("Value")


class ByteLru(Generic[Value]):
    def __init__(self, capacity_bytes: int) -> None:
        self._capacity = capacity_bytes
        self._entries: OrderedDict[bytes, tuple[Value, int]] = OrderedDict()
        self.size = 0

    def get(self, key: bytes) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: bytes, value: Value, size: int) -> None:
        """A value that is larger than the whole budget is not stored."""
        if size > self._capacity:
            return
        if replaced := self._entries.pop(key, None):
            self.size -= replaced[1]
        self._entries[key] = value, size
        self.size += size
        while self.size > self._capacity:
            self.size -= self._entries.popitem(last=False)[1][1]
