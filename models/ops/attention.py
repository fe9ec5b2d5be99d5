"""Rotary position embeddings, and attention over a KV cache."""

from dataclasses import dataclass

from luce.conf.schema.context import KvType
from luce.models.caches import Cache, CacheKind, Commit
from luce.models.graph import Value, op
from luce.models.kv_types import head_bytes
from luce.models.tensor import Tensor


@dataclass(frozen=True)
class Yarn:
    """YaRN scaling. The defaults change nothing.

    Pairs up to `first` keep their frequency, and those from `last` on have it divided by `factor`.
    The pairs between follow a linear ramp.
    """

    factor: float = 1.0
    first: float = 0
    last: float = 1
    # Multiplies the rotated dimensions. YaRN's authors call it mscale.
    magnitude: float = 1.0


@dataclass(frozen=True)
class RopeConfig:
    """RoPE rotates the first `dims` dimensions of a head, in pairs.

    Pair j is (2j, 2j + 1) when `interleaved`, as in GPT-J, and (j, j + dims / 2) otherwise, as in GPT-NeoX.
    """

    base: float
    dims: int
    interleaved: bool = False
    yarn: Yarn = Yarn()
    # With M-RoPE, how many pairs take an image token's time, height and width. The axes alternate from pair to pair,
    # and time also takes the pairs that are left. Text has one position on all three, which makes it ordinary RoPE.
    sections: tuple[int, int, int] | None = None


@op
class Rope(Value):
    """Applies RoPE to each head. `frequency_factors` has a divisor for the frequency of each pair."""

    x: Value
    head_dim: int
    config: RopeConfig
    frequency_factors: Tensor | None = None


@dataclass(frozen=True)
class Temperature:
    """Llama 4's attention temperature tuning, which keeps the softmax sharp in a long context.

    The query at position p is multiplied by 1 + beta * ln(1 + floor(p / interval)). The defaults change nothing.
    """

    beta: float = 0.0
    interval: int = 1


@op
class StoredKv(Value):
    """Stands for keys or values that an earlier op of the same pass has appended to a shared KV cache.

    An Attention with these as its `k` and `v` only reads that cache, as in cross-layer KV sharing.
    """

    size: int

    def output_width(self) -> int:
        return self.size


@op
class Attention(Value):
    """Appends `k` and `v` to a KV cache, and computes grouped-query attention over that cache."""

    q: Value
    k: Value
    v: Value
    head_dim: int
    # Multiplies the scores. The default is 1 / sqrt(head_dim).
    scale: float | None = None
    # With a sliding window, a token attends only to positions less than this far behind it.
    window: int | None = None
    # Without a causal mask, a token also attends to the later tokens of its forward pass.
    causal: bool = True
    # Ops that give the same name here use one KV cache.
    shared_cache: str | None = None
    # Block-sparse attention has a mask for each KV head, whose bit i selects the i-th block of `block_tokens` keys.
    # The last bit also stands for all later blocks. A token's own block must be selected.
    block_mask: Value | None = None
    block_tokens: int = 0
    # A shared cache is paged unless this says that all its users have this op's window.
    shared_ring: bool = False
    # Attention sinks: for each head, one more logit that joins the softmax's denominator and has no value.
    sinks: Tensor | None = None
    temperature: Temperature = Temperature()
    # Whether an image's token also attends to the later tokens of that image. The window still limits the earlier ones.
    bidirectional_images: bool = False

    @property
    def heads(self) -> int:
        return self.q.width // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_dim

    @property
    def writes_kv(self) -> bool:
        return not isinstance(self.k, StoredKv)

    @property
    def ring_window(self) -> int | None:
        """The window that the cache keeps, or None if it keeps every token."""
        return self.window if self.shared_ring or not self.shared_cache else None

    @property
    def softmax_scale(self) -> float:
        return float(self.scale or self.head_dim**-0.5)

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        return (kv_cache(self.kv_heads, self.head_dim, kv_types, self.shared_cache, self.ring_window),)


@op
class StoreKv(Value):
    """Only appends `k` and `v` to a shared KV cache, for an Attention in another stage to read."""

    k: Value
    v: Value
    head_dim: int
    shared_cache: str
    # As in Attention.
    ring_window: int | None = None

    def output_width(self) -> int:
        return self.NO_OUTPUT

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        return (kv_cache(self.k.width // self.head_dim, self.head_dim, kv_types, self.shared_cache, self.ring_window),)


def kv_cache(
    kv_heads: int, head_dim: int, kv_types: tuple[KvType, KvType], shared_name: str | None, ring_window: int | None
) -> Cache:
    entry_bytes = kv_heads * sum(head_bytes(kind, head_dim) for kind in kv_types)
    name, kind = ("kv ring", CacheKind.RING) if ring_window else ("kv", CacheKind.PAGED)
    return Cache(
        shared_name or name, kind, Commit.COMPACT, entry_bytes, window=ring_window or 0, shared=shared_name is not None
    )
