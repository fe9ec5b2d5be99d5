"""Laguna: three sliding layers after each global one, a gate for every head, and experts chosen by sigmoid."""

from dataclasses import replace
from math import ceil, floor, log, pi

from luce.models.families.blocks import attention, decoder, feed_forward
from luce.models.families.experts import with_shared_expert
from luce.models.families.parts import Parts, unsupported
from luce.models.ops import Network, Op, Rope, Route, Yarn

SIGMOID = 2


def network(parts: Parts) -> Network:
    parts.require("expert_gating_func", SIGMOID)
    parts.require("expert_weights_norm", True)
    has_window = parts.count("attention.sliding_window", default=0, least=0) > 0
    dense_layers = parts.count("leading_dense_block_count", least=0)
    factor = parts.real("expert_weights_scale", least=1e-3, most=1e3, default=1.0)

    def mixer(layer: int) -> list[Op]:
        local = has_window and slides(parts, layer)
        inputs, attend, output = attention(parts, layer, head_norms=True, head_gates=True, local=local)
        return [inputs, attend if local else replace(attend, rope=stretched(parts, attend.rope)), output]

    def ffn(layer: int) -> list[Op]:
        def by_sigmoid(route: Route) -> Route:
            bias = parts.tensor(f"blk.{layer}.exp_probs_b.bias", route.experts)
            return replace(route, sigmoid=True, bias=bias, factor=factor)

        return (
            feed_forward(parts, layer) if layer < dense_layers else with_shared_expert(parts, layer, refine=by_sigmoid)
        )

    return decoder(parts, mixer, ffn=ffn)


def slides(parts: Parts, layer: int) -> bool:
    """The pattern lists the layers, or is the period of the global ones."""
    key = "attention.sliding_window_pattern"
    if isinstance(parts.setting(key, 4), list):
        return bool(parts.setting(key, layer=layer))
    return layer % parts.count(key, default=4) != 0


def stretched(parts: Parts, rope: Rope) -> Rope:
    """Files of one model disagree on `yarn_attn_factor`, so the magnitude is worked out."""
    # A factor of no named type is linear.
    kind = parts.setting("rope.scaling.type", "none" if parts.setting("rope.scaling.factor", 1) in (0, 1) else "linear")
    if kind == "none":
        return rope
    if kind != "yarn" or rope.base == 1:
        raise unsupported("a RoPE scaling other than YaRN")
    factor = parts.real("rope.scaling.factor", least=1.0, most=1e6)
    length = parts.count("rope.scaling.original_context_length")

    def pair_that_turns(key: str, default: float) -> float:
        turns = parts.real(f"rope.scaling.{key}", least=1e-3, most=1e6, default=default)
        return rope.dims * log(length / (2 * pi * turns)) / (2 * log(rope.base))

    first = min(max(0, floor(pair_that_turns("yarn_beta_fast", 32.0))), rope.dims)
    last = min(rope.dims - 1, ceil(pair_that_turns("yarn_beta_slow", 1.0)))
    return replace(rope, yarn=Yarn(factor, first, max(last, first + 1), 1 + 0.1 * log(factor)))
