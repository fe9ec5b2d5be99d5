"""Multi-head latent attention (MLA), in which one cache row of a token is the key and the value of every head."""

from luce.conf.schema.context import KvType
from luce.models.caches import Cache, CacheKind, Commit
from luce.models.graph import Value, op
from luce.models.kv_types import head_bytes
from luce.models.tensor import Tensor


@op
class LatentAttention(Value):
    """Appends the row [latent | k_rope] to a cache, and computes multi-query attention over that cache.

    A head's query is its parts of `q` and `q_rope`, side by side. A key is a row, and a value is a latent.
    With no queries, the op only appends to a shared cache, for an op in another stage to read.
    """

    q: Value | None
    q_rope: Value | None
    latent: Value
    k_rope: Value
    softmax_scale: float
    # Whether the value is the whole row, as in DeepSeek V4.
    rope_in_value: bool = False
    # These mean the same as in Attention.
    window: int | None = None
    causal: bool = True
    sinks: Tensor | None = None
    shared_cache: str | None = None

    def output_width(self) -> int:
        assert (self.q_rope.width if self.q_rope else 0) == self.heads * self.k_rope.width
        return self.heads * self.value_dim

    @property
    def heads(self) -> int:
        return self.q.width // self.latent.width if self.q else 0

    @property
    def head_dim(self) -> int:
        return self.latent.width + self.k_rope.width

    @property
    def value_dim(self) -> int:
        return self.head_dim if self.rope_in_value else self.latent.width

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        row_bytes = head_bytes(row_type(kv_types), self.head_dim)
        if self.window and not self.shared_cache:
            return (Cache("latent ring", CacheKind.RING, Commit.COMPACT, row_bytes, window=self.window),)
        name = self.shared_cache or "latent"
        return (Cache(name, CacheKind.PAGED, Commit.COMPACT, row_bytes, shared=self.shared_cache is not None),)


def row_type(kv_types: tuple[KvType, KvType]) -> KvType:
    """A row is both a key and a value, so it takes the more precise of their types."""
    return min(kv_types, key=list(KvType).index)
