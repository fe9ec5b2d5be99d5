"""The runs of ops of a mixture of experts."""

from collections.abc import Callable
from dataclasses import replace

from luce.models.families.blocks import gate_and_up, product
from luce.models.families.parts import Parts, inconsistent
from luce.models.ops import ExpertProduct, Mix, Op, Product, Route, SwiGlu, Tensor, Value


def router(parts: Parts, layer: int) -> Tensor:
    return parts.weight(layer, "ffn_gate_inp", parts.count("expert_count"), parts.width)


def route(parts: Parts, logits: Value, first: int = 0) -> Route:
    """By softmax. `first` is the column of the router's first logit."""
    experts, used = parts.count("expert_count"), parts.count("expert_used_count")
    if used > experts:
        raise inconsistent(f"a token cannot use {used} of {experts} experts")
    return Route(logits, first, experts, Value("routes", 2 * used + 1))


def routed(parts: Parts, layer: int, x: Value, chosen: Route, *, gelu: bool = False, merged: bool = False) -> list[Op]:
    """From x to each chosen expert's result. `merged` is whether the family's files usually join gate and up."""
    width, used, experts = parts.count("expert_feed_forward_length", layer=layer), chosen.used, chosen.experts
    rows = {"ffn_gate_exps": width, "ffn_up_exps": width}
    if parts.has(f"blk.{layer}.ffn_gate_up_exps.weight", usually=merged):
        rows = {"ffn_gate_up_exps": 2 * width}
    weights = tuple(parts.weight(layer, role, experts, count, parts.width) for role, count in rows.items())
    gate_up = ExpertProduct(x, chosen.out, weights, Value("experts projected", used * 2 * width))
    gate = SwiGlu(gate_up.out, Value("experts mixed", used * width), gelu=gelu, parts=used)
    down = parts.weight(layer, "ffn_down_exps", experts, parts.width, width)
    return [gate_up, gate, ExpertProduct(gate.out, chosen.out, (down,), Value("experts branch", used * parts.width))]


def with_shared_expert(
    parts: Parts, layer: int, *, gate: Tensor | None = None, refine: Callable[[Route], Route] = lambda usual: usual
) -> list[Op]:
    """One product serves the shared expert, the router, and the shared expert's `gate`."""
    width, normed = parts.count("expert_shared_feed_forward_length"), Value("normed", parts.width)
    weights = (*gate_and_up(parts, layer, width, "_shexp"), router(parts, layer), *([gate] if gate else []))
    inputs = product(normed, weights, "projected")
    chosen = refine(replace(route(parts, inputs.out, 2 * width), gates_shared=gate is not None))
    mixed = SwiGlu(inputs.out, Value("mixed", width))
    shared = Product(
        mixed.out, (parts.weight(layer, "ffn_down_shexp", parts.width, width),), Value("shared", parts.width)
    )
    experts = routed(parts, layer, normed, chosen)
    return [
        inputs,
        chosen,
        mixed,
        shared,
        *experts,
        Mix(experts[-1].out, chosen.out, shared.out, Value("branch", parts.width)),
    ]
