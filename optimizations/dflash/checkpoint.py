"""Imports a drafter's safetensors checkpoint, as z-lab, SpecForge or speculators save it, as a GGUF file.

The import only converts names and types, NVFP4 among them.
The result is then validated like any other drafter's GGUF file.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from luce.errors import LuceError
from luce.models.checkpoint import reading, require_importable
from luce.models.checkpoint.config import read_json, require_unquantized
from luce.models.checkpoint.names import USUAL_NAMES
from luce.models.checkpoint.nvfp4 import Nvfp4Matrix, with_nvfp4_dequantized
from luce.models.checkpoint.tensors import FLOAT_TYPES, row_chunks, stored_tensors
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.models.gguf.writing import write_gguf
from luce.models.sources.store import cached_gguf, checkpoint_fingerprint
from luce.models.tensor import Tensor
from luce.optimizations.dflash.checkpoint_config import metadata_of
from luce.optimizations.dflash.reading import MAX_FEATURE_LAYERS, unsupported
from luce.optimizations.dflash.shapes import ARCHITECTURE, BIASED_ROLES, FEATURE_NORM, quantized
from luce.optimizations.dflash.writing import NO_TOKENIZER, encoded
from luce.progress import bar

MASK_EMBEDDING = "mask_embedding.pt"
GGUF_NAMES = {
    **{name: f"{role}.weight" for role, name in USUAL_NAMES.items()},
    **{USUAL_NAMES[role].replace(".weight", ".bias"): f"{role}.bias" for role in BIASED_ROLES},
    "self_attn.qkv_proj.weight": "attn_qkv.weight",
    "self_attn.g_proj.weight": "attn_gate.weight",
    "fc.weight": "fc.weight",
    **{f"aux_hidden_norms.{index}.weight": FEATURE_NORM.format(index) for index in range(MAX_FEATURE_LAYERS)},
    "hidden_norm.weight": "enc.output_norm.weight",
    "encoder.fc.weight": "fc.weight",
    "encoder.output_norm_enc.weight": "enc.output_norm.weight",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "markov_head.markov_w1.weight": "markov_w1.weight",
    "markov_head.markov_w2.weight": "markov_w2.weight",
    "confidence_head.proj.weight": "conf_proj.weight",
    "confidence_head.proj.bias": "conf_proj.bias",
    "d2t": "d2t",
}
# These tensors are redundant: t2d is the inverse of d2t, and inv_freq is a cached RoPE table.
IGNORED_TENSORS = re.compile(r"t2d|(.*\.)?rotary_emb\.inv_freq")


def imported(folder: Path, quant: str) -> ModelFile:
    inputs = checkpoint_fingerprint(folder)
    require_importable(quant, "draft")
    if (folder / MASK_EMBEDDING).exists():
        raise unsupported(f"an embedding of its own for the mask token ({MASK_EMBEDDING})")
    return cached_gguf(f"imported-drafter-{quant}", inputs, lambda path: import_drafter(folder, quant, path))


def import_drafter(folder: Path, quant: str, path: Path) -> None:
    with reading(folder):
        config, found = read_json(folder / "config.json"), stored_tensors(folder)
        if not {"fc.weight", "enc.output_norm.weight"} <= set(map(GGUF_NAMES.get, found)):
            raise LuceError("the checkpoint holds no drafter; use a DFlash, DFlash2 or DSpark one")
        found = with_nvfp4_dequantized(folder, found)
        if not any(isinstance(values, Nvfp4Matrix) for values in found.values()):
            require_unquantized(config)
        if not config.get("has_embed_tokens", True):  # the tensor of that name is then a placeholder
            found.pop("embed_tokens.weight", None)
        slices = {_gguf_name(name): values for name, values in found.items() if not IGNORED_TENSORS.fullmatch(name)}
        metadata = metadata_of(config, dspark="markov_w1.weight" in slices) | NO_TOKENIZER
        tensors = {name: _tensor(name, values) for name, values in slices.items()}
        sources = {name: (values, 0) for name, values in slices.items()}
        for fused in [name for name in slices if name.endswith("attn_qkv.weight")]:
            for part, first in _split_qkv(tensors.pop(fused), metadata):
                tensors[part.name], sources[part.name] = part, (slices[fused], first)
        header = quantized(Header(ARCHITECTURE, metadata, tensors), quant)
        with bar(f"Importing the drafter as {quant}", header.nbytes, unit="B") as advance:
            write_gguf(header, path, lambda tensor: _pieces(tensor, *sources[tensor.name]), advance)


def _gguf_name(name: str) -> str:
    layer = re.match(r"layers\.(\d{1,3})\.", name)
    if not (role_name := GGUF_NAMES.get(name[layer.end() :] if layer else name)):
        raise unsupported(f"the tensor {name[:80]!r}")
    return f"blk.{layer[1]}.{role_name}" if layer else role_name


def _tensor(name: str, values: Any) -> Tensor:
    tensor = Tensor(name, tuple(values.get_shape()), Type.F32)
    if values.get_dtype() not in (("I32", "I64") if name == "d2t" else FLOAT_TYPES):
        raise unsupported(f"{name} stored as {values.get_dtype()}")
    if not 1 <= len(tensor.shape) <= 3 or not tensor.size:
        raise ValueError(f"{name} has the shape {tensor.shape}")
    return replace(tensor, type=Type.I64) if name == "d2t" else tensor


def _split_qkv(qkv: Tensor, metadata: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """Splits a fused QKV matrix. Yields the Q, K and V tensors, each with its first row in the fused matrix."""
    keys = metadata["dflash.attention.head_count_kv"] * metadata["dflash.attention.key_length"]
    queries = qkv.shape[0] - 2 * keys
    if min(queries, keys) <= 0:
        raise ValueError(f"{qkv.name} has the shape {qkv.shape}")
    for role, first, rows in (("q", 0, queries), ("k", queries, keys), ("v", queries + keys, keys)):
        yield replace(qkv, name=qkv.name.replace("qkv", role), shape=(rows, *qkv.shape[1:])), first


def _pieces(tensor: Tensor, values: Any, first: int) -> Iterator[NDArray[Any]]:
    if tensor.name == "d2t":  # a checkpoint stores each target token id as an offset from its own index
        yield encoded(values[:] + np.arange(tensor.size), tensor)
        return
    for rows in row_chunks(tensor.shape[0], tensor.size):
        yield encoded(values[first + rows.start : first + rows.stop], tensor)
