"""Settings of the KV cache, and of the lossy ways to a longer context."""

from dataclasses import dataclass
from enum import StrEnum

from pydantic import PositiveInt


class KvType(StrEnum):
    """From the most exact to the least."""

    f16 = "f16"
    bf16 = "bf16"
    q8_0 = "q8_0"
    q4_0 = "q4_0"
    tq3_0 = "tq3_0"


@dataclass
class KvConfig:
    # Unset, the most exact that leaves room for `context`.
    type: KvType | None = None
    # For the keys or the values alone.
    key_type: KvType | None = None
    value_type: KvType | None = None
    # Tokens of cache, shared by all running requests. Unset, the most that fits, up to `auto_context`.
    context: PositiveInt | None = None
    auto_context: PositiveInt = 32768

    @property
    def types(self) -> tuple[KvType, KvType]:
        """Of the keys and of the values."""
        return self.key_type or self.type or KvType.f16, self.value_type or self.type or KvType.f16

    @property
    def label(self) -> str:
        return "/".join(dict.fromkeys(self.types))
