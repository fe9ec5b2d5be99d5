"""DeepSeek V4's attention: a sliding window of rows, and the compressed entries that an indexer selects.

As in latent attention, one row is the key and the value of every head. A token has one row in the window.
A group of `ratio` consecutive tokens has one entry, which exists from the token that closes the group on.
"""

from dataclasses import dataclass

from luce.conf.schema.context import KvType
from luce.models.caches import Cache, CacheKind, Commit
from luce.models.graph import FP16_BYTES, Dtype, Value, op
from luce.models.minifloats import BlockFormat
from luce.models.ops.attention import RopeConfig
from luce.models.tensor import Tensor

# A ring buffer has this many rows beyond its window, so a pass of so many tokens overwrites none that it reads.
SPARE_RING_ROWS = 128
# Leading pads make an image's start token close a group of this many tokens, so that its patches fill whole groups.
IMAGE_ALIGNMENT = 4


def leading_pads(position: int) -> int:
    """Returns the number of pads before the start token of an image that follows this many tokens."""
    return IMAGE_ALIGNMENT - 1 - position % IMAGE_ALIGNMENT


@dataclass(frozen=True)
class RowCache:
    """A cache of rows of `size` values, each for `ratio` tokens. With a `window` it keeps only so many, in a ring."""

    size: int
    # It rotates the last `rope.dims` channels, in interleaved pairs. A row has the position of its first token.
    rope: RopeConfig
    ratio: int = 1
    window: int = 0
    # The format that the model was trained with. `kv.type=fp8_fp4` chooses it, and otherwise a row is in fp16.
    trained_format: BlockFormat | None = None
    # A cache needs a name only if another sublayer or another stage uses it too.
    name: str | None = None

    def __post_init__(self) -> None:
        assert self.rope.interleaved and (self.ratio == 1 or not self.window)

    def format_for(self, kv_types: tuple[KvType, KvType] | None) -> BlockFormat | None:
        return self.trained_format if kv_types and KvType.fp8_fp4 in kv_types else None

    def declaration(self, kv_types: tuple[KvType, KvType]) -> Cache:
        stored = self.format_for(kv_types)
        return Cache(
            self.name or ("window rows" if self.window else "compressed entries"),
            CacheKind.RING if self.window else CacheKind.PAGED,
            Commit.COMPACT,
            stored.row_bytes(self.size) if stored else FP16_BYTES * self.size,
            self.ratio,
            self.window,
            shared=self.name is not None,
            ring_entries=self.window + SPARE_RING_ROWS if self.window else 0,
        )


@op
class Compress(Value):
    """Pools each group of `ratio` tokens into the sum of softmax(gates + position_bias) * values over its tokens.

    Each channel has a softmax of its own. The result is at the token that closes the group, and other tokens get zeros.
    `position_bias` has a row for each place in a group.
    With `overlap`, the inputs are twice as wide as the result.
    A group then pools the second halves of its own tokens and the first halves of the previous group's.
    """

    values: Value
    gates: Value
    ratio: int
    position_bias: Tensor | None = None
    overlap: bool = False

    def output_width(self) -> int:
        assert self.values.width == self.gates.width
        return self.values.width // (1 + self.overlap)

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        """The open group is an online softmax, with a maximum, a denominator and a numerator for each channel."""
        return (Cache("open group", CacheKind.STATE, Commit.REPLAY, 3 * Dtype.FLOAT.itemsize * self.values.width),)


@op
class StoreRows(Value):
    """Applies RoPE to `x` at each token that closes a group, and appends it to the cache.

    The op stands for that cache among the inputs of others. With no such user it is an effect of its stage.
    """

    x: Value
    cache: RowCache

    def output_width(self) -> int:
        assert self.x.width == self.cache.size
        return self.NO_OUTPUT

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        return (self.cache.declaration(kv_types),)


@op
class StoredRows(Value):
    """Stands for a named cache that a StoreRows of an earlier sublayer has appended to in this pass."""

    cache: RowCache

    def output_width(self) -> int:
        assert self.cache.name and not self.cache.window
        return self.NO_OUTPUT


Rows = StoreRows | StoredRows


@op
class StoredSelection(Value):
    """Stands for the result of the latest SelectEntries of this name, in an earlier sublayer."""

    name: str
    top_k: int
    block_size: int = 1

    def output_width(self) -> int:
        return self.top_k

    def output_dtype(self) -> Dtype:
        return Dtype.INDEX


@op
class SelectEntries(Value):
    """The lightning indexer. It lists each token's `top_k` best entries in ascending order, or all if there are fewer.

    An entry's score is the sum over heads of head_weights * relu(q . key), and the lower index wins a tie.
    Queries get the RoPE and the format of the keys. A positive factor of all scores changes nothing, so there is none.

    With a `block_size`, it lists blocks of so many entries. A block's score is that of its best entry,
    and the block of the newest entry is always listed. Another op can take such a list as its `candidates`.
    """

    q: Value
    head_weights: Value
    keys: Rows
    top_k: int
    block_size: int = 1
    candidates: "SelectEntries | StoredSelection | None" = None
    # A StoredSelection finds the result by this name.
    name: str | None = None

    def output_width(self) -> int:
        assert self.q.width == self.head_weights.width * self.keys.cache.size
        assert not self.candidates or self.block_size == 1
        return self.top_k

    def output_dtype(self) -> Dtype:
        return Dtype.INDEX


Selection = SelectEntries | StoredSelection


@op
class CompressedAttention(Value):
    """Multi-query attention over the window of `rows`, and over the `selection` of `entries`, or else all of them.

    With `q_norm_eps`, each head's query first passes an RMSNorm that has no weight.
    Queries get the RoPE of `rows`, and the result gets its inverse. Scores are divided by the root of the head size.
    """

    q: Value
    rows: StoreRows
    sinks: Tensor
    entries: Rows | None = None
    selection: Selection | None = None
    q_norm_eps: float | None = None
    # Without a causal mask, a token sees all tokens of its pass, and a whole window before the first of them.
    causal: bool = True
    # Whether a token of an image also sees all of that image's rows, even beyond the window.
    # The image's leading pads count as text, and compressed entries stay causal.
    bidirectional_images: bool = False

    def output_width(self) -> int:
        assert self.rows.cache.window and self.q.width % self.head_dim == 0
        assert not self.entries or self.entries.cache.size == self.head_dim
        assert not self.selection or (self.entries and self.selection.block_size == 1)
        return self.q.width

    @property
    def head_dim(self) -> int:
        return self.rows.cache.size

    @property
    def heads(self) -> int:
        return self.q.width // self.head_dim
