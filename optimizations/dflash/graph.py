"""A drafter as ops of its target's program.

The target's own forward pass keeps the drafter's KV cache up to date. It projects the outputs of the feature layers
to keys and values, and stores them in its own pages. A sliding-window layer's go to a ring buffer in its state slot.
So commits, preemption and chunked prefill need nothing more for a drafter.
"""

from collections.abc import Callable
from dataclasses import replace

from luce.codegen.portable import Operands, Portable, RawWeights
from luce.codegen.program import GatherOutputs
from luce.conf.schema import Config
from luce.models.caches import CacheKind
from luce.models.graph import Value
from luce.models.modeling.decoder import embedding, lm_head
from luce.models.network import Network
from luce.models.ops.attention import Attention, Rope, StoreKv
from luce.models.ops.columns import concat, split
from luce.models.ops.elementwise import silu, softplus
from luce.models.ops.linear import Embed, Linear
from luce.models.ops.norms import RmsNorm
from luce.models.tensor import Tensor
from luce.optimizations.ddtree.ops import CANDIDATES, DraftLogits, candidates, top_k
from luce.optimizations.dflash.drafter import Convolution, Drafter, Layer, Markov, Selector, cache_name

# The selector's Shared struct has, for each candidate, two padded runs of 128 ranks and a row of scores.
SELECTOR_SHARED_BYTES = 4 * CANDIDATES * (2 * 129 + CANDIDATES)
# Every state slot has a ring buffer for the whole window, so a longer window takes less memory in pages.
MAX_RING_WINDOW = 8192


class DrafterGraph:
    def __init__(self, drafter: Drafter, target: Network, config: Config) -> None:
        self._drafter, self._target, self._config = drafter, target, config
        is_small = all((layer.window or 0) <= MAX_RING_WINDOW for layer in drafter.layers)
        self._has_rings = config.memory.draft_ring and is_small and _has_state(target, config)

    def context(self, features: Value) -> list[Value]:
        """Returns the effects that store each layer's keys and values for the tokens that the target has seen."""
        drafter = self._drafter
        if drafter.feature_norms:
            parts = split(features, [self._target.hidden_size] * len(drafter.feature_norms))
            features = concat([self._norm(*each) for each in zip(parts, drafter.feature_norms, strict=True)])
        context = self._norm(Linear(features, drafter.feature_projection), drafter.context_norm)
        effects = [store(context) for store in drafter.backbone.context_rows] if drafter.backbone else []
        for index, layer in enumerate(drafter.layers):
            x = self._norm(context, layer.attention_norm) if drafter.feature_norms else context
            k = self._rotated_heads(Linear(x, layer.k, layer.k_bias), layer.k_norm)
            ring_window = layer.window if self._has_rings else None
            v = Linear(x, layer.v, layer.v_bias)
            effects.append(StoreKv(k, v, drafter.head_dim, cache_name(index), ring_window))
        return effects

    def hidden_states(self) -> Value:
        """Runs a draft block, which is the last sampled token followed by mask tokens, through the layers."""
        drafter = self._drafter
        x = embedding(drafter.embedding or self._target.embedding_table, drafter.embedding_scale)()
        for index, layer in enumerate(drafter.layers):
            x = self._attention_sublayer(index, layer, x)
            x = self._mlp_sublayer(layer, x)
        for block in drafter.backbone.blocks if drafter.backbone else ():
            x = block(x)
        return x

    def logits(self, normed: Value) -> Value:
        drafter = self._drafter
        weight = drafter.output or self._target.lm_head_weight
        return lm_head(normed, weight, drafter.logit_softcap, self._config.draft.vocab, drafter.logit_scale)

    def draft(self) -> tuple[list[Value], DraftLogits]:
        """Returns the effects that fill the candidates, and the logits that they come from."""
        drafter = self._drafter
        hidden = self.hidden_states()
        normed = self._norm(GatherOutputs(hidden), drafter.output_norm)
        logits = DraftLogits(self.logits(normed), drafter.shifted, target_ids=drafter.target_tokens)
        if drafter.markov:
            confidence_input = hidden if drafter.backbone else normed
            return self._markov_head(drafter.markov, confidence_input, logits), replace(logits, chained=True)
        effects: list[Value] = [*top_k(logits, self._config)]
        if drafter.selector:
            effects.append(self._selector(drafter.selector, normed))
        return effects, replace(logits, conditioned=drafter.selector is not None)

    def _norm(self, x: Value, weight: Tensor) -> Value:
        return RmsNorm(x, weight.size, self._drafter.eps, weight)

    def _rotated_heads(self, heads: Value, head_norm: Tensor) -> Value:
        return Rope(self._norm(heads, head_norm), self._drafter.head_dim, self._drafter.rope)

    def _attention_sublayer(self, index: int, layer: Layer, x: Value) -> Value:
        def attention(h: Value) -> Value:
            attended: Value = Attention(
                self._rotated_heads(Linear(h, layer.q, layer.q_bias), layer.q_norm),
                self._rotated_heads(Linear(h, layer.k, layer.k_bias), layer.k_norm),
                Linear(h, layer.v, layer.v_bias),
                self._drafter.head_dim,
                window=layer.window,
                causal=layer.causal,
                shared_cache=cache_name(index),
                shared_ring=self._has_rings,
            )
            if layer.head_gates:
                attended = attended * softplus(Linear(h, layer.head_gates))
            return Linear(attended, layer.attention_output, layer.attention_output_bias)

        return x + _between_convolutions(attention, self._norm(x, layer.attention_norm), layer.attention_convolution)

    def _mlp_sublayer(self, layer: Layer, x: Value) -> Value:
        def mlp(h: Value) -> Value:
            return Linear(silu(Linear(h, layer.gate)) * Linear(h, layer.up), layer.down)

        return x + _between_convolutions(mlp, self._norm(x, layer.ffn_norm), layer.ffn_convolution)

    def _selector(self, selector: Selector, normed: Value) -> Value:
        constants = {
            "top_k": selector.top_k,
            "shifted": self._drafter.shifted,
            "predecessors": selector.predecessors.type,
            "successors": selector.successors.type,
        }
        operands: Operands = {
            "hidden": Linear(normed, selector.projection),
            "candidates": candidates(self._config),
            "predecessors": RawWeights(selector.predecessors),
            "successors": RawWeights(selector.successors),
        }
        return Portable("candidate_selector", constants, operands, warps=8, shared_bytes=SELECTOR_SHARED_BYTES)

    def _markov_head(self, markov: Markov, confidence_input: Value, logits: DraftLogits) -> list[Value]:
        """Each round settles one more position. A round over all positions costs as little as a round over one."""
        effects: list[Value] = []
        for remaining in reversed(range(self._drafter.block)):
            previous = Embed(markov.embedding)
            bias = Linear(previous, markov.projection, max_outputs=self._config.draft.vocab)
            biased = replace(logits, bias=bias, chained=True)
            effects += top_k(biased, self._config, feeds=remaining > 0)
        if head := markov.confidence:
            operands: Operands = {
                "hidden_logit": Linear(confidence_input, head.hidden_weight),
                "previous_logit": Linear(previous, head.previous_weight),
                "candidates": candidates(self._config),
                "bias": head.bias,
            }
            effects.append(Portable("confidence_head", {}, operands, warps=1))
        return effects


def _between_convolutions(sublayer: Callable[[Value], Value], x: Value, convolution: Convolution | None) -> Value:
    """DFlash2 convolves a sublayer's input and its output along the block, with weights that depend on the input."""
    if not convolution:
        return sublayer(x)
    delta = Linear(x, convolution.projection)
    shape = {"width": x.width, "conv_kernel": convolution.kernel_size, "group": convolution.group_size}

    def convolve(side: int, values: Value) -> Value:
        operands: Operands = {"x": values, "delta": delta, "base": convolution.base}
        return Portable("dynamic_conv", {**shape, "side": side}, operands, size=x.width)

    return convolve(1, sublayer(convolve(0, x)))


def _has_state(target: Network, config: Config) -> bool:
    """A model with only paged caches resumes a prefix at any token. A ring buffer would limit it to snapshots."""
    return any(cache.kind is not CacheKind.PAGED for op in target.find(Value) for cache in op.caches(config.kv.types))
