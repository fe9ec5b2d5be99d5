"""How an op declares the memory that it keeps for each sequence.

The memory plan, the prefix cache and the commit of a token tree all follow from these declarations.
"""

from dataclasses import dataclass
from enum import StrEnum, auto


class CacheKind(StrEnum):
    # Entries lie in the sequence's KV pages, and grow with its length.
    PAGED = auto()
    # Entries lie in a ring buffer in the sequence's state slot, which holds the last `window` tokens.
    RING = auto()
    # The sequence's state slot holds one entry, which every token updates.
    STATE = auto()


class Commit(StrEnum):
    """How a cache keeps only the accepted path of a token tree."""

    # Every node wrote an entry, and the commit moves the path's entries together.
    COMPACT = auto()
    # Verification leaves the cache as it was and logs the op's inputs. The commit runs the op again along the path.
    REPLAY = auto()


@dataclass(frozen=True)
class Cache:
    name: str
    kind: CacheKind
    commit: Commit
    entry_bytes: int
    tokens_per_entry: int = 1
    # The tokens that a ring buffer must hold.
    window: int = 0
    # Ops that declare a shared cache of one name use the same memory. Any other cache belongs to a single op.
    shared: bool = False
    # The size of a ring buffer whose op keeps a long pass elsewhere. Any other ring holds its window and a whole pass.
    ring_entries: int = 0
