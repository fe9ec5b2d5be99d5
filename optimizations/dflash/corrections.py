"""Corrects a drafter's metadata from the `draft.*` settings, and where published files are wrong or incomplete.

None of these faults would raise an error. They would only lower the acceptance rate, so each is reported to the user.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from luce.conf.schema import Config
from luce.conf.schema.draft import DraftConfig
from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.optimizations.dflash.lucebox import LUCEBOX_ARCHITECTURES, is_list_of
from luce.optimizations.dflash.shapes import (
    MASK_TOKEN,
    MAX_LAYERS,
    TARGET_NAME,
    VERSION_KEY,
    float_header,
    sliding_pattern,
)
from luce.optimizations.dflash.target import Target

Metadata = dict[str, Any]

FEATURE_LAYERS = "dflash.target_layers"
ROPE_BASE = "dflash.rope.freq_base"
BLOCK = "dflash.block_size"
WINDOW = "dflash.attention.sliding_window"
PATTERN = "dflash.attention.sliding_window_pattern"
CAUSAL = "dflash.attention.causal"
SHIFTED = "dflash.sample_from_anchor"

DEFAULT_BLOCK = 16
# The Qwen3.5-27B and Qwen3.6-27B drafters have this layer count and hidden size. Only Qwen3.6's has a sliding window.
QWEN_27B = (5, 5120)
QWEN_36_WINDOW = {WINDOW: 2048, PATTERN: [True, True, True, True, False]}
# The Muse Glimmer drafter has this layer count and hidden size.
MUSE_GLIMMER = (5, 6656)


def corrected(header: Header, config: Config, target: Target, label: str) -> tuple[Header, list[str]]:
    """Returns the corrected header and the notices for the user. `label` has the drafter's name and file name."""
    draft, metadata = config.draft, dict(header.metadata)
    findings = list(_other_target(metadata, config))
    if VERSION_KEY not in metadata:
        metadata = _from_config(draft, metadata) | metadata
        if draft.feature_layers is None:
            findings += _feature_layers(metadata, header, target)
        if draft.rope_base is None:
            findings += _rope_base(metadata, target)
        if draft.window is None:
            findings += _window(metadata, header, label)
        if draft.causal is None:
            findings += _causal(metadata, header)
        findings += _block(metadata, header, draft)
    return replace(header, metadata=metadata | _overrides(draft, metadata)), findings


def _from_config(draft: DraftConfig, metadata: Metadata) -> Metadata:
    """Returns the keys that older files of a published drafter lack, from the shapes in its YAML config."""
    if draft.source or not draft.shapes.layers or draft.shapes.layers != metadata.get("dflash.block_count"):
        return {}
    known = float_header(draft.shapes).metadata
    return {
        key: known[key] for key in (FEATURE_LAYERS, *(() if WINDOW in metadata else (WINDOW, PATTERN))) if key in known
    }


def _overrides(draft: DraftConfig, metadata: Metadata) -> Metadata:
    values: Metadata = {
        FEATURE_LAYERS: None if draft.feature_layers is None else [layer + 1 for layer in draft.feature_layers],
        ROPE_BASE: draft.rope_base,
        BLOCK: draft.block,
        MASK_TOKEN: draft.mask_token,
        WINDOW: draft.window,
        CAUSAL: draft.causal,
        SHIFTED: draft.shifted,
    }
    layers = metadata.get("dflash.block_count")
    if draft.sliding is not None and layers in range(1, MAX_LAYERS + 1) and type(layers) is int:
        if max(draft.sliding, default=0) >= layers:
            raise LuceError(f"it has no layer {max(draft.sliding)}; give draft.sliding layers from 0 to {layers - 1}")
        if draft.sliding and draft.window is None and not metadata.get(WINDOW):
            raise LuceError("it has no window for draft.sliding to apply; set draft.window too")
        values[PATTERN] = sliding_pattern(draft.sliding, layers)
    return {key: value for key, value in values.items() if value is not None}


def _other_target(metadata: Metadata, config: Config) -> Iterator[str]:
    """Another model with the same shapes, such as a fine-tune, can use the drafter, at a lower acceptance rate."""
    made_for = str(metadata.get(TARGET_NAME) or config.draft.shapes.target)[:80]
    # A model may be served under any name, so what `model=` chose counts too.
    names = (made_for, config.model.name, PurePath(config.choices.get("model", config.model.name)).name)
    theirs, *ours = (re.sub(r"[\W_]", "", name.lower()) for name in names)
    if not any(theirs in name or name in theirs for name in ours):
        yield f"was made for {made_for!r}; unless {config.model.name!r} is that model, expect less speed from it"


def _feature_layers(metadata: Metadata, header: Header, target: Target) -> Iterator[str]:
    # The number of feature layers comes from the shape of `fc`. In some files, its key has the target's depth instead.
    projection = header.tensors.get("fc.weight")
    count = projection.shape[-1] // target.width if projection else 0
    if not 1 <= count <= target.layers:
        return
    usual, listed = target.default_feature_layers(count), metadata.get(FEATURE_LAYERS)
    setting = f"draft.feature_layers={','.join(map(str, usual))}"
    plain = not {"selector_hidden.weight", "markov_w1.weight"} & header.tensors.keys()
    if not listed:
        if not plain or len({*usual} & {*range(target.layers)}) < count:
            raise LuceError(
                "it does not list the model's layers that it reads; set draft.feature_layers to its target_layer_ids"
            )
        metadata[FEATURE_LAYERS] = [layer + 1 for layer in usual]
        yield f"does not list the model's layers that it reads; using the usual ones, {setting}"
    elif plain and is_list_of(int, listed) and count > 1:
        # A list that is off by one may be intended, so it is only reported.
        for offset, side in ((0, "before"), (2, "after")):
            if listed == [layer + offset for layer in usual]:
                yield f"reads the layers just {side} the usual ones, as a miscounted conversion would; try {setting}"


def _rope_base(metadata: Metadata, target: Target) -> Iterator[str]:
    if ROPE_BASE not in metadata and target.rope_base:
        metadata[ROPE_BASE] = target.rope_base
        yield f"names no RoPE base; using the model's, draft.rope_base={target.rope_base:g}"
    elif _is_lucebox(metadata) and (metadata.get(ROPE_BASE), target.rope_base) == (1e6, 1e7):
        metadata[ROPE_BASE] = target.rope_base
        yield "has the RoPE base 1e6, which old converters wrote for 1e7; using 1e7 (draft.rope_base=1e6 keeps it)"


def _window(metadata: Metadata, header: Header, label: str) -> Iterator[str]:
    shapes = (metadata.get("dflash.block_count"), metadata.get("dflash.embedding_length"))
    if WINDOW in metadata or not _is_lucebox(metadata) or shapes != QWEN_27B:
        return
    settings = "draft.window=2048 draft.sliding=0,1,2,3"
    names = f"{label} {metadata.get('general.name')}"
    if "3.6" in names and "markov_w1.weight" not in header.tensors:
        metadata |= QWEN_36_WINDOW
        yield f"lacks the sliding window of the Qwen3.6 drafter; using {settings}"
    else:
        yield f"has no sliding window; for Qwen3.5 that is right (draft.window=0), but Qwen3.6 needs {settings}"


def _causal(metadata: Metadata, header: Header) -> Iterator[str]:
    """z-lab's sliding layers are causal unless the file says otherwise. Meta's are not, and its files are silent."""
    shapes = (metadata.get("dflash.block_count"), metadata.get("dflash.embedding_length"))
    if CAUSAL not in metadata and shapes == MUSE_GLIMMER and "selector_hidden.weight" not in header.tensors:
        metadata[CAUSAL] = False
        yield "does not say that it is bidirectional, as the Muse Glimmer drafter is; using draft.causal=false"


def _block(metadata: Metadata, header: Header, draft: DraftConfig) -> Iterator[str]:
    if BLOCK not in metadata and draft.block is None:
        metadata[BLOCK] = DEFAULT_BLOCK
        yield f"names no block size; using draft.block={DEFAULT_BLOCK}"
    if SHIFTED not in metadata and draft.shifted is None and "markov_w1.weight" in header.tensors:
        # llama.cpp omits the key when it is true. Lucebox never writes it, and runs its drafters unshifted.
        metadata[SHIFTED] = not _is_lucebox(metadata)
        if _is_lucebox(metadata):
            yield "does not say which token each position predicts; using draft.shifted=false (try true if it is slow)"


def _is_lucebox(metadata: Metadata) -> bool:
    return metadata.get("general.architecture") in LUCEBOX_ARCHITECTURES
