"""The frame of a decoder-only transformer, which a family fills with its sublayers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from luce.errors import LuceError
from luce.models.graph import Block, Value
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader
from luce.models.network import Layer, Mtp, Network
from luce.models.ops.elementwise import Scale, Softcap
from luce.models.ops.linear import Embed, Linear
from luce.models.ops.norms import RmsNorm
from luce.models.tensor import Tensor

# Takes the residual stream, and returns it with the sublayer's output added.
Sublayer = Callable[[LayerReader, Value], Value]


def decoder(
    model: ModelReader,
    sublayers: Sequence[Sublayer],
    *,
    embedding_scale: float = 1.0,
    logit_softcap: float = 0.0,
    final_norm_role: str = "output_norm",
    logit_scale: float = 1.0,
) -> Network:
    """Embeds the tokens, applies `sublayers` in every layer, and ends with an RMSNorm and the LM head."""
    table = embedding_table(model)
    layers = tuple(_layer(model, index, sublayers) for index in range(model.layers))
    head = lm_head_block(model, table, logit_softcap, logit_scale)
    final_norm = _final_norm(model, final_norm_role)
    return Network(embedding(table, embedding_scale), layers, final_norm, head, model.count("context_length"))


def embedding_table(model: ModelReader) -> Tensor:
    return model.tensor("token_embd.weight", model.vocab, model.hidden_size)


def lm_head_block(model: ModelReader, table: Tensor, softcap: float = 0.0, scale: float = 1.0) -> Block:
    """A file with no LM head of its own ties it to the embedding table."""
    return _lm_head(_own_or_tied(model, "output", table), softcap, scale)


def with_mtp(network: Network, model: ModelReader, sublayers: Sequence[Sublayer]) -> Network:
    """Adds the file's MTP block, if it has one. A block that cannot be read is left out, since no answer needs it."""
    if model.blocks > model.layers:
        with suppress(LuceError):
            return replace(network, mtp=_mtp(network, LayerReader(model, model.layers), sublayers))
    return network


def embedding(table: Tensor, scale: float = 1.0) -> Block:
    return Block.trace(lambda _: Embed(table) if scale == 1 else Scale(Embed(table), scale), width=0)


def lm_head(
    hidden: Value, weight: Tensor, softcap: float = 0.0, max_vocab: int | None = None, scale: float = 1.0
) -> Value:
    logits: Value = Linear(hidden, weight, max_outputs=max_vocab)
    if scale != 1:
        logits = Scale(logits, scale)
    return Softcap(logits, softcap) if softcap else logits


def _lm_head(weight: Tensor, softcap: float = 0.0, scale: float = 1.0) -> Block:
    return Block.trace(lambda hidden: lm_head(hidden, weight, softcap, scale=scale), weight.inputs)


def _layer(model: ModelReader, index: int, sublayers: Sequence[Sublayer]) -> Layer:
    layer = LayerReader(model, index)
    return Layer(tuple(Block.trace(partial(sublayer, layer), model.hidden_size) for sublayer in sublayers))


def _final_norm(model: ModelReader, name: str) -> Block:
    weight = model.tensor(f"{name}.weight", model.hidden_size)
    return Block.trace(lambda x: RmsNorm(x, x.width, model.eps, weight), model.hidden_size)


def _own_or_tied(model: ModelReader, name: str, tied: Tensor) -> Tensor:
    return model.tensor(f"{name}.weight", *tied.shape) if model.has(f"{name}.weight") else tied


def _mtp(network: Network, layer: LayerReader, sublayers: Sequence[Sublayer]) -> Mtp:
    model, size = layer.model, network.hidden_size
    prefix = f"blk.{layer.index}.nextn"
    return Mtp(
        lm_head=_lm_head(_own_or_tied(model, f"{prefix}.shared_head_head", network.lm_head_weight)),
        embedding=embedding(_own_or_tied(model, f"{prefix}.embed_tokens", network.embedding_table)),
        embedding_norm=layer.weight("nextn.enorm", size),
        state_norm=layer.weight("nextn.hnorm", size),
        eps=model.eps,
        projection=layer.weight("nextn.eh_proj", size, 2 * size),
        layer=_layer(model, layer.index, sublayers),
        final_norm=_final_norm(model, f"{prefix}.shared_head_norm"),
    )
