"""Random weights in a model's exact shapes and types. A step costs the same as with the real weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize, quantize, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.header import Header
from luce.models.gguf.quant_mix import is_vector
from luce.models.gguf.writing import Advance, Pieces, write_gguf
from luce.models.network import Network
from luce.models.ngrams import FP8_BLOCK
from luce.models.ops.attention import Attention, Rope
from luce.models.ops.moe import Route
from luce.models.ops.norms import RmsNorm
from luce.models.tensor import Tensor
from luce.models.text.dummy import MIN_VOCAB, dummy_tokenizer_metadata

DESCRIPTION = "Random weights"
# A large matrix is assembled from runs of values in a pool that fits in the CPU's cache, so only the disk limits it.
RUN = 256
POOL_RUNS = 4096
PIECE_RUNS = 16384


@dataclass(frozen=True)
class Scales:
    """The place of a quant block's fp16 scale. The block's other bytes may be random."""

    offset: int = 0
    # For types with a second fp16 field, the min: the ratio of min to scale that centres the values on zero.
    shift: float | None = None


SCALES = {
    Type.Q8_0: Scales(),
    Type.Q4_0: Scales(),
    Type.Q5_0: Scales(),
    Type.IQ4_NL: Scales(),
    Type.IQ4_XS: Scales(),
    **dict.fromkeys((Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S, Type.MXFP4), Scales()),
    **dict.fromkeys((Type.IQ1_S, Type.NVFP4), Scales()),
    Type.IQ1_M: Scales(offset=54),
    Type.Q3_K: Scales(offset=108),
    Type.Q6_K: Scales(offset=208),
    Type.Q2_K: Scales(offset=80, shift=1.5),
    Type.Q4_1: Scales(shift=-7.5),
    Type.Q5_1: Scales(shift=-15.5),
    Type.Q4_K: Scales(shift=7.5),
    Type.Q5_K: Scales(shift=15.5),
}


def write_synthetic(
    header: Header, path: Path, seed: int = 0, advance: Advance | None = None, extra_controls: Sequence[str] = ()
) -> None:
    """A header with no tokenizer gets the dummy tokenizer. The same header and seed give the same file."""
    vocab = header.tensors["token_embd.weight"].shape[0]
    tokenizer = (
        dummy_tokenizer_metadata(vocab, extra_controls) if vocab >= MIN_VOCAB else {"tokenizer.ggml.model": "none"}
    )
    if "tokenizer.ggml.model" in header.metadata:
        tokenizer = {}
    kept = {k: v for k, v in header.metadata.items() if k.startswith((f"{header.architecture}.", "tokenizer."))}
    metadata = {**kept, **tokenizer, "general.description": DESCRIPTION}
    rng, factors, tables = np.random.default_rng(seed), {}, {}
    with suppress(LuceError):  # a drafter, or a model that luce cannot run
        network = network_of(header)
        factors, tables = vector_factors(network), random_token_tables(rng, network)
    pieces = random_pieces(rng, factors, tables)
    write_gguf(replace(header, metadata=metadata), Path(path), pieces, advance)


def vector_factors(network: Network) -> dict[str, float]:
    """Where attention has a softmax scale of its own, the keys' norm weights restore the usual spread of scores.

    A trained model's norm weights make up for that scale in the same way.
    """
    factors = {}
    for attention in network.find(Attention):
        keys = attention.k.x if isinstance(attention.k, Rope) else attention.k
        if attention.scale and isinstance(keys, RmsNorm) and keys.weight:
            factors[keys.weight.name] = attention.head_dim**-0.5 / attention.scale
    return factors


def random_token_tables(rng: np.random.Generator, network: Network) -> dict[str, NDArray[np.uint8]]:
    """Returns the bytes of each table of hash routing. As in a trained model, a token's experts are distinct."""
    tables = {}
    for route in network.find(Route):
        if table := route.token_table:
            steps = rng.integers(1, route.experts // route.top_k, table.shape, endpoint=True)
            experts = (rng.integers(route.experts, size=(len(steps), 1)) + steps.cumsum(axis=1)) % route.experts
            tables[table.name] = experts.astype(np.int32).reshape(-1).view(np.uint8)
    return tables


def random_fp8_rows(rng: np.random.Generator, rows: int, row_bytes: int) -> NDArray[np.uint8]:
    """Returns rows of an Engram table in FP8, with values near 1."""
    size = row_bytes * FP8_BLOCK // (FP8_BLOCK + 1)
    # Clearing one bit of the exponent avoids E4M3's NaN.
    codes = rng.integers(256, size=(rows, size), dtype=np.uint8) & 0xBF
    return np.hstack([codes, rng.integers(126, 130, (rows, row_bytes - size), np.uint8)]).reshape(-1)


def random_pieces(
    rng: np.random.Generator,
    factors: Mapping[str, float] | None = None,
    fixed: Mapping[str, NDArray[np.uint8]] | None = None,
) -> Pieces:
    """`fixed` has the bytes of tensors that are no weights."""

    @cache
    def pool(kind: Type, inputs: int) -> NDArray[np.uint8]:
        return random_weights(rng, kind, POOL_RUNS * RUN, inputs**-0.5).reshape(POOL_RUNS, -1)

    def pieces(tensor: Tensor) -> Iterator[NDArray[Any]]:
        if fixed and tensor.name in fixed:
            yield fixed[tensor.name]
            return
        if tensor.type is Type.I8:
            for start in range(0, tensor.outputs, PIECE_RUNS):
                yield random_fp8_rows(rng, min(PIECE_RUNS, tensor.outputs - start), tensor.inputs)
            return
        if is_vector(tensor):
            yield random_vector(rng, tensor, (factors or {}).get(tensor.name, 1.0))
            return
        inputs = tensor.shape[-1]
        runs = tensor.size // RUN if tensor.size > POOL_RUNS * RUN else 0
        for start in range(0, runs, PIECE_RUNS):
            yield pool(tensor.type, inputs).take(rng.integers(POOL_RUNS, size=min(PIECE_RUNS, runs - start)), axis=0)
        if rest := tensor.size - runs * RUN:
            yield random_weights(rng, tensor.type, rest, inputs**-0.5)

    return pieces


def is_synthetic(header: Header) -> bool:
    return header.metadata.get("general.description") == DESCRIPTION


def random_weights(rng: np.random.Generator, kind: Type, count: int, deviation: float) -> NDArray[np.uint8]:
    """Returns the bytes of `count` weights around zero. Quantized ones use every code, and scales of either sign."""
    if GGML_QUANT_SIZES[kind][0] == 1:
        values = rng.standard_normal((1, count), np.float32) * np.float32(deviation)
        return quantize(values, kind).reshape(-1).view(np.uint8)
    if kind not in SCALES:
        raise LuceError(f"cannot make random {kind.name} weights; choose another model.quant")
    scales = rng.uniform(0.5, 1.4, count // GGML_QUANT_SIZES[kind][0]) * deviation / _unit_deviation(kind)
    if SCALES[kind].shift is None:
        scales *= rng.choice([-1, 1], len(scales))
    return _random_blocks(rng, kind, scales).reshape(-1)


def _random_blocks(rng: np.random.Generator, kind: Type, scales: NDArray[np.float64]) -> NDArray[np.uint8]:
    blocks = rng.integers(256, size=(len(scales), GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    layout = SCALES[kind]
    fields = np.outer(scales, [1] if layout.shift is None else [1, layout.shift]).astype(np.float16).view(np.uint8)
    if kind is Type.MXFP4:  # its scale is one byte of exponent
        fields = np.rint(128 + np.log2(np.abs(scales))).astype(np.uint8)[:, None]
    if kind is Type.NVFP4:  # each of its groups has an fp8 scale
        fields = quants.NVFP4.fp32_to_ue4m3(np.outer(np.abs(scales), [0.8, 1.2, 0.9, 1.1]))
    if kind is Type.IQ1_M:  # its scale lies in the top nibbles of its last four 16-bit words
        nibbles = np.stack([fields << 4, fields & 0xF0], axis=-1).reshape(-1, 4)
        blocks[:, -7::2] = blocks[:, -7::2] & 15 | nibbles
        return blocks
    blocks[:, layout.offset : layout.offset + fields.shape[1]] = fields
    return blocks


@cache
def _unit_deviation(kind: Type) -> float:
    """Returns the standard deviation of random blocks whose scale is 1."""
    return float(dequantize(_random_blocks(np.random.default_rng(0), kind, np.ones(64)), kind).std())


def random_vector(rng: np.random.Generator, tensor: Tensor, factor: float = 1.0) -> NDArray[np.uint8]:
    """Returns the bytes of a vector whose values suit its role."""
    if tensor.name.endswith("ssm_a"):  # decay rates: some heads remember hundreds of tokens, others one
        values = -rng.permutation(np.geomspace(0.005, 1.0, tensor.size))
    elif tensor.name.endswith("ssm_d"):  # Mamba-2's skip: near 1, it would vanish beside the sum over a long state
        values = rng.uniform(25.0, 75.0, tensor.size)
    elif tensor.name.endswith(("exp_probs_b.bias", "exp_probs_b_vl.bias", "ffn_gate_inp_shexp.weight")):
        # Larger values would decide the routing.
        values = rng.normal(0.0, 0.02, tensor.size)
    elif tensor.name.endswith((".bias", "_base.weight", "_ape.weight")):
        values = rng.normal(0.0, 0.5, tensor.size)
    else:
        values = rng.uniform(0.7, 1.3, tensor.size)
    return quantize((factor * values).astype(np.float32), tensor.type).view(np.uint8)
