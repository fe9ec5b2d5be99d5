"""The drafter's forward pass in NumPy. It is slow, and is the reference that the drafter's kernels are tested with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from luce.models.kv_types import as_cached
from luce.models.network import Network
from luce.models.reference import Reference
from luce.models.reference.forward import Forward
from luce.models.reference.functions import Floats, rms_norm, rotate, sigmoid, silu
from luce.models.reference.weights import Weights
from luce.models.tensor import Tensor
from luce.optimizations.dflash.drafter import PREFIX, Backbone, Convolution, Drafter, Layer, Markov, Selector


@dataclass(frozen=True)
class Draft:
    """Token ids are the target's. Logits are over the drafter's output vocabulary, and `tokens` maps that to ids."""

    features: Floats  # (context, feature layers * hidden_size)
    hidden: Floats  # (block, hidden_size), after the final RMSNorm, or with a backbone before it
    logits: Floats  # (block, output vocab)
    tokens: NDArray[np.int64]
    # The greedy draft tokens. The first axis of each field below runs over them.
    chain: list[int]
    # DFlash2's top-k tokens, best first.
    # edges[i, a, b] is the logit of candidate b after candidate a of position i - 1. For i = 0, every a is the anchor.
    candidates: NDArray[np.int64] | None = None
    edges: Floats | None = None
    # DSpark's logits with the Markov bias added, and its predicted acceptance probabilities, both along the chain.
    biased: Floats | None = None
    confidences: Floats | None = None


@dataclass(frozen=True)
class TargetAndDrafter:
    target: Weights
    drafter: Weights

    def data(self, name: str) -> NDArray[np.uint8]:
        return (self.drafter if name.startswith(PREFIX) else self.target).data(name)


class DraftReference:
    """`gpu_rounding` means what it does for the target's Reference. `ops`, if given, reads all weights instead."""

    def __init__(
        self,
        target: Network,
        target_weights: Weights,
        drafter: Drafter,
        weights: Weights,
        *,
        gpu_rounding: bool = False,
        ops: Reference | None = None,
    ) -> None:
        self.target, self.drafter = target, drafter
        self._ops = ops or Reference(target, TargetAndDrafter(target_weights, weights), gpu_rounding=gpu_rounding)

    def draft(self, context: Sequence[int], anchor: int) -> Draft:
        """The target has prefilled `context`, and has sampled `anchor` as the next token."""
        return self.draft_from(self.features(context), anchor)

    def features(self, context: Sequence[int]) -> Floats:
        outputs = self._ops.layer_outputs(context)
        features = [outputs[layer] for layer in self.drafter.feature_layers]
        if hidden_state := self.target.hidden_state:
            features = [self._ops.run(hidden_state, context, residual) for residual in features]
        return np.hstack(features)

    def draft_from(self, features: Floats, anchor: int) -> Draft:
        drafter, ops = self.drafter, self._ops
        normed = list(map(self._norm, np.hsplit(features, len(drafter.feature_layers)), drafter.feature_norms))
        context = self._norm(
            ops.multiply(np.hstack(normed or [features]), drafter.feature_projection), drafter.context_norm
        )
        block = [anchor] + [drafter.mask_token] * (drafter.block - 1)
        x = ops.rows(drafter.embedding or self.target.embedding_table, block) * np.float32(drafter.embedding_scale)
        for layer in drafter.layers:
            x = self._layer(layer, x, context)
        if drafter.backbone:
            x = self._backbone(drafter.backbone, block, x, context)
        final = self._norm(x, drafter.output_norm)
        hidden = x if drafter.backbone else final
        logits = ops.multiply(final, drafter.output or self.target.lm_head_weight) * np.float32(drafter.logit_scale)
        if cap := drafter.logit_softcap:
            logits = cap * np.tanh(logits / cap)
        listed = ops.floats(drafter.target_tokens) if drafter.target_tokens else np.arange(self.target.vocab)
        tokens = listed.astype(np.int64)
        draft = Draft(features, hidden, logits, tokens, tokens[logits[-drafter.depth :].argmax(axis=1)].tolist())
        if drafter.selector:
            return self.selected(draft, drafter.selector, anchor)
        return self._biased(draft, drafter.markov, anchor) if drafter.markov else draft

    def _norm(self, x: Floats, weight: Tensor) -> Floats:
        return rms_norm(x, self.drafter.eps) * self._ops.floats(weight)

    def _linear(self, x: Floats, matrix: Tensor, bias: Tensor | None) -> Floats:
        result = self._ops.multiply(x, matrix)
        return result + self._ops.floats(bias) if bias else result

    def _backbone(self, backbone: Backbone, block: Sequence[int], x: Floats, context: Floats) -> Floats:
        caches: dict[str, tuple[Floats, Floats]] = {}
        for store in backbone.context_rows:
            self._ops.forward(store, [0] * len(context), context, caches)
        for part in backbone.blocks:
            forward = Forward(self._ops, block, self._ops.kv_types, len(context), caches, {part.input: x})
            forward.run(part.ops, self._ops.evaluate)
            x = forward[part.output]
        return x

    def _layer(self, layer: Layer, x: Floats, context: Floats) -> Floats:
        multiply = self._ops.multiply
        normed, convolution = self._norm(x, layer.attention_norm), layer.attention_convolution
        if self.drafter.feature_norms:
            context = self._norm(context, layer.attention_norm)
        attended = self._attention(layer, self._convolved(convolution, 0, normed, normed), context)
        output = self._linear(attended, layer.attention_output, layer.attention_output_bias)
        x = x + self._convolved(convolution, 1, normed, output)

        normed, convolution = self._norm(x, layer.ffn_norm), layer.ffn_convolution
        inputs = self._convolved(convolution, 0, normed, normed)
        activated = silu(multiply(inputs, layer.gate)) * multiply(inputs, layer.up)
        return x + self._convolved(convolution, 1, normed, multiply(activated, layer.down))

    def _convolved(self, convolution: Convolution | None, side: int, normed: Floats, z: Floats) -> Floats:
        if convolution is None:
            return z
        deltas = self._ops.multiply(normed, convolution.projection).reshape(len(z), 2, convolution.kernel_size, -1)
        weights = self._ops.floats(convolution.base)[side] + deltas[:, side].repeat(convolution.group_size, axis=-1)
        earlier = np.stack([np.pad(z, [(lag, 0), (0, 0)])[: len(z)] for lag in range(convolution.kernel_size)], axis=1)
        result: Floats = (weights * earlier).sum(axis=1)
        return result

    def _attention(self, layer: Layer, x: Floats, context: Floats) -> Floats:
        """The context and the block form one sequence of keys and values. Only the block's tokens have queries."""
        drafter, rows = self.drafter, np.vstack([context, x])

        def heads(matrix: Tensor, bias: Tensor | None, norm: Tensor | None = None) -> Floats:
            values = self._linear(rows, matrix, bias).reshape(len(rows), -1, drafter.head_dim).swapaxes(0, 1)
            return rotate(self._norm(values, norm), drafter.rope) if norm else values

        q = heads(layer.q, layer.q_bias, layer.q_norm)[:, len(context) :]
        k, v = heads(layer.k, layer.k_bias, layer.k_norm), heads(layer.v, layer.v_bias)
        if self._ops.kv_types:
            k, v = map(as_cached, (k, v), self._ops.kv_types)
        q, k, v = (self._ops.as_mma_operand(each).repeat(drafter.heads // len(each), axis=0) for each in (q, k, v))
        distance = np.arange(len(context), len(rows))[:, None] - np.arange(len(rows))
        is_visible = (distance < (layer.window or len(rows))) & ((distance >= 0) | (not layer.causal))
        scores = np.where(is_visible, q @ k.swapaxes(1, 2) * drafter.head_dim**-0.5, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        result: Floats = self._ops.as_mma_operand(weights) @ v / weights.sum(axis=-1, keepdims=True)
        if layer.head_gates:
            result *= np.logaddexp(0, self._ops.multiply(x, layer.head_gates)).T[..., None]
        return result.swapaxes(0, 1).reshape(len(x), -1)

    def selected(self, draft: Draft, selector: Selector, anchor: int) -> Draft:
        """Returns the draft with the candidates, edges and chain that the selector makes of its logits."""
        logits, hidden = draft.logits[-self.drafter.depth :], draft.hidden[-self.drafter.depth :]
        columns = np.argsort(-logits, axis=1, kind="stable")[:, : selector.top_k]
        candidates, gates = draft.tokens[columns], self._ops.multiply(hidden, selector.projection)
        before, best = [anchor] * selector.top_k, 0
        edges: list[Floats] = []
        chain = []
        for position, tokens in enumerate(candidates.tolist()):
            gated = self._ops.rows(selector.predecessors, before) * gates[position]
            edges.append(logits[position, columns[position]] + gated @ self._ops.rows(selector.successors, tokens).T)
            before, best = tokens, int(edges[position][best].argmax())
            chain.append(tokens[best])
        return replace(draft, chain=chain, candidates=candidates, edges=np.stack(edges))

    def markov_bias(self, markov: Markov, previous: int) -> Floats:
        bias: Floats = self._ops.multiply(self._ops.rows(markov.embedding, [previous]), markov.projection)[0]
        return bias

    def confidences(self, markov: Markov, hidden: Floats, previous: list[int]) -> Floats:
        ops, head = self._ops, markov.confidence
        assert head
        hidden_term = hidden @ ops.floats(head.hidden_weight)[0]
        previous_term = ops.rows(markov.embedding, previous) @ ops.floats(head.previous_weight)[0]
        return sigmoid(hidden_term + previous_term + ops.floats(head.bias))

    def _biased(self, draft: Draft, markov: Markov, anchor: int) -> Draft:
        depth, chain, biased = self.drafter.depth, [anchor], []
        for logits in draft.logits[-depth:]:
            biased.append(logits + self.markov_bias(markov, chain[-1]))
            chain.append(int(draft.tokens[biased[-1].argmax()]))
        confidences = self.confidences(markov, draft.hidden[-depth:], chain[:-1]) if markov.confidence else None
        return replace(draft, chain=chain[1:], biased=np.stack(biased), confidences=confidences)
