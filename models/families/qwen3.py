"""Qwen3: attention with a norm on each query head and key head."""

from luce.models.families.blocks import attention, decoder
from luce.models.families.parts import Parts
from luce.models.ops import Network


def network(parts: Parts) -> Network:
    return decoder(parts, lambda layer: attention(parts, layer, head_norms=True))
