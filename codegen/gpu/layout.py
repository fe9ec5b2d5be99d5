"""The sizes of the layouts in templates/gpu/tiles/, which the plan needs in order to allocate memory."""

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from luce.codegen.formats import Encoding, codebook_of, encoding_for, packed_block_bytes
from luce.codegen.plan import ceil_div, round_up
from luce.conf.schema import Config
from luce.conf.schema.hardware import Matrix
from luce.models.tensor import Tensor

# The values that one warp of an elementwise op takes, which is also the K of a quantized weight tile.
SEGMENT = 256
# The outputs of a weight tile.
TILE_N = 16
# The bytes of one token's activations in one K tile.
ACTIVATION_STRIDE = {Encoding.Q256: 304, Encoding.Q32: 336, Encoding.FLOAT: 272}
# The same in the tiled layout, which has int8 codes, their sums and a scale.
TILED_ACTIVATION_BYTES = 292
# Up to this many tokens, attention's number of KV splits is fixed, so its results are batch invariant.
SPLIT_TOKENS = 64
CHUNK_TOKENS = 16
MBARRIER_BYTES = 8
# A stage that holds tiled activations is aligned to their swizzle pattern, and the mbarriers take one more such unit.
SWIZZLE_BYTES = 1024
# For each of LUCE_MAX_TREE_TOKENS, a luce_token and its place in the recurrence's order. A static_assert checks it.
TREE_BYTES = 128 * (36 + 4)


def mma_tokens(matrix: Matrix) -> int:
    """Returns the number of tokens that one MMA instruction takes."""
    return 16 if matrix in (Matrix.wmma_rdna3, Matrix.wmma_rdna4) else 8


def tile_tokens(head_dim: int) -> int:
    """Returns the tokens of a KV tile. With 32 tokens of a larger head, one pipeline stage would exceed 64 KiB."""
    return 32 if head_dim <= SEGMENT else 16


def k_tiles_per_segment(encoding: Encoding) -> int:
    return 2 if encoding is Encoding.FLOAT else 1


def tile_bytes(kind: GGMLQuantizationType) -> int:
    """Returns the size of a repacked weight tile. Every floating-point type is stored as fp16."""
    block, _ = GGML_QUANT_SIZES[kind]
    return TILE_N * (SEGMENT if block == 1 else SEGMENT // block * packed_block_bytes(kind, on_cpu=False))


def codebook_bytes(kind: GGMLQuantizationType) -> int:
    return 4 * len(codebook_of(kind))


def segment_bytes(kind: GGMLQuantizationType) -> int:
    """Returns the size of the weight tiles that cover one segment of K."""
    return tile_bytes(kind) * k_tiles_per_segment(encoding_for(kind))


def packed_bytes(matrix: Tensor) -> int:
    tiles = matrix.matrices * ceil_div(matrix.outputs, TILE_N)
    return tiles * ceil_div(matrix.inputs, SEGMENT) * segment_bytes(matrix.type)


def activation_bytes(encoding: Encoding, width: int, tokens: int) -> int:
    return ceil_div(width, SEGMENT) * k_tiles_per_segment(encoding) * tokens * ACTIVATION_STRIDE[encoding]


def tiled_tokens(config: Config) -> int:
    """Returns the rows of tiled activations, which are whole blocks of every GEMM that reads them."""
    return round_up(config.batch.tokens, config.kernels.gpu.w8a8.block_m)


def chunk_bytes(key_dim: int, heads: int = 1) -> int:
    """Returns sizeof(PreparedChunk): the keys and queries, and each head's matrices T and P and its two decays."""
    return 2 * CHUNK_TOKENS * ((2 * key_dim + 16) + heads * (2 * CHUNK_TOKENS + 16 + 4))
