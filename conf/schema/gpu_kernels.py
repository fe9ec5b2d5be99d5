"""Template parameters of the GPU kernels. A hardware config gives starting values, and `luce tune` searches them.

In a GEMM, M counts tokens and N counts output features. A tile is 16 output features of a weight matrix.
"""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt


def _power_of_two(value: int) -> int:
    if value.bit_count() != 1:
        raise ValueError("it should be a power of two")
    return value


# The widest wgmma that a kernel may use. A wider one's accumulators would not fit in the registers.
MAX_WGMMA_N = 192

Warps = Annotated[int, Field(ge=1, le=32)]
PowerOfTwo = Annotated[int, Field(ge=1), AfterValidator(_power_of_two)]


@dataclass
class SmallMGemm:
    """This GEMM serves decode and tree verification (M up to 64). The planner spreads its tiles over all SMs."""

    # The tiles per thread block. The planner assumes that fewer than `min_tiles` are no faster, and uses split-K.
    min_tiles: Warps = 8
    max_tiles: Warps = 18
    # The max tiles when M is above 32, where more warps would leave a thread too few registers for its accumulators.
    wide_tiles: Warps = 12
    # The max warps per thread block. With more tiles than this, each warp computes several.
    max_warps: Warps = 18
    # The resident thread blocks per SM. Without cp.async, one block computes while the others load.
    blocks_per_sm: PositiveInt = 1
    # The roofline's ridge point: the M at which a tile's arithmetic takes as long as loading its weights.
    balanced_tokens: PositiveInt = 32
    # Shared memory for the pipeline stages. What they leave of the SM's shared memory lets other kernels overlap.
    shared_kib: PositiveInt = 144
    # Further shared memory, where there is room, for copies of an IQ type's codebook, which avoid bank conflicts.
    codebook_kib: NonNegativeInt = 32
    # GEMMs with an M up to this keep the same split-K, so that they fill the GPU and round as small-M GEMMs do.
    split_k_tokens: Annotated[int, Field(ge=64)] = 256
    # With at least this many accumulators per thread, scheduling barriers separate the parts of a mainloop iteration.
    # They keep the compiler from reordering across the parts, which saves registers.
    barrier_accumulators: PositiveInt = 32
    # Without dependent launch, a block requests this much of its weights before its activations, which would queue
    # behind more. 0 is no limit.
    prefetch_kib: NonNegativeInt = 64
    # Where the previous op may still be running, a block has this much of its weights in flight. 0 is no limit.
    prefetch_in_flight_kib: NonNegativeInt = 16
    # A block has no more tiles than leave room for this many pipeline stages, or for two when M is above 24.
    min_stages: Annotated[int, Field(ge=2, le=8)] = 3
    # Whether weights are loaded with L2's evict-first policy, in passes that read them only once.
    evict_first: bool = True


@dataclass
class LargeMGemm:
    """This GEMM serves prefill. A thread block is `n_warps` x `m_warps` warps.

    Each warp computes `warp_tiles` tiles for `warp_m` tokens.
    """

    n_warps: Warps = 4
    m_warps: Warps = 2
    warp_tiles: Annotated[int, Field(ge=1, le=4)] = 2
    warp_m: Annotated[int, Field(ge=16, multiple_of=16)] = 32
    # The max pipeline stages. There are fewer where shared memory is short.
    stages: PositiveInt = 3
    # This means the same as in SmallMGemm.
    barrier_accumulators: PositiveInt = 128


@dataclass
class MidMGemm(LargeMGemm):
    """This GEMM serves an M of one thread block, where a partial last wave would leave most SMs idle.

    The planner picks the number of warps along N, up to `n_warps`, that loses the least to wave quantization.
    """

    enabled: bool = False
    n_warps: Warps = 3
    m_warps: Warps = 4


@dataclass
class WarpgroupGemm:
    """On Hopper, this GEMM serves super-block types (K-quants and I-quants) in passes of a few dozen tokens.

    It takes the place of the small-M GEMM from `min_tokens` up, with equal results, and then of the mid-M GEMM.
    """

    enabled: bool = True
    min_tokens: Annotated[int, Field(ge=24, le=64)] = 32
    # Shared memory for the pipeline stages.
    shared_kib: PositiveInt = 200


@dataclass
class W8A8Gemm:
    """This GEMM serves long prefills of super-block types, on Ampere and later.

    Each pass first requantizes the weights to int8 with one scale for each 256, which costs a pass over memory.
    """

    enabled: bool = True
    # The smallest pass for which the faster GEMM repays the requantization.
    min_tokens: PositiveInt = 1536
    block_m: Annotated[int, Field(ge=128, le=192, multiple_of=64)] = 128
    block_n: Annotated[int, Field(ge=64, le=MAX_WGMMA_N, multiple_of=32)] = 128
    # The max pipeline stages. There are fewer where shared memory is short.
    stages: Annotated[int, Field(ge=2, le=8)] = 6


@dataclass
class GroupedGemm:
    """This GEMM serves the experts of an MoE layer.

    A thread block has a small M of one MMA fragment, or in large passes about the M that `large_m` gives it.
    """

    # The tiles of a small-M thread block, with one warp for each, and its pipeline stages.
    tiles: Warps = 4
    stages: PositiveInt = 5
    # Small-M thread blocks are used while an expert gets no more tokens than this on average.
    small_m_tokens: PositiveInt = 8
    # The max M of a large-M thread block, and of one of its warps.
    large_block_m: PositiveInt = 64
    warp_m: Annotated[int, Field(ge=16, multiple_of=16)] = 32
    # The stages for one token, whose few blocks must each have more in flight to saturate the memory.
    decode_stages: PositiveInt = 8


@dataclass
class AttentionBlock:
    """A thread block takes `query_warps` x 16 queries, and splits the head dimension over `dim_warps` warps.

    Splitting the head dimension saves registers, but repeats work.
    """

    query_warps: Warps = 4
    dim_warps: Annotated[PowerOfTwo, Field(le=4)] = 2
    stages: PositiveInt = 2


@dataclass
class TransposedAttention:
    """This kernel serves heads of 128 and 256 on Ampere and later, unless a Megakernel has other than eight warps."""

    enabled: bool = True
    # The KV splits in a pass of up to 64 tokens. If unset, there are as many as give each SM one thread block.
    splits: Annotated[int, Field(ge=1, le=128)] | None = None
    # The max queries (tokens times the heads of a GQA group) of a thread block.
    max_queries: Annotated[int, Field(ge=16, le=MAX_WGMMA_N, multiple_of=16)] = 144
    stages: PositiveInt = 2
    # With wgmma and a quantized cache, tiles arrive by TMA, and the two warpgroups alternate as in FlashAttention-3.
    ping_pong: bool = True
    # Without wgmma, quantized keys meet int8 queries in int8 MMAs.
    int8_queries: bool = True
    # Without wgmma, each tile of quantized values is summed in fp16 accumulators, and the tiles in fp32.
    # Values then saturate at about 1,000.
    fp16_accumulators: bool = False


@dataclass
class LatentAttention:
    """This kernel serves multi-head latent attention (MLA)."""

    # A thread block takes this many times 16 queries, and has four warps for each 16. Passes of up to
    # `attention.decode_tokens` tokens use the first setting. With more than 2, a thread spills a few registers.
    decode_query_warps: Annotated[int, Field(ge=1, le=8)] = 2
    prefill_query_warps: Annotated[int, Field(ge=1, le=8)] = 3
    # The max pipeline stages. There are fewer where shared memory is short.
    stages: PositiveInt = 4
    # The KV splits in a pass of up to 64 tokens. If unset, there are about as many as fill the GPU for one token.
    splits: Annotated[int, Field(ge=1, le=256)] | None = None
    # On Ampere and later, each tile of a quantized cache is summed in fp16 accumulators, and the tiles in fp32.
    # Cached values then saturate at about 2,000.
    fp16_accumulators: bool = False


@dataclass
class CompressedAttention:
    """These kernels serve DeepSeek V4's attention over a window and compressed entries, and its indexer."""

    # A thread block takes this many times 16 heads of one token, and has four warps for each 16.
    query_warps: Annotated[int, Field(ge=1, le=2)] = 2
    # The max pipeline stages. There are fewer where shared memory is short.
    stages: PositiveInt = 3
    # The max KV splits in a pass of up to 64 tokens. A token has 20 KV tiles in a layer with an indexer.
    splits: Annotated[int, Field(ge=1, le=64)] = 10
    # The max thread blocks that score one token's entries. One more block then merges the top-k of each.
    indexer_splits: Annotated[int, Field(ge=1, le=256)] = 16


@dataclass
class AttentionKernels:
    """The first four settings are those of the general kernel, which runs wherever the transposed one does not."""

    # Split-KV (flash-decoding): the thread blocks that share one head's keys in a pass of up to 64 tokens.
    splits: Annotated[int, Field(ge=1, le=128)] = 16
    # Passes of up to `decode_tokens` tokens use the `decode` thread block, and larger ones use `prefill`.
    decode_tokens: PositiveInt = 64
    decode: AttentionBlock = field(default_factory=lambda: AttentionBlock(query_warps=3, dim_warps=2))
    prefill: AttentionBlock = field(default_factory=lambda: AttentionBlock(query_warps=6, dim_warps=1))
    transposed: TransposedAttention = field(default_factory=TransposedAttention)
    # In a pass of up to 64 tokens, a tree's nodes get the results of plain decoding, to the bit.
    exact_trees: bool = True
    # Each KV split first takes this many consecutive tiles, so that a short context is spread over fewer splits.
    run_tiles: Annotated[int, Field(ge=1, le=16)] = 2
    latent: LatentAttention = field(default_factory=LatentAttention)
    compressed: CompressedAttention = field(default_factory=CompressedAttention)


@dataclass
class Recurrence:
    """This is the recurrent form of DeltaNet and Mamba-2.

    A lane holds an eighth of `columns` columns of the state. Shared memory stages up to `chunk` tokens at a time.
    """

    warps: PowerOfTwo = 8
    columns: Annotated[PowerOfTwo, Field(le=4)] = 2
    chunk: PowerOfTwo = 32
    # The columns in a pass of several sequences' trees, which is bound by throughput rather than by latency.
    batch_columns: Annotated[PowerOfTwo, Field(le=4)] | None = None


@dataclass
class Chunks:
    """This is the chunked form of DeltaNet and Mamba-2, for prefill. A warp takes 16 columns of the state."""

    # A sequence with more tokens than this in a pass uses it. Shorter ones round exactly as token-by-token decode does.
    threshold_tokens: Annotated[int, Field(ge=32)] = 64
    warps: PowerOfTwo = 4
    stages: Annotated[int, Field(ge=2)] = 4


@dataclass
class Fusion:
    """These fusions save kernel launches in a pass of few tokens (codegen/gpu/fusion.py). None changes a result."""

    # The largest pass that has any of them. 0 turns them all off.
    max_tokens: Annotated[int, Field(ge=0, le=32)] = 32
    # For one token, every block of a GEMM runs the op before it, if that op reads at most this much for the block.
    # If unset it is 128, or 32 with dependent launch, where the launch that this saves costs less.
    prologue_kib: NonNegativeInt | None = None
    # The convolution and recurrence of DeltaNet or Mamba-2 are one kernel.
    delta_net: bool = True
    # DeltaNet's gated norm is that kernel's epilogue, and SwiGLU that of the gate and up GEMM.
    # On an H100, an epilogue's counters cost more than the launch that it saves.
    gate_epilogue: bool = False
    swiglu_epilogue: bool = False
    # The shared expert's down projection runs in one grid with the routed experts'.
    shared_expert: bool = True
    # DeepSeek V4's window and its two compressors write their caches in one grid.
    cache_writes: bool = True


@dataclass
class EncoderKernels:
    """These serve a vision encoder, which has a build of its own."""

    # The max patches of a pass. Fewer take less scratch memory, and return to the scheduler sooner.
    chunk_patches: Annotated[int, Field(ge=64, le=16384, multiple_of=64)] = 2048
    # Whether the GEMMs and attention use Hopper's wgmma. The GEMM's thread block is then `block_n` x `block_m`.
    warpgroup_mma: bool = True
    block_n: Annotated[int, Field(ge=128, le=192, multiple_of=64)] = 192
    block_m: Annotated[int, Field(ge=128, le=MAX_WGMMA_N, multiple_of=64)] = 192
    # A thread block of attention takes this many times 16 queries.
    query_warps: Annotated[int, Field(ge=4, le=16, multiple_of=4)] = 8
    # The max pipeline stages. There are fewer where shared memory is short.
    stages: Annotated[int, Field(ge=3, le=8)] = 4


@dataclass
class GpuKernels:
    small_m: SmallMGemm = field(default_factory=SmallMGemm)
    mid_m: MidMGemm = field(default_factory=MidMGemm)
    large_m: LargeMGemm = field(default_factory=LargeMGemm)
    experts: GroupedGemm = field(default_factory=GroupedGemm)
    attention: AttentionKernels = field(default_factory=AttentionKernels)
    recurrence: Recurrence = field(default_factory=Recurrence)
    chunks: Chunks = field(default_factory=Chunks)
    # The warps per thread block of RMSNorm, of the sampler, and of the elementwise ops.
    norm_warps: Warps = 20
    sampler_warps: Warps = 16
    elementwise_warps: Warps = 4
    # On NVIDIA, widens a quantization group's scale with one permute. That takes registers, and makes sm_86 spill.
    permute_scales: bool = False
    # Passes of up to this many tokens replay a CUDA or HIP graph. Each size of pass is captured when it first occurs.
    graph_tokens: Annotated[int, Field(ge=64, le=256)] = 128
    warpgroup: WarpgroupGemm = field(default_factory=WarpgroupGemm)
    w8a8: W8A8Gemm = field(default_factory=W8A8Gemm)
    fusion: Fusion = field(default_factory=Fusion)
    encoder: EncoderKernels = field(default_factory=EncoderKernels)
