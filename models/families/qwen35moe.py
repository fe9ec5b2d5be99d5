"""Qwen3.5's mixers, with a mixture of experts in every layer. A gate of its own weighs the shared expert."""

from luce.models.families import qwen35
from luce.models.families.experts import with_shared_expert
from luce.models.families.parts import Parts
from luce.models.ops import Network, Op


def network(parts: Parts) -> Network:
    def experts(layer: int) -> list[Op]:
        return with_shared_expert(parts, layer, gate=parts.weight(layer, "ffn_gate_inp_shexp", parts.width))

    return qwen35.network(parts, experts)
