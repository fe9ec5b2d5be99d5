"""Gemma 4: sliding layers with a global one every few, a norm on both sides of each branch, and perhaps experts."""

from dataclasses import replace
from itertools import count

from luce.models.families.blocks import attention, decoder, feed_forward, product
from luce.models.families.experts import route, routed, router
from luce.models.families.parts import Parts
from luce.models.ops import Embed, Mix, Network, Norm, Op, Value


def network(parts: Parts) -> Network:
    # The small E2B and E4B have these.
    parts.require("attention.shared_kv_layers", 0)
    parts.require("embedding_length_per_layer_input", 0)
    has_experts = parts.count("expert_count", default=0, least=0) > 0

    def ffn(layer: int) -> list[Op]:
        return dense_and_experts(parts, layer) if has_experts else feed_forward(parts, layer, gelu=True)

    plain, branches = decoder(parts, lambda layer: mixer(parts, layer), ffn=ffn), count()

    def closing(norm: Norm) -> Norm:
        """A norm that adds a branch normalises it first, and at a layer's end scales the whole sum."""
        layer, is_ffn = divmod(next(branches), 2)
        weight = parts.weight(layer, "post_ffw_norm" if is_ffn else "post_attention_norm", parts.width)
        return replace(
            norm, branch_weight=weight, scale=parts.weight(layer, "layer_output_scale", 1) if is_ffn else None
        )

    embed, *body = (closing(op) if isinstance(op, Norm) and op.branch else op for op in plain.body)
    assert isinstance(embed, Embed)
    cap = parts.real("final_logit_softcapping", least=0.0, most=1e6, default=30.0)
    head = closing(plain.head[0]), replace(plain.head[1], cap=cap)
    return replace(plain, body=(replace(embed, scale=parts.width**0.5), *body), head=head)


def mixer(parts: Parts, layer: int) -> list[Op]:
    local = bool(parts.setting("attention.sliding_window_pattern", layer=layer))
    has_values = any(
        parts.has(f"blk.{layer}.{role}.weight", usually=local and role == "attn_v") for role in ("attn_v", "attn_qkv")
    )
    inputs, attend, output = attention(parts, layer, head_norms=True, local=local, keys_as_values=not has_values)
    divisors = None if local else parts.tensor("rope_freqs.weight", attend.rope.dims // 2)
    return [inputs, replace(attend, scale=1.0, value_norm=True, rope_divisors=divisors), output]


def dense_and_experts(parts: Parts, layer: int) -> list[Op]:
    """The dense block, the router and the experts each have their own norm of the hidden state."""
    width, prefix = parts.width, f"blk.{layer}"

    def norm(name: str) -> Norm:
        return Norm(
            Value("hidden", width),
            None,
            parts.tensor(f"{prefix}.{name}", width),
            parts.eps,
            Value("normed again", width),
        )

    *dense, down = feed_forward(parts, layer, gelu=True)
    shared = replace(down, out=Value("shared", width))
    for_router, for_experts = norm("ffn_gate_inp.scale"), norm("pre_ffw_norm_2.weight")
    logits = product(for_router.out, (router(parts, layer),), "router logits")
    chosen = route(parts, logits.out)
    factors = parts.tensor(f"{prefix}.ffn_down_exps.scale", chosen.experts)
    chosen = replace(chosen, sharpness=width**-0.5, expert_factors=factors)
    experts = routed(parts, layer, for_experts.out, chosen, gelu=True, merged=True)
    shared_norm, routed_norm = (parts.weight(layer, f"post_ffw_norm_{side}", width) for side in (1, 2))
    mix = Mix(experts[-1].out, chosen.out, shared.out, down.out, shared_norm, routed_norm, parts.eps)
    return [*dense, shared, for_router, logits, chosen, for_experts, *experts, mix]
