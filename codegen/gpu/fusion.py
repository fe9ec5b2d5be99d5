"""The fusions that pay only in a pass of few tokens, where a kernel's time is mostly its launch and its latency.

They are patterns over a GPU's kernel calls, and follow the dataflow between them, so they serve every family and every
executor. Each range of token counts is rewritten on its own. A fused call then serves its range, and the calls that it
replaces serve the others. A fused kernel runs the code of its parts, so it changes no result.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from luce.codegen.gpu import specs
from luce.codegen.gpu.functions import recurrence_columns
from luce.codegen.gpu.fused_functions import conv_recurrence_functions, produced_segments
from luce.codegen.gpu.gemm import max_small_m
from luce.codegen.gpu.layout import SEGMENT
from luce.codegen.gpu.specs.fused import Concurrent, ConvRecurrence, Epilogue, Fused, Prologue
from luce.codegen.kernel_spec import KernelSpec
from luce.codegen.plan import SCRATCH, Buffer, Call, Plan, ceil_div
from luce.codegen.program import BODY, COMMIT, HEAD
from luce.conf.schema import Config
from luce.models.graph import WORD_BYTES


def fuse_calls(plan: Plan, config: Config) -> None:
    # The commit's calls are independent, and those of one kernel make one launch if they are adjacent.
    plan.stages[COMMIT].sort(key=lambda call: call.kernel.index)
    most = config.batch.tokens
    few = min(config.kernels.gpu.fusion.max_tokens, max_small_m(config), most)
    for name, calls in plan.stages.items():
        if name in (HEAD, COMMIT) or not few:
            continue
        # Only the body is run with one token often enough to get kernels for it.
        ranges = [range(1, 2), range(2, few + 1)] if name == BODY else [range(1, few + 1)]
        later = plan.stages[HEAD] if name == BODY else []
        versions = {tokens: _Rewrite(plan, config, calls, later, tokens.stop - 1).run() for tokens in ranges if tokens}
        if few < most:
            versions[range(few + 1, most + 1)] = list(calls)
        calls[:] = _interleave(versions)


def _interleave(versions: dict[range, list[Call | None]]) -> list[Call]:
    """Merges the versions of a stage, which have a call or None at each position of the original."""
    merged = []
    for calls in zip(*versions.values(), strict=True):
        for call, group in groupby(zip(calls, versions, strict=True), key=lambda pair: pair[0]):
            ranges = [tokens for _, tokens in group]
            if call and len(ranges) < len(versions):
                merged.append(replace(call, tokens=range(ranges[0].start, ranges[-1].stop)))
            elif call:
                merged.append(call)
    return merged


class _Rewrite:
    """Applies the patterns to one stage, for passes of up to `max_tokens`. `later` calls may read its results."""

    def __init__(
        self, plan: Plan, config: Config, calls: Sequence[Call], later: Sequence[Call], max_tokens: int
    ) -> None:
        self._plan, self._config, self._max_tokens = plan, config, max_tokens
        self._settings = config.kernels.gpu.fusion
        self._calls: list[Call | None] = [*calls, *later]
        self._length = len(calls)
        # The positions of the calls that use each transient buffer, apart from those that only a prefill needs.
        self._users: dict[Buffer, set[int]] = defaultdict(set)
        for position, call in enumerate(self._calls):
            if call and not isinstance(call.kernel.spec, _PREFILL_ONLY):
                self._register(position, call)

    def run(self) -> list[Call | None]:
        patterns: list[tuple[Callable[[int], None], bool]] = [
            (self._conv_recurrence, self._settings.delta_net),
            (self._prologue, self._max_tokens == 1),
            (self._epilogue, True),
            (self._shared_expert, self._settings.shared_expert),
            (self._cache_writes, self._settings.cache_writes),
        ]
        for pattern, is_enabled in patterns:
            for position in range(self._length if is_enabled else 0):
                if self._calls[position]:
                    pattern(position)
        return self._calls[: self._length]

    def _conv_recurrence(self, position: int) -> None:
        conv = self._spec(position)
        if not isinstance(conv, specs.DeltaConv):
            return
        # A lane of the convolution must not have channels of two blocks of the recurrence.
        if recurrence_columns(conv.shape, self._config.kernels.gpu.recurrence) % (conv.shape.key_dim // 32):
            return
        fused, _ = conv_recurrence_functions(conv.shape, self._max_tokens, self._config)
        if not fused.fits_shared_memory(self._config):
            return
        (recurrence,) = self._readers(position)
        # These counters are used before wait(), so two layers may use theirs at the same time.
        counters = self._counters(f"conv state {len(self._plan.counters)}", conv.shape.key_heads)
        spec = ConvRecurrence(conv, self._spec(recurrence), self._max_tokens)
        self._fuse(spec, position, recurrence, counters, name=f"{self._call(position).kernel.name}_recurrent")

    def _prologue(self, position: int) -> None:
        """The GEMM moves up to its producer, since the calls between them may read the producer's other results."""
        producer = self._spec(position)
        if not isinstance(producer, _PRODUCERS):
            return
        readers = [reader for reader in self._readers(position) if isinstance(self._spec(reader), specs.Gemm)]
        gemm = self._spec(readers[0]) if readers else None
        if not isinstance(gemm, specs.Gemm) or gemm.outputs_only:
            return
        if not all(buffer.transient for buffer in self._call(readers[0]).writes):
            return
        is_norm = isinstance(producer, specs.RmsNorm)
        # Of the other producers, no one block has the whole result to store.
        if not is_norm and len(self._readers(position)) + _writes_floats(producer) > 1:
            return
        if isinstance(gemm, specs.GroupedGemm) and not (gemm.per_expert_inputs and isinstance(producer, specs.Swiglu)):
            return
        nbytes = produced_segments(producer, gemm) * _segment_input_bytes(producer)
        if nbytes <= 1024 * _max_prologue_kib(self._config):
            self._fuse(Prologue(producer, gemm, 1, has_other_readers=len(readers) > 1), position, readers[0])

    def _epilogue(self, position: int) -> None:
        readers = self._readers(position)
        if len(readers) != 1 or readers[0] >= self._length:
            return
        producer, consumer = self._spec(position), self._spec(readers[0])
        if isinstance(producer, ConvRecurrence) and isinstance(consumer, specs.GatedRmsNorm):
            # A column has one counter, so only one segment may read it.
            width = consumer.shape.value_size
            is_wanted = self._settings.gate_epilogue and consumer.shape.norm_size <= SEGMENT
        elif type(producer) is specs.Gemm and isinstance(consumer, specs.Swiglu):
            outputs = sum(each.outputs for each in producer.matrices)
            is_all_of_it = consumer.groups == 1 and outputs == consumer.inputs * consumer.width
            width, is_wanted = consumer.width, self._settings.swiglu_epilogue and is_all_of_it
            is_wanted &= not producer.outputs_only and producer.batch == 1
        else:
            return
        if is_wanted:
            counters = self._counters("epilogue", ceil_div(width, SEGMENT))
            self._fuse(Epilogue(producer, consumer, self._max_tokens), position, readers[0], counters)

    def _shared_expert(self, position: int) -> None:
        """Pairs the two down projections that an MoE combine reads, and their activations if those are calls."""
        if self._call(position).kernel.template != "moe_combine":
            return
        writers = self._writers(position)
        routed = [each for each in writers if isinstance(self._gemm(each), specs.GroupedGemm)]
        shared = [
            each for each in writers if type(self._gemm(each)) is specs.Gemm and self._readers(each) == [position]
        ]
        if len(routed) != 1 or len(shared) != 1:
            return
        activations = [
            writer
            for down in (*shared, *routed)
            for writer in self._writers(down)
            if isinstance(self._spec(writer), specs.Swiglu) and self._readers(writer) == [down]
        ]
        # Each pair runs where its later call was, so the first pair still precedes the second.
        for first, second in [(*shared, *routed), *([activations] if len(activations) == 2 else [])]:
            spec = Concurrent(self._spec(first), self._spec(second), self._max_tokens)
            name = "moe_down_gemms" if first in shared else "moe_activations"
            self._fuse(spec, first, second, name=name, at=max(first, second))

    def _cache_writes(self, position: int) -> None:
        """Joins a write to a cache of rows with the next call, if that is another. The result may join a third."""
        following = next((each for each in range(position + 1, self._length) if self._calls[each]), None)
        if following is None or not all(_writes_rows(self._spec(each)) for each in (position, following)):
            return
        if self._call(position).writes.isdisjoint(self._call(following).reads):
            spec = Concurrent(self._spec(position), self._spec(following), self._max_tokens)
            self._fuse(spec, position, following, name="cache_writes", at=following)

    def _fuse(
        self, spec: Fused, first: int, second: int, *counters: Buffer, name: str | None = None, at: int | None = None
    ) -> None:
        parts = self._call(first), self._call(second)
        fused = self._plan.fused_call(spec, name or "_".join(part.kernel.name for part in parts), parts, counters)
        for position, part in zip((first, second), parts, strict=True):
            self._calls[position] = None
            for buffer in part.reads | part.writes:
                self._users[buffer].discard(position)
        position = first if at is None else at
        self._calls[position] = fused
        self._register(position, fused)

    def _register(self, position: int, call: Call) -> None:
        for buffer in call.reads | call.writes:
            if buffer.transient:
                self._users[buffer].add(position)

    def _counters(self, name: str, per_sequence: int) -> Buffer:
        counters = self._plan.named(SCRATCH, f"{name} counters", WORD_BYTES * per_sequence * self._max_tokens)
        if counters not in self._plan.counters:
            self._plan.counters.append(counters)
        return counters

    def _call(self, position: int) -> Call:
        call = self._calls[position]
        assert call
        return call

    def _spec(self, position: int) -> KernelSpec:
        return self._call(position).kernel.spec

    def _gemm(self, position: int) -> KernelSpec:
        """Returns the call's spec, or with a prologue that of its GEMM."""
        spec = self._spec(position)
        return spec.second if isinstance(spec, Prologue) else spec

    def _readers(self, position: int) -> list[int]:
        """Lists the later calls that read a result of this one."""
        pairs = ((buffer, user) for buffer in self._call(position).writes for user in self._users[buffer])
        return sorted({user for buffer, user in pairs if user > position and buffer in self._call(user).reads})

    def _writers(self, position: int) -> list[int]:
        pairs = ((buffer, user) for buffer in self._call(position).reads for user in self._users[buffer])
        return sorted({user for buffer, user in pairs if user < position and buffer in self._call(user).writes})


_PRODUCERS = specs.RmsNorm | specs.Swiglu | specs.Quantize | specs.GatedRmsNorm | specs.AttentionMerge
_PREFILL_ONLY = specs.W8A8Kernel | specs.DeltaChunkPrepare | specs.DeltaChunkScan


def _max_prologue_kib(config: Config) -> int:
    if (kib := config.kernels.gpu.fusion.prologue_kib) is not None:
        return kib
    return 32 if config.hardware.dependent_launch and not config.megakernel.enabled else 128


def _writes_rows(spec: KernelSpec) -> bool:
    return _writes_rows(spec.second) if isinstance(spec, Concurrent) else spec.template in ("store_rows", "compress")


def _writes_floats(producer: _PRODUCERS) -> bool:
    return not isinstance(producer, specs.Quantize) and producer.writes_fp32


def _segment_input_bytes(producer: _PRODUCERS) -> int:
    """Returns what the producer reads for one segment of one token."""
    vectors = producer.source.split_k
    match producer:
        case specs.RmsNorm():
            vectors += producer.sublayer.split_k
        case specs.Swiglu():
            vectors *= producer.inputs
        case specs.GatedRmsNorm():
            vectors = (vectors + 1) * ceil_div(producer.shape.norm_size, SEGMENT)
        case specs.AttentionMerge():
            vectors += ceil_div(producer.kv_split.splits + 1, 2)  # in fp16
    return WORD_BYTES * SEGMENT * vectors
