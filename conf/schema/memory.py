"""Settings of the memory plan, and of the lossless ways to make room on a device."""

from dataclasses import dataclass

from luce.conf.schema.hardware import Amount


@dataclass
class MemoryConfig:
    # The GPU memory that automatic settings leave free, so that other programs, such as a desktop, can grow.
    headroom_gib: Amount = 0.5
    # Keeps the KV cache of a drafter's sliding-window layers in a ring buffer in the state slot, and not in pages.
    # It applies only to a model that has state slots anyway, since the prefix cache must take snapshots of those.
    draft_ring: bool = True
    # Lays the state slots out in the KV cache, so that an unused slot can hold KV pages.
    # If unset, it is true when the context would not fit otherwise.
    pool_slots: bool | None = None
    # Keeps the embedding tables in pinned host memory, except one that is also the LM head.
    # If unset, it is true when the context would not fit otherwise.
    host_embedding: bool | None = None
