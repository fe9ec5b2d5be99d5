"""Llama and SmolLM2. Their GGUF files order the rows of q and k so that RoPE turns adjacent pairs."""

from luce.models.families.blocks import attention, decoder
from luce.models.families.parts import Parts
from luce.models.ops import Network


def network(parts: Parts) -> Network:
    return decoder(parts, lambda layer: attention(parts, layer, adjacent_rope=True))
