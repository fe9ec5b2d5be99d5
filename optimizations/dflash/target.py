"""What a drafter must know of the model that it drafts for."""

import reprlib
from dataclasses import dataclass

from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.network import Network
from luce.models.ops.attention import Rope
from luce.models.ops.elementwise import Scale, Softcap
from luce.models.ops.hyper_connections import ExpandStreams
from luce.optimizations.dflash.deepseek import is_deepseek, is_lagged, version_of
from luce.optimizations.dflash.shapes import FORMAT_VERSION, TARGET_LAYERS, VERSION_KEY


@dataclass(frozen=True)
class Target:
    layers: int
    width: int
    vocab: int
    # It is None when no layer applies RoPE.
    rope_base: float | None
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    logit_scale: float = 1.0
    # The name of a model with hyper-connections, and otherwise None.
    deepseek_version: str | None = None

    @classmethod
    def of(cls, network: Network) -> "Target":
        rope_base = next((rope.config.base for rope in network.find(Rope)), None)
        scale = next((op.factor for op in network.embedding.find(Scale)), 1.0)
        softcap = next((op.cap for op in network.lm_head.find(Softcap)), 0.0)
        logit_scale = next((op.factor for op in network.lm_head.find(Scale)), 1.0)
        version = next((version_of(lagged=op.streams.lagged) for op in network.find(ExpandStreams)), None)
        sizes = len(network.layers), network.hidden_size, network.vocab
        return cls(*sizes, rope_base, scale, softcap, logit_scale, version)

    def default_feature_layers(self, count: int) -> list[int]:
        """Spreads the feature layers as z-lab does: evenly from layer 1 to the third last, or one in the middle."""
        if count == 1:
            return [self.layers // 2]
        return [round(1 + index * (self.layers - 4) / (count - 1)) for index in range(count)]


def require_made_for(header: Header, target: Target) -> None:
    """Checks what a drafter's header says of its target, before any correction is applied."""
    version = header.metadata.get(VERSION_KEY, FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise LuceError(f"its format is {reprlib.repr(version)}, and this luce reads {FORMAT_VERSION}; upgrade luce")
    if is_deepseek(header) and (made_for := version_of(lagged=is_lagged(header))) != target.deepseek_version:
        width = reprlib.repr(header.metadata.get("dflash.embedding_length"))
        this = f"is {target.deepseek_version}, with" if target.deepseek_version else "has"
        raise other_model(f"{made_for}, with a width of {width}, and this {this} a width of {target.width}")
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    listed = len(tokens) if isinstance(tokens, list) else None
    for what, theirs, ours in (
        ("a width of {}", header.metadata.get("dflash.embedding_length"), target.width),
        ("{} tokens", header.metadata.get("dflash.vocab_size", listed), target.vocab),
        ("{} layers", header.metadata.get(TARGET_LAYERS), target.layers),
    ):
        if theirs and theirs != ours:
            raise other_model(f"one with {what.format(reprlib.repr(theirs))}, and this has {what.format(ours)}")


def other_model(which: str) -> LuceError:
    return LuceError(f"it was made for another model: {which}; use this model's drafter, or draft=lookup")
