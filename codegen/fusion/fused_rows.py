"""The fused ops of DeepSeek V4's attention. An op that writes a cache stands for that cache in its readers' inputs."""

from luce.conf.schema.context import KvType
from luce.models.caches import Cache
from luce.models.graph import Dtype, Value, op
from luce.models.ops.compressed_attention import Compress, RowCache
from luce.models.tensor import Tensor


@op
class FusedCompress(Compress):
    """The small op Compress, for a result that is not simply stored."""


@op
class FusedStoreRows(Value):
    """The small op StoreRows, after an optional RMSNorm. With `gates`, it first pools x and those as Compress does."""

    x: Value
    cache: RowCache
    norm: Tensor | None = None
    norm_eps: float = 0.0
    gates: Value | None = None
    position_bias: Tensor | None = None

    def output_width(self) -> int:
        return self.NO_OUTPUT

    @property
    def compress(self) -> Compress | None:
        if not self.gates:
            return None
        return Compress(self.x, self.gates, self.cache.ratio, self.position_bias, self.x.width > self.cache.size)

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        return self.cache.declaration(kv_types), *(self.compress.caches(kv_types) if self.compress else ())


@op
class FusedSelectEntries(Value):
    """The small op SelectEntries, with the ops that write its keys and its candidates as inputs."""

    q: Value
    head_weights: Value
    keys: FusedStoreRows
    top_k: int
    block_size: int
    candidates: "FusedSelectEntries | None"

    def output_width(self) -> int:
        return self.top_k

    def output_dtype(self) -> Dtype:
        return Dtype.INDEX


@op
class FusedCompressedAttention(Value):
    """The small op CompressedAttention, with the ops that write its caches and its selection as inputs."""

    q: Value
    rows: FusedStoreRows
    sinks: Tensor
    entries: FusedStoreRows | None
    selection: FusedSelectEntries | None
    q_norm_eps: float | None
    causal: bool
    bidirectional_images: bool

    @property
    def head_dim(self) -> int:
        return self.rows.cache.size

    @property
    def heads(self) -> int:
        return self.q.width // self.head_dim
