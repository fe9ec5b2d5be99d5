"""The ops and the memory that an encoder's program adds to those of its network.

An image is one sequence, whose tokens are its patches. A pass takes a chunk of them, as in chunked prefill.
What must outlast a pass lies in paged caches. An image has all the pages, in order, so no kernel reads a page table.
"""

from dataclasses import dataclass
from enum import StrEnum, auto

from luce.codegen.plan import round_up
from luce.codegen.portable import Scratch
from luce.models.caches import Cache, CacheKind, Commit
from luce.models.graph import Dtype, Value, op
from luce.models.ops.elementwise import Nonlinearity
from luce.models.ops.vision import CHANNELS
from luce.models.tensor import Tensor

# The host writes these two exports: the image's rows and columns of patches, and the pixels of a chunk's patches.
GRID, PIXELS = "grid", "pixels"
# The projector's result.
PROJECTED = "projected"

GRID_OPERAND = Scratch(GRID, 8, "int32_t", writable=False)
# The caches pad a head with zeros to whole K steps of an MMA.
HEAD_ALIGNMENT = 16


def patch_bytes(patch_size: int) -> int:
    """Returns the size of a row of the export PIXELS, which holds bytes in place of floats."""
    return round_up(CHANNELS * patch_size**2, 4)


def hidden_cache(width: int) -> Cache:
    """Returns the cache of the residual stream."""
    return _paged("hidden", Dtype.FLOAT.itemsize * width)


@dataclass(frozen=True)
class AttentionCaches:
    """The queries, keys and values of one layer, in the layouts of templates/portable/encoder_caches.h."""

    heads: int
    head_dim: int
    element: Dtype
    # A stage stores the next layer's keys while later chunks still need this layer's, so layers alternate two caches.
    parity: int

    @property
    def queries(self) -> Cache:
        return _paged("queries", self._row_bytes)

    @property
    def kv(self) -> Cache:
        return _paged(f"kv {self.parity}", 2 * self._row_bytes)

    @property
    def _row_bytes(self) -> int:
        return self.element.itemsize * self.heads * round_up(self.head_dim, HEAD_ALIGNMENT)


@op
class StoreQkv(Value):
    q: Value
    k: Value
    v: Value
    to: AttentionCaches

    def output_width(self) -> int:
        return Value.NO_OUTPUT


@op
class CachedAttention(Value):
    """Attends from the chunk's stored queries to the keys and values of the whole image."""

    source: AttentionCaches
    scale: float
    element: Dtype = Dtype.FLOAT

    def output_width(self) -> int:
        return self.source.heads * self.source.head_dim

    def output_dtype(self) -> Dtype:
        return self.element


class Combine(StrEnum):
    NONE = auto()
    ADD = auto()
    MULTIPLY = auto()


@op
class EpilogueGemm(Value):
    """A GPU's fp16 GEMM. Its epilogue adds the bias, applies the activation, and combines the result with `other`."""

    x: Value
    weight: Tensor
    bias: Tensor | None
    activation: Nonlinearity | None = None
    combine: Combine = Combine.NONE
    other: Value | None = None
    element: Dtype = Dtype.FLOAT

    def output_width(self) -> int:
        return self.weight.outputs

    def output_dtype(self) -> Dtype:
        return self.element


def _paged(name: str, entry_bytes: int) -> Cache:
    return Cache(name, CacheKind.PAGED, Commit.COMPACT, entry_bytes, shared=True)
