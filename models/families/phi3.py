"""Phi-4: a plain decoder whose files join q, k and v, and gate and up."""

from luce.models.families.blocks import attention, decoder, feed_forward
from luce.models.families.parts import Parts, unsupported
from luce.models.ops import Network


def network(parts: Parts) -> Network:
    if 0 < parts.count("attention.sliding_window", default=0, least=0) < parts.count("context_length"):
        raise unsupported("sliding-window attention")
    return decoder(
        parts,
        lambda layer: attention(parts, layer, merged=True),
        ffn=lambda layer: feed_forward(parts, layer, merged=True),
    )
