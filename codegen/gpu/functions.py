"""The thread blocks of every GPU kernel but the GEMMs and attention, for each range of token counts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from luce.codegen.gpu import specs
from luce.codegen.gpu.layout import CHUNK_TOKENS, SEGMENT, TREE_BYTES, chunk_bytes
from luce.codegen.kernel_spec import PortableSpec
from luce.codegen.lowering.hyper_connections import STREAM_SPLIT_COLUMNS, ProjectStreams
from luce.codegen.plan import Kernel, ceil_div
from luce.conf.schema import Config
from luce.conf.schema.gpu_kernels import Recurrence
from luce.errors import LuceError

ANY_TOKENS = 2**31 - 1
MAX_WARPS = 32
# An SM's registers are divided among four sub-partitions, as its warps are. One thread can address at most 255.
SM_REGISTERS = 65536
# The registers that a thread needs besides the accumulators and operands that `live_registers` counts.
SPARE_REGISTERS = 24
# The most floats of a recurrent state that a lane has registers for.
MAX_LANE_STATE = 64
# An accepted path is short, and a small window lets more blocks of its commit share an SM.
COMMIT_WINDOW = 16
# The shared memory in which the warps of a portable op combine a reduction (templates/gpu/thread_group.h).
REDUCTION_BYTES = 256
# The part of Sample::Shared whose size does not depend on the vocabulary (templates/gpu/ops/sample.h).
SAMPLER_FIXED_BYTES = 15120
# A block of the logits processor takes about this many segments, and a warp at most a quarter of them.
PROCESSOR_SEGMENTS = 16
# So many warps share 16 queries of a large head, and divide its dimensions (templates/gpu/tiles/partial_scores.h).
DIM_WARPS = 4
COMPRESSED_TILE_KEYS = 32
# A block of the mixing GEMM has this many warps, and takes this many tokens.
PROJECT_WARPS, PROJECT_TOKENS = 8, 16


@dataclass(frozen=True)
class Function:
    """One __global__ function: a kernel, specialized for passes of up to `max_tokens` tokens."""

    name: str
    max_tokens: int
    warps: int
    shared_bytes: int = 0
    # These are added to the kernel's spec.
    constants: Mapping[str, object] = field(default_factory=dict)
    # The registers that each thread keeps live throughout.
    live_registers: int = 0
    # The settings that an error names if the function does not fit the GPU.
    settings: str = "kernels.gpu"
    # With fewer tokens than this, the function has no work.
    min_tokens: int = 1
    # Whether `max_tokens` counts only the outputs. It does not for the final RMSNorm, which reads all tokens' partials.
    outputs_only: bool = False
    # The blocks per SM in __launch_bounds__. Without that hint, the compiler would spill to raise the occupancy.
    resident_blocks: int = 1
    # Whether one launch serves several calls of the commit, whose operands then lie in device memory.
    is_batched: bool = False

    @property
    def symbol(self) -> str:
        """The suffix keeps a kernel such as `add` or `scale` apart from the functions of the C library and of CUDA."""
        return f"{self.name}_kernel"

    def fits_shared_memory(self, config: Config) -> bool:
        return self.shared_bytes <= 1024 * config.hardware.shared_kib

    def require_fit(self, config: Config) -> None:
        max_registers = min(255, SM_REGISTERS // 4 // 32 // ceil_div(self.warps, 4))
        for what, needed, limit in [
            ("warps", self.warps, MAX_WARPS),
            ("bytes of shared memory", self.shared_bytes, 1024 * config.hardware.shared_kib),
            ("registers a thread", self.live_registers + SPARE_REGISTERS, max_registers),
        ]:
            if needed > limit:
                raise LuceError(
                    f"kernel {self.name} needs {needed} {what}, and {config.hardware.name} allows {limit}; "
                    f"choose smaller values under {self.settings}"
                )


def functions_of(kernel: Kernel, config: Config) -> list[Function]:
    tuning = config.kernels.gpu
    match kernel.spec:
        case specs.DeltaRecurrent(shape=shape, commit=True):
            recurrence = replace(tuning.recurrence, chunk=min(tuning.recurrence.chunk, COMMIT_WINDOW))
            return [replace(recurrence_function(kernel.name, shape, recurrence, may_branch=False), is_batched=True)]
        case specs.DeltaRecurrent(shape=shape):
            return _recurrences(kernel.name, shape, config)
        case specs.KvCommit():
            return [Function(kernel.name, ANY_TOKENS, tuning.elementwise_warps, is_batched=True)]
        case specs.DeltaChunkPrepare(shape=shape) | specs.DeltaChunkScan(shape=shape):
            return [_chunked(kernel, shape, config)]
        case PortableSpec() as spec:
            shared_bytes, is_commit = spec.shared_bytes + REDUCTION_BYTES, bool(spec.constants().get("is_commit"))
            return [Function(kernel.name, ANY_TOKENS, spec.warps, shared_bytes, is_batched=is_commit)]
        case specs.RmsNorm(width=width):
            segments = ceil_div(width, SEGMENT)
            return [Function(kernel.name, ANY_TOKENS, min(tuning.norm_warps, segments), 8 * segments)]
        case ProjectStreams(streams=streams, outputs=outputs):
            shared_bytes = 4 * PROJECT_TOKENS * streams.count * STREAM_SPLIT_COLUMNS if outputs else 0
            return [Function(kernel.name, ANY_TOKENS, PROJECT_WARPS, shared_bytes, {"block_tokens": PROJECT_TOKENS})]
        case specs.CollapseStreams(streams=streams):
            segments = ceil_div(streams.size, SEGMENT)
            return [Function(kernel.name, ANY_TOKENS, min(tuning.norm_warps, segments), 4 * segments)]
        case specs.CompressedAttention(heads=heads):
            return [_compressed_attention(kernel.name, heads, config)]
        case specs.LogitsProcessor():
            warps = tuning.elementwise_warps
            segments = max(1, PROCESSOR_SEGMENTS // max(4, warps))
            shared_bytes = 8 * SEGMENT * warps * segments
            return [Function(kernel.name, ANY_TOKENS, warps, shared_bytes, {"warp_segments": segments})]
        case specs.Sample(vocab_size=vocab_size):
            shared_bytes = SAMPLER_FIXED_BYTES + 8 * ceil_div(vocab_size, SEGMENT)
            return [Function(kernel.name, ANY_TOKENS, tuning.sampler_warps, shared_bytes)]
    return [Function(kernel.name, ANY_TOKENS, tuning.elementwise_warps)]


def _compressed_attention(name: str, heads: specs.Heads, config: Config) -> Function:
    tuning, available = config.kernels.gpu.attention.compressed, 1024 * config.hardware.shared_kib
    stage, scores = heads.tile_tokens * (2 * heads.head_dim + 16), 4 * DIM_WARPS * 16 * heads.tile_tokens
    query_warps = max(1, min(tuning.query_warps, ceil_div(heads.heads, 16), (available - stage) // scores))
    max_stages = tuning.stages if config.hardware.async_copy else 1
    stages = max(1, min(max_stages, (available - query_warps * scores) // stage))
    return Function(
        name,
        ANY_TOKENS,
        query_warps * DIM_WARPS,
        stages * stage + query_warps * scores,
        {"query_warps": query_warps, "stages": stages},
        # A thread holds its share of Q in fp16, and of the output and the scores in fp32.
        live_registers=3 * heads.head_dim // 4 // DIM_WARPS + heads.tile_tokens // 2,
        settings="kernels.gpu.attention.compressed",
    )


def _recurrences(name: str, shape: specs.DeltaShape, config: Config) -> list[Function]:
    tuning = config.kernels.gpu.recurrence
    while tuning.chunk > 1 and not recurrence_function(name, shape, tuning).fits_shared_memory(config):
        tuning = replace(tuning, chunk=tuning.chunk // 2)
    function = recurrence_function(name, shape, tuning)
    batch_columns = min(tuning.batch_columns or 0, MAX_LANE_STATE * 8 // shape.key_dim)
    if batch_columns <= tuning.columns or config.batch.tokens <= shape.chunked_threshold:
        return [function]
    batch = recurrence_function(f"{name}_batch", shape, replace(tuning, columns=batch_columns))
    return [replace(function, max_tokens=shape.chunked_threshold), batch]


def recurrence_columns(shape: specs.DeltaShape, tuning: Recurrence) -> int:
    """Returns the columns of the state that one block has. A warp must be able to convolve that many channels."""
    warp_columns = 4 * tuning.columns
    max_warps = min(tuning.warps, shape.key_dim // warp_columns)
    return warp_columns * largest_divisor(shape.value_dim // warp_columns, max_warps)


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def staged_token_bytes(shape: specs.DeltaShape, tuning: Recurrence) -> int:
    return 4 * (2 * shape.key_dim + recurrence_columns(shape, tuning) + 4)


def recurrence_function(name: str, shape: specs.DeltaShape, tuning: Recurrence, *, may_branch: bool = True) -> Function:
    """Only for trees that may branch does a thread keep the committed state."""
    warps = recurrence_columns(shape, tuning) // (4 * tuning.columns)
    return Function(
        name,
        ANY_TOKENS,
        warps,
        tuning.chunk * staged_token_bytes(shape, tuning) + TREE_BYTES,
        {"active_warps": warps, "columns": tuning.columns, "window": tuning.chunk, "may_branch": may_branch},
        live_registers=(2 * tuning.columns + 1) * shape.key_dim // 8,
        settings="kernels.gpu.recurrence",
    )


def _chunked(kernel: Kernel, shape: specs.DeltaShape, config: Config) -> Function:
    tuning = config.kernels.gpu.chunks
    if isinstance(kernel.spec, specs.DeltaChunkPrepare):
        gates_bytes = 4 * CHUNK_TOKENS * (CHUNK_TOKENS + 3 * shape.chunk_heads)
        shared_bytes = chunk_bytes(shape.key_dim, shape.chunk_heads) + gates_bytes
        return Function(kernel.name, ANY_TOKENS, 1, shared_bytes, min_tokens=shape.chunked_threshold + 1)
    # The blocks divide a head evenly, so a head of 80 columns gets five warps where four are asked for.
    head_warps = shape.value_dim // 16
    warps = head_warps // largest_divisor(head_warps, max(1, head_warps // tuning.warps))
    stage = chunk_bytes(shape.key_dim) + 4 * CHUNK_TOKENS * (16 * warps + 4)
    stages = max(2, min(tuning.stages, 1024 * config.hardware.shared_kib // stage))
    return Function(
        kernel.name,
        ANY_TOKENS,
        warps,
        stages * stage,
        {"stages": stages},
        live_registers=shape.key_dim // 2,
        settings="kernels.gpu.chunks",
        min_tokens=shape.chunked_threshold + 1,
    )
