"""The bytes that a stage must read and the MMA operations that it must run, derived from its ops and their caches.

Activations, writes and elementwise arithmetic are left out, so these are lower bounds on any kernel's work.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Protocol

from luce.codegen.formats import Encoding, encoding_for
from luce.codegen.portable import Portable
from luce.codegen.program import GatherOutputs, Stage
from luce.conf.schema import Config
from luce.conf.schema.context import KvType
from luce.conf.schema.hardware import Backend
from luce.models.caches import CacheKind
from luce.models.graph import FP16_BYTES, Value, schedule
from luce.models.kv_types import BITS
from luce.models.ops.attention import Attention, StoreKv
from luce.models.ops.compressed_attention import CompressedAttention, RowCache, SelectEntries, StoreRows
from luce.models.ops.latent_attention import LatentAttention, row_type
from luce.models.ops.linear import BatchedLinear, Embed, Linear
from luce.models.ops.moe import ExpertLinear, Route
from luce.models.tensor import Tensor


class Part(StrEnum):
    """These groups of kernels run one after another, and each may be memory-bound or compute-bound by itself."""

    # The GEMMs, and the small weights of all other ops.
    dense = auto()
    experts = auto()
    attention = auto()
    state = auto()


class Mma(StrEnum):
    """The operand type of an MMA, and then that of its accumulator."""

    int8 = auto()
    fp16_fp32 = auto()
    fp16_fp16 = auto()


@dataclass(frozen=True)
class Batch:
    """Each of `sequences` has `context` cached tokens and `tokens` new ones, of which `outputs` need logits."""

    context: int
    tokens: int
    outputs: int
    sequences: int = 1


@dataclass
class Cost:
    nbytes: float = 0
    # A multiply-add counts as two operations.
    operations: dict[Mma, float] = field(default_factory=dict)

    def add(self, other: "Cost", times: int) -> None:
        self.nbytes += times * other.nbytes
        for mma, count in other.operations.items():
            self.operations[mma] = self.operations.get(mma, 0) + times * count


class _Term(Protocol):
    """One op's cost as a function of the batch. Equal layers give equal terms, which are evaluated only once."""

    @property
    def part(self) -> Part: ...

    def cost(self, batch: Batch) -> Cost: ...


@dataclass(frozen=True)
class _Weights:
    """Weights that are read whole. A token is multiplied by `top_k` of the `matrices`, each of `multiply_adds`."""

    part: Part
    nbytes: int
    on_outputs: bool
    multiply_adds: int = 0
    mma: Mma = Mma.fp16_fp32
    matrices: int = 1
    top_k: int = 1

    def cost(self, batch: Batch) -> Cost:
        tokens = batch.sequences * (batch.outputs if self.on_outputs else batch.tokens)
        # This is the expected share of the experts that any token chooses, if routing is uniform and independent.
        share_read = 1 - (1 - self.top_k / self.matrices) ** tokens
        return Cost(self.nbytes * share_read, {self.mma: 2 * tokens * self.top_k * self.multiply_adds})


@dataclass(frozen=True)
class _CacheRead:
    """A read of the entries that the batch's first token can see. A state has one entry."""

    part: Part
    entry_bytes: int
    tokens_per_entry: int
    window: int | None

    def cost(self, batch: Batch) -> Cost:
        visible = min(batch.context, self.window - 1) if self.window else batch.context
        entries = 1 if self.part is Part.state else visible // self.tokens_per_entry
        return Cost(batch.sequences * entries * self.entry_bytes)


@dataclass(frozen=True)
class _AttentionGemms:
    """QK^T and PV, over the pairs of a query and a key that the causal mask and the sliding window leave."""

    query_width: int
    output_width: int
    window: int | None
    key_mma: Mma
    part: Part = Part.attention

    def cost(self, batch: Batch) -> Cost:
        pairs = self._pairs(batch.context + batch.tokens) - self._pairs(batch.context)
        operations = 2 * batch.sequences * pairs
        # Probabilities lie in [0, 1], so PV can accumulate a tile in fp16.
        return Cost(0, {self.key_mma: operations * self.query_width, Mma.fp16_fp16: operations * self.output_width})

    def _pairs(self, length: int) -> int:
        growing = min(length, self.window or length)
        return growing * (growing + 1) // 2 + (length - growing) * growing


@dataclass(frozen=True)
class _RowReads:
    """Every token's queries meet the rows of a RowCache that it sees, or at most `limit` of them.

    Tokens may select the same rows, so only those of one token are sure to be read.
    """

    row_bytes: int
    ratio: int
    limit: int | None
    query_width: int
    # An indexer has no PV.
    output_width: int = 0
    part: Part = Part.attention

    def cost(self, batch: Batch) -> Cost:
        rows = batch.context // self.ratio
        rows = batch.sequences * min(rows, self.limit or rows)
        widths = {Mma.fp16_fp32: self.query_width, Mma.fp16_fp16: self.output_width}
        return Cost(rows * self.row_bytes, {mma: 2 * rows * batch.tokens * width for mma, width in widths.items()})


class StageCosts:
    def __init__(self, stage: Stage, config: Config) -> None:
        self._terms = Counter(_terms(schedule(stage.roots), config))

    def of(self, batch: Batch) -> dict[Part, Cost]:
        costs = {part: Cost() for part in Part}
        for term, times in self._terms.items():
            costs[term.part].add(term.cost(batch), times)
        return costs


def _terms(ops: Iterable[Value], config: Config) -> Iterator[_Term]:
    on_outputs: set[Value] = set()
    for op in ops:
        gathers = isinstance(op, GatherOutputs) or (isinstance(op, Portable) and op.gathers_outputs)
        if gathers or not on_outputs.isdisjoint(op.inputs.values()):
            on_outputs.add(op)
        for tensor in _read_whole(op):
            yield _weights_term(op, tensor, op in on_outputs, config.hardware.backend)
        yield from _cache_terms(op, config.kv.types)
        yield from _row_terms(op, config.kv.types)


def _read_whole(op: Value) -> Iterable[Tensor]:
    """An embedding table and a portable op's raw weights are left out, since only a few of their rows are read."""
    if isinstance(op, Portable):
        return [operand for operand in op.operands.values() if isinstance(operand, Tensor)]
    if isinstance(op, Route):
        return [tensor for tensor in op.weights if tensor is not op.token_table]
    return () if isinstance(op, Embed) else op.weights


def _weights_term(op: Value, tensor: Tensor, on_outputs: bool, backend: Backend) -> _Weights:
    if not (isinstance(op, Linear | BatchedLinear | ExpertLinear) and tensor is op.weight):
        return _Weights(Part.dense, tensor.nbytes, on_outputs)
    is_float = encoding_for(tensor.type) is Encoding.FLOAT
    # A GPU keeps a float matrix as fp16, whatever type the file has.
    nbytes = FP16_BYTES * tensor.size if is_float and backend is not Backend.cpu else tensor.nbytes
    mma, multiply_adds = Mma.fp16_fp32 if is_float else Mma.int8, tensor.inputs * tensor.outputs
    if isinstance(op, BatchedLinear):
        return _Weights(Part.dense, nbytes, on_outputs, tensor.size, mma)
    if isinstance(op, ExpertLinear):
        return _Weights(Part.experts, nbytes, on_outputs, multiply_adds, mma, tensor.matrices, op.routes.width)
    return _Weights(Part.dense, nbytes * op.width // tensor.outputs, on_outputs, tensor.inputs * op.width, mma)


def _cache_terms(op: Value, kv_types: tuple[KvType, KvType]) -> Iterator[_Term]:
    if isinstance(op, StoreKv | LatentAttention | StoreRows) and not op.width:
        return
    # A shared cache declares no window, even if this op has one.
    window = op.window if isinstance(op, Attention | LatentAttention) else None
    for cache in op.caches(kv_types):
        part = Part.state if cache.kind is CacheKind.STATE else Part.attention
        yield _CacheRead(part, cache.entry_bytes, cache.tokens_per_entry, window or cache.window)
    if isinstance(op, Attention | LatentAttention):
        key_type = kv_types[0] if isinstance(op, Attention) else row_type(kv_types)
        key_mma = Mma.int8 if BITS[key_type] <= 8 else Mma.fp16_fp32
        yield _AttentionGemms(op.heads * op.head_dim, op.width, window, key_mma)


def _row_terms(op: Value, kv_types: tuple[KvType, KvType]) -> Iterator[_Term]:
    def reads(cache: RowCache, limit: int | None, query_width: int, output_width: int) -> _RowReads:
        return _RowReads(cache.declaration(kv_types).entry_bytes, cache.ratio, limit, query_width, output_width)

    if isinstance(op, CompressedAttention):
        yield reads(op.rows.cache, op.rows.cache.window - 1, op.q.width, op.width)
        if op.entries:
            yield reads(op.entries.cache, op.selection.top_k if op.selection else None, op.q.width, op.width)
    elif isinstance(op, SelectEntries):
        limit = op.candidates.top_k * op.candidates.block_size if op.candidates else None
        yield reads(op.keys.cache, limit, op.q.width, 0)
