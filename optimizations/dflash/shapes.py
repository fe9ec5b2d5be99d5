"""Builds the GGUF header of a drafter from its shapes, with llama.cpp's key and tensor names."""

from dataclasses import replace
from typing import Any

from gguf import GGMLQuantizationType as Type

from luce.conf.export import dotted
from luce.conf.schema.draft import DraftShapes
from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.gguf.quant_mix import with_quant_mix
from luce.models.sources.shapes import ShapeTracer, decoder_settings
from luce.models.tensor import Tensor
from luce.optimizations.dflash.deepseek import DEEPSEEK_LIMITS, is_deepseek, read_backbone

ARCHITECTURE = "dflash"
MAX_LAYERS = 32
MASK_TOKEN = "tokenizer.ggml.mask_token_id"
FEATURE_NORM = "aux_hidden_norm.{}.weight"
BIASED_ROLES = ("attn_q", "attn_k", "attn_v", "attn_output")
TARGET_NAME = "luce.target.name"
TARGET_LAYERS = "luce.target.block_count"
# Only the drafters that luce writes have this key. Increment the version when an older luce would misread the file.
VERSION_KEY = "luce.drafter.version"
FORMAT_VERSION = 1


def float_header(shapes: DraftShapes) -> Header:
    """Every tensor is F32 except `d2t`, which holds token ids."""
    if not 1 <= shapes.layers <= MAX_LAYERS:
        raise LuceError(f"a drafter cannot have {shapes.layers} layers; use one with 1 to {MAX_LAYERS}")
    metadata = {f"{ARCHITECTURE}.{key}": value for key, value in _settings(shapes).items()}
    metadata |= {MASK_TOKEN: shapes.mask_token, TARGET_NAME: shapes.target, TARGET_LAYERS: shapes.target_layers}
    table = _tensor_shapes(shapes, Header(ARCHITECTURE, metadata, {})).items()
    tensors = {name: Tensor(name, shape, Type.I64 if name == "d2t" else Type.F32) for name, shape in table}
    return Header(ARCHITECTURE, {key: value for key, value in metadata.items() if value not in (None, "")}, tensors)


def own_header(shapes: DraftShapes) -> Header:
    """Returns `float_header` with luce's version key, which exempts the metadata from the heuristic corrections."""
    header = float_header(shapes)
    return replace(header, metadata={**header.metadata, VERSION_KEY: FORMAT_VERSION})


def quantized(header: Header, quant: str, overrides: dict[str, str] | None = None) -> Header:
    """`quant` is one of llama.cpp's quant mixes. `overrides` gives the types of roles such as `ffn_down`."""
    floats = {"conf_proj": "F32"} if "conf_proj.weight" in header.tensors else {}
    return with_quant_mix(header, quant.upper(), floats | (overrides or {}), setting="draft.quant")


def sliding_pattern(sliding: list[int] | None, layers: int) -> list[bool]:
    return [sliding is None or layer in sliding for layer in range(layers)]


def _settings(shapes: DraftShapes) -> dict[str, Any]:
    settings = decoder_settings(shapes) | {
        "attention.causal": shapes.causal,
        "block_size": shapes.block,
        # llama.cpp lists the layers whose inputs are the features.
        "target_layers": [layer + 1 for layer in shapes.feature_layers],
        "sample_from_anchor": shapes.shifted,
    }
    if shapes.window:
        settings["attention.sliding_window"] = shapes.window
        settings["attention.sliding_window_pattern"] = sliding_pattern(shapes.sliding, shapes.layers)
    if shapes.conv_kernel:
        settings |= {"conv_kernel_size": shapes.conv_kernel, "conv_group_size": shapes.conv_group}
    if shapes.selector_rank:
        settings |= {"selector_rank": shapes.selector_rank, "selector_top_k": shapes.selector_top_k}
    if shapes.markov_rank:
        settings["has_confidence_head"] = shapes.confidence
    return settings | {key: value for key, value in dotted(shapes.metadata).items() if value not in (None, {})}


def _tensor_shapes(shapes: DraftShapes, settings: Header) -> dict[str, tuple[int, ...]]:
    hidden_size, vocab, output_vocab = shapes.hidden_size, shapes.vocab, shapes.output_vocab or shapes.vocab
    table: dict[str, tuple[int, ...]] = {
        "fc.weight": (hidden_size, len(shapes.feature_layers) * hidden_size),
        "enc.output_norm.weight": (hidden_size,),
        **_backbone_shapes(shapes, settings),
        "output_norm.weight": (hidden_size,),
    }
    if shapes.laguna:
        table |= {FEATURE_NORM.format(index): (hidden_size,) for index in range(len(shapes.feature_layers))}
        table |= {f"blk.{layer}.attn_gate.weight": (shapes.heads, hidden_size) for layer in range(shapes.layers)}
    if shapes.own_embedding:
        table["token_embd.weight"] = (vocab, hidden_size)
    if shapes.output_vocab:
        table["output.weight"] = (output_vocab, hidden_size)
    if output_vocab != vocab:
        table["d2t"] = (output_vocab,)
    if rank := shapes.selector_rank:
        table["selector_hidden.weight"] = (rank, hidden_size)
        table["selector_predecessor.weight"] = table["selector_successor.weight"] = (vocab, rank)
    if rank := shapes.markov_rank:
        table |= {"markov_w1.weight": (vocab, rank), "markov_w2.weight": (output_vocab, rank)}
        if shapes.confidence:
            table |= {"conf_proj.weight": (1, hidden_size + rank), "conf_proj.bias": (1,)}
    return table


def _backbone_shapes(shapes: DraftShapes, settings: Header) -> dict[str, tuple[int, ...]]:
    if not is_deepseek(settings):
        return {f"blk.{n}.{name}": shape for n in range(shapes.layers) for name, shape in _layer_shapes(shapes).items()}
    tracer = ShapeTracer(settings, DEEPSEEK_LIMITS, tied=True)
    read_backbone(tracer)
    return {name: tensor.shape for name, tensor in tracer.used_tensors.items()}


def _layer_shapes(shapes: DraftShapes) -> dict[str, tuple[int, ...]]:
    hidden_size, queries, keys = shapes.hidden_size, shapes.heads * shapes.head_dim, shapes.kv_heads * shapes.head_dim
    table: dict[str, tuple[int, ...]] = {
        "attn_norm.weight": (hidden_size,),
        "attn_q.weight": (queries, hidden_size),
        "attn_k.weight": (keys, hidden_size),
        "attn_v.weight": (keys, hidden_size),
        "attn_q_norm.weight": (shapes.head_dim,),
        "attn_k_norm.weight": (shapes.head_dim,),
        "attn_output.weight": (hidden_size, queries),
        "ffn_norm.weight": (hidden_size,),
        "ffn_gate.weight": (shapes.ffn, hidden_size),
        "ffn_up.weight": (shapes.ffn, hidden_size),
        "ffn_down.weight": (hidden_size, shapes.ffn),
    }
    for role in BIASED_ROLES if shapes.attention_bias else ():
        table[f"{role}.bias"] = table[f"{role}.weight"][:1]
    for sublayer in ("attn", "ffn") if shapes.conv_kernel else ():
        table[f"{sublayer}_conv_base"] = (2, shapes.conv_kernel, hidden_size)
        table[f"{sublayer}_conv_proj.weight"] = (
            2 * shapes.conv_kernel * (hidden_size // max(shapes.conv_group, 1)),
            hidden_size,
        )
    return table
