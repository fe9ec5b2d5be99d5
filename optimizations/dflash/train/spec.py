"""The architecture and initial weights of the drafter to train, which is either new or read from a file."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import TokenType, dequantize
from numpy.typing import NDArray

from luce.conf.schema import Config
from luce.conf.schema.draft import DraftConfig, DraftKind, DraftShapes
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.models.sources.store import cached_gguf
from luce.models.tensor import Tensor
from luce.models.text.special_tokens import END_OF_TURN_TOKENS
from luce.models.text.tokenizer import tokenizer_metadata
from luce.optimizations.dflash.drafter import PREFIX, Drafter
from luce.optimizations.dflash.shapes import own_header
from luce.optimizations.dflash.target import Target
from luce.optimizations.dflash.weights import DrafterWeights, described
from luce.optimizations.dflash.writing import drafter_header, write_drafter, write_random

Arrays = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class DrafterSpec:
    shapes: DraftShapes
    drafter: Drafter
    # The header of the output file.
    header: Header

    def write(self, path: Path, arrays: Arrays) -> None:
        write_drafter(path, self.header, {name.removeprefix(PREFIX): array for name, array in arrays.items()})

    def random_arrays(self, seed: int) -> Arrays:
        rng = np.random.default_rng(seed)
        return {PREFIX + name: _initial(tensor, rng) for name, tensor in self.header.tensors.items()}

    def feature_exporter(self) -> DraftConfig:
        """Returns a minimal drafter that makes a build export the feature layers' outputs, then the last layer's."""
        feature_layers = [*self.shapes.feature_layers, self.shapes.target_layers - 1]
        small = replace(
            self.shapes,
            feature_layers=feature_layers,
            layers=1,
            ffn=256,
            heads=1,
            kv_heads=1,
            head_dim=64,
            sliding=None,
        )
        header = drafter_header(replace(small, block=2))
        file = cached_gguf("probe", (header.metadata, header.tensors), lambda path: write_random(path, header))
        return _draft_config(file.path)


def spec_for(config: Config, target: Header, start: Path | None) -> DrafterSpec:
    network = network_of(target)
    target_shapes = Target.of(network)
    if version := target_shapes.deepseek_version:  # The labels would need all the residual streams, not their mean.
        raise LuceError(f"luce cannot train a drafter for {version}; use the DSpark drafter that is published with it")
    shapes = _shapes_of(_open(start, config, target).drafter) if start else _new_shapes(config, target_shapes, target)
    shapes.target, shapes.target_layers = config.model.name, target_shapes.layers
    shapes.hidden_size, shapes.vocab, shapes.context = target_shapes.width, target_shapes.vocab, network.trained_context
    if target_shapes.layers - 1 in shapes.feature_layers:
        raise LuceError("the drafter would read the model's last layer, which gives the labels; train another")
    drafter, _ = described(own_header(shapes), replace(config, draft=DraftConfig()), network)
    # The features' channels differ widely in magnitude, so their projection needs at least 8 bits.
    types = {} if config.train.quant == "F16" else {"fc": "Q8_0"}
    return DrafterSpec(shapes, drafter, drafter_header(shapes, config.train.quant, types=types, target=target))


def read_arrays(path: Path, config: Config, target: Header) -> Arrays:
    weights = _open(path, config, target)
    tensors = weights.header.tensors.items()
    return {name: dequantize(weights.data(name), tensor.type).reshape(tensor.shape) for name, tensor in tensors}


def _draft_config(path: Path) -> DraftConfig:
    return DraftConfig(name=path.stem, kind=DraftKind.dflash, source=str(path))


def _open(path: Path, config: Config, target: Header) -> DrafterWeights:
    try:
        return DrafterWeights(ModelFile(path), replace(config, draft=_draft_config(path)), network_of(target))
    except LuceError as error:
        raise LuceError(f"cannot train {path.name!r} further: {error}") from error


def _new_shapes(config: Config, target_shapes: Target, target: Header) -> DraftShapes:
    wanted = config.train.shapes
    head_dim = wanted.head_dim or (128 if target_shapes.width >= 2048 else 64)
    heads = wanted.heads or max(1, min(32, target_shapes.width // head_dim))
    kv_heads = wanted.kv_heads or (heads if heads <= 16 or heads % 4 else heads // 4)
    if heads % kv_heads:
        raise LuceError(f"{heads} heads cannot share {kv_heads} key heads; set train.shapes.kv_heads to a divisor")
    # llama.cpp cannot export the last layer's output, so the highest feature layer is the one before it.
    highest = max(target_shapes.layers - 2, 0)
    feature_layers = sorted(
        {round(layer) for layer in np.linspace(highest, min(1, highest), wanted.feature_layers).tolist()}
    )
    return DraftShapes(
        feature_layers=feature_layers,
        layers=wanted.layers,
        ffn=wanted.ffn or 2 * target_shapes.width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        block=wanted.block,
        mask_token=_mask_token(target, target_shapes.vocab),
        # With this sliding window, the drafter never sees a relative position that it was not trained on.
        window=config.train.context,
        causal=False,
    )


def _mask_token(target: Header, vocab: int) -> int:
    """Returns a token that is rare in text: the last control token that ends no turn, or else the last token."""
    metadata = tokenizer_metadata(target)
    tokens = enumerate(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True))
    spare = [token for token, (text, kind) in tokens if kind == TokenType.CONTROL and text not in END_OF_TURN_TOKENS]
    return max(spare, default=vocab - 1)


def _shapes_of(drafter: Drafter) -> DraftShapes:
    layers, first = drafter.layers, drafter.layers[0]
    extras = (drafter.selector, drafter.markov, drafter.embedding, drafter.output, first.attention_convolution)
    has_biases = any(each.q_bias or each.k_bias or each.v_bias or each.attention_output_bias for each in layers)
    if drafter.shifted or drafter.feature_norms or drafter.yarn or has_biases or any(extras):
        raise LuceError("only a plain DFlash drafter that uses its model's embedding and head can be trained further")
    return DraftShapes(
        feature_layers=list(drafter.feature_layers),
        layers=len(layers),
        ffn=first.gate.shape[0],
        heads=drafter.heads,
        kv_heads=drafter.kv_heads,
        head_dim=drafter.head_dim,
        eps=drafter.eps,
        rope_base=drafter.rope_base,
        block=drafter.block,
        mask_token=drafter.mask_token,
        window=max(layer.window or 0 for layer in layers),
        sliding=[index for index, layer in enumerate(layers) if layer.window],
        causal=first.causal if all(layer.causal == first.causal for layer in layers) else None,
    )


def _initial(tensor: Tensor, rng: np.random.Generator) -> NDArray[np.float32]:
    if len(tensor.shape) == 1:
        # Larger queries and keys let attention single out one token among hundreds from the first step.
        is_qk_norm = tensor.name.endswith(("q_norm.weight", "k_norm.weight"))
        return np.full(tensor.shape, 1.25 if is_qk_norm else 1, np.float32)
    # The output projections start small, so that the anchor's embedding dominates the residual stream at first.
    gain = 0.05 if tensor.name.endswith(("attn_output.weight", "ffn_down.weight")) else 0.7
    return rng.standard_normal(tensor.shape, np.float32) * np.float32(gain / tensor.shape[1] ** 0.5)
