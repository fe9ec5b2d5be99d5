"""Feed-forward networks: the gated MLP, and the mixture of such experts."""

from collections.abc import Callable

from luce.models.graph import Value
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import inconsistent
from luce.models.ops.columns import split
from luce.models.ops.elementwise import silu
from luce.models.ops.moe import CombineExperts, ExpertLinear, Route, Scoring

Activate = Callable[[Value], Value]
# The value of `expert_gating_func` that means a sigmoid.
SIGMOID = 2


def gated_mlp(layer: LayerReader, x: Value, activation: Activate = silu) -> Value:
    return _gated_mlp(layer, x, layer.count("feed_forward_length"), activation, suffix="")


def shared_expert(layer: LayerReader, x: Value, size: int | None = None) -> Value:
    return _gated_mlp(layer, x, size or layer.model.count("expert_shared_feed_forward_length"), silu, suffix="_shexp")


def swiglu_sublayer(layer: LayerReader, x: Value) -> Value:
    """The pre-norm SwiGLU sublayer of Llama, which most dense models share."""
    return x + gated_mlp(layer, layer.rms_norm("ffn_norm", x))


def _gated_mlp(layer: LayerReader, x: Value, size: int, activation: Activate, suffix: str) -> Value:
    gate = layer.linear(f"ffn_gate{suffix}", x, size)
    up = layer.linear(f"ffn_up{suffix}", x, size)
    return layer.linear(f"ffn_down{suffix}", activation(gate) * up, x.width)


def router_logits(layer: LayerReader, x: Value) -> Value:
    return layer.linear("ffn_gate_inp", x, layer.model.count("expert_count"))


def experts_per_token(layer: LayerReader) -> int:
    experts, top_k = layer.model.count("expert_count"), layer.model.count("expert_used_count")
    if top_k > experts:
        raise inconsistent(f"a token cannot use {top_k} of {experts} experts")
    return top_k


def expert_linear(
    layer: LayerReader, role: str, x: Value, routes: Value, shape: tuple[int, int], *, bias: bool = False
) -> Value:
    """`shape` is that of one expert's matrix."""
    experts = layer.model.count("expert_count")
    weight = layer.weight(role, experts, *shape)
    return ExpertLinear(x, routes, weight, layer.tensor(f"{role}.bias", experts, shape[0]) if bias else None)


def sigmoid_routes(layer: LayerReader, x: Value) -> Value:
    """DeepSeek-V3's routing: sigmoid scores, and a bias that takes part only in choosing the experts."""
    logits = router_logits(layer, x)
    return Route(
        logits,
        experts_per_token(layer),
        Scoring.SIGMOID,
        selection_bias=layer.tensor("exp_probs_b.bias", logits.width),
        scaling_factor=layer.model.real("expert_weights_scale", minimum=1e-3, maximum=1e3, default=1.0),
    )


def routed_experts(
    layer: LayerReader, x: Value, routes: Value, activation: Activate = silu, *, usually_merged: bool = False
) -> Value:
    """Runs each token through its chosen experts, which are gated MLPs, and sums their weighted outputs."""
    size = layer.count("expert_feed_forward_length")

    def linear(role: str, inputs: Value, shape: tuple[int, int]) -> Value:
        return expert_linear(layer, role, inputs, routes, shape)

    if layer.has("ffn_gate_up_exps", usually=usually_merged):
        gate, up = split(linear("ffn_gate_up_exps", x, (2 * size, x.width)), [size, size])
    else:
        gate = linear("ffn_gate_exps", x, (size, x.width))
        up = linear("ffn_up_exps", x, (size, x.width))
    return CombineExperts(linear("ffn_down_exps", activation(gate) * up, (x.width, size)), routes)
