"""Hands out numbered resources: pages of the KV cache, and slots of recurrent state."""

from collections.abc import Iterable


class Exhausted(Exception):
    """A pool has too few left. Nothing was taken."""


class Pool:
    """The last number given back is the first taken again, so memory that is never needed is never touched."""

    def __init__(self, size: int, name: str) -> None:
        self.size = size
        self._name = name
        self._free = list(reversed(range(size)))
        self._taken: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise Exhausted(f"{count} more {self._name} are needed, but {self.free} of {self.size} are free")
        numbers = [self._free.pop() for _ in range(count)]
        self._taken.update(numbers)
        return numbers

    def give_back(self, numbers: Iterable[int]) -> None:
        for number in reversed(list(numbers)):
            self._taken.remove(number)
            self._free.append(number)
