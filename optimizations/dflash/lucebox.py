"""Translates Lucebox's GGUF files into llama.cpp's convention, which is the one that luce reads."""

import re
import reprlib
from dataclasses import replace
from typing import Any

from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.optimizations.dflash.deepseek import LAGGED
from luce.optimizations.dflash.shapes import ARCHITECTURE, MASK_TOKEN, TARGET_LAYERS

DEEPSEEK_ARCHITECTURES = ("deepseek4-dflash-draft", "deepseek41-dflash-draft")
LUCEBOX_ARCHITECTURES = ("qwen35-dflash-draft", "gemma4-dflash-draft", "dflash-draft", *DEEPSEEK_ARCHITECTURES)
TENSORS = {
    r"dflash[._]fc\.weight": "fc.weight",
    r"dflash[._]hidden_norm\.weight": "enc.output_norm.weight",
    r"dflash\.(aux_hidden_norm\.\d+)(\.weight)?": r"\1.weight",
    r"(blk\.\d+)\.post_attention_norm\.weight": r"\1.ffn_norm.weight",
    r"(blk\.\d+\.\w+_conv)\.(base|proj\.weight)": r"\1_\2",
    r"dflash\.selector\.hproj\.weight": "selector_hidden.weight",
    r"dflash\.selector\.pred_cb": "selector_predecessor.weight",
    r"dflash\.selector\.succ_cb": "selector_successor.weight",
    r"dflash\.dspark\.markov\.(w1|w2)": r"markov_\1.weight",
    r"dflash\.dspark\.confidence\.(weight|bias)": r"conf_proj.\1",
}


def translated(header: Header) -> tuple[Header, dict[str, str]]:
    """Returns the header under llama.cpp's names, and a map from each of those tensor names to the file's own."""
    if header.architecture == ARCHITECTURE:
        return header, {name: name for name in header.tensors}
    if header.architecture not in LUCEBOX_ARCHITECTURES:
        kind = reprlib.repr(header.architecture)
        raise LuceError(f"its architecture is {kind}; use a DFlash, DFlash2 or DSpark drafter")
    stored: dict[str, str] = {}
    for name in header.tensors:
        new_name = next((re.sub(old, new, name) for old, new in TENSORS.items() if re.fullmatch(old, name)), name)
        # If the new name is taken, the tensor keeps its own, and the reader then rejects it as unknown.
        stored[name if new_name in header.tensors or new_name in stored else new_name] = name
    tensors = {new_name: replace(header.tensors[name], name=new_name) for new_name, name in stored.items()}
    return Header(ARCHITECTURE, _metadata(header), tensors), stored


def _metadata(header: Header) -> dict[str, Any]:
    prefix = re.compile(rf"^{header.architecture}\.(dflash\.)?(dflash2\.)?")
    metadata = {prefix.sub(f"{ARCHITECTURE}.", key): value for key, value in header.metadata.items()}
    for old, new in (("dflash.mask_token_id", MASK_TOKEN), ("dflash.target.block_count", TARGET_LAYERS)):
        if old in metadata:
            metadata[new] = metadata.pop(old)
    layers = metadata.pop("dflash.target_layer_ids", None)
    if header.architecture in DEEPSEEK_ARCHITECTURES:
        # V4.1's `target_layer_ids` name the layers whose inputs are the features, so only this list serves both.
        layers = metadata.get("dflash.capture_layer_ids")
        # A file may repeat the model's count of hash-routed layers, and the drafter has none.
        metadata |= {"dflash.hash_layer_count": 0, "dflash.sample_from_anchor": True}
        metadata[LAGGED] = "output_hc_fn.weight" not in header.tensors
    if layers is not None:
        metadata["dflash.target_layers"] = [layer + 1 for layer in layers] if is_list_of(int, layers) else layers
    return metadata


def is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
