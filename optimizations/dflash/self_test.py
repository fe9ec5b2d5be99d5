"""The drafter's part in the self-test. One layer of each kind has random weights in turn, and the others have zeros."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from gguf import quantize

from luce.conf.schema import Config
from luce.conf.schema.draft import DraftKind
from luce.engine.startup.self_test.drafting import DrafterCase, ExpectedDraft, top_log_probabilities
from luce.engine.startup.self_test.weights import ExtraWeights
from luce.models.network import Network
from luce.models.ops.compressed_attention import StoreRows
from luce.models.ops.moe import Route
from luce.models.reference import Reference
from luce.models.reference.functions import Floats
from luce.optimizations.ddtree.ops import CANDIDATES
from luce.optimizations.dflash.drafter import Drafter, Markov
from luce.optimizations.dflash.reading import tensors_in
from luce.optimizations.dflash.reference import Draft, DraftReference
from luce.optimizations.dflash.sources import drafter_for

# Two logits that are closer than this are a near tie.
_MARGIN = 0.01
_BIAS_STEP = 8.0


def self_test(config: Config, target: Network) -> Iterator[DrafterCase]:
    if config.draft.kind is not DraftKind.dflash or config.draft.device:
        return
    drafter = drafter_for(config, target)
    masks = [drafter.mask_token] * (drafter.block - 1)
    row_cache = drafter.backbone.context_rows[0].find(StoreRows)[0].cache if drafter.backbone else None
    for alone in _each_kind_of_layer_alone(drafter):
        yield DrafterCase(_weights_of(alone, target), masks, drafter.depth, partial(_expect, alone), row_cache)


def _each_kind_of_layer_alone(drafter: Drafter) -> Iterator[Drafter]:
    """Of a backbone only the last layer is tried, since a layer of zeros after it would average its streams."""
    if backbone := drafter.backbone:
        last = replace(backbone, context_rows=backbone.context_rows[-1:], layers=backbone.layers[-1:])
        yield replace(drafter, backbone=last)
    kinds = set()
    for layer in drafter.layers:
        kind = (layer.window, layer.causal, *((tensor.shape, tensor.type) for tensor in tensors_in(layer)))
        if kind not in kinds:
            kinds.add(kind)
            yield replace(drafter, layers=(layer,))


def _weights_of(drafter: Drafter, target: Network) -> ExtraWeights:
    # These tensors multiply or are looked up, and are not summed over. So their values must be near 1 to matter.
    convolutions = (each for layer in drafter.layers for each in (layer.attention_convolution, layer.ffn_convolution))
    tables = [each.base for each in convolutions if each]
    if drafter.selector:
        tables.append(drafter.selector.predecessors)
    if drafter.markov:
        tables.append(drafter.markov.embedding)
    fixed = {}
    if ids := drafter.target_tokens:
        permutation = np.random.default_rng(0).permutation(target.vocab)
        fixed[ids] = permutation[: ids.size].astype(np.float32).view(np.uint8)
    # A router's input depends on the context, so only a bias that outweighs every score can rule out a near tie.
    for route in (op for block in drafter.backbone.blocks for op in block.find(Route)) if drafter.backbone else ():
        assert route.selection_bias
        ranks = np.random.default_rng(0).permutation(route.experts).astype(np.float32)
        fixed[route.selection_bias] = quantize(_BIAS_STEP * ranks, route.selection_bias.type).view(np.uint8)
    gains = {table: table.inputs**0.5 for table in tables}
    if drafter.markov:
        # The confidence head divides by 1 - p of the best token, which fp32 loses if that token is all but certain.
        gains[drafter.output_norm] = 0.5
    return ExtraWeights(frozenset(tensors_in(drafter)), drafter.output, gains, fixed)


def _expect(drafter: Drafter, ops: Reference, context: Sequence[int], anchor: int, drafted: Floats) -> ExpectedDraft:
    reference = DraftReference(ops.network, ops.weights, drafter, ops.weights, ops=ops)
    draft = reference.draft(context, anchor)
    vocab = drafted.shape[1]  # `draft.vocab` may have reduced it
    draft = replace(draft, logits=draft.logits[:, :vocab], tokens=draft.tokens[:vocab])
    on_device = replace(draft, logits=drafted)
    if drafter.markov:
        return ExpectedDraft(draft.logits, partial(_markov_children, reference, drafter.markov, on_device, anchor))
    if drafter.selector:
        selected = reference.selected(on_device, drafter.selector, anchor)
        return ExpectedDraft(draft.logits, partial(_selected_children, selected))
    return ExpectedDraft(draft.logits, partial(_independent_children, on_device, drafter.depth))


def _independent_children(draft: Draft, depth: int, path: Sequence[int], first: int | None) -> dict[int, float]:
    best = top_log_probabilities(draft.logits[len(path) - depth], CANDIDATES)
    return {int(draft.tokens[index]): value for index, value in best.items()}


def _selected_children(draft: Draft, path: Sequence[int], first: int | None) -> dict[int, float]:
    assert draft.candidates is not None and draft.edges is not None
    level = len(path)
    previous = draft.candidates[level - 1].tolist().index(path[-1]) if path else 0
    edges = draft.edges[level][previous][:CANDIDATES]
    return dict(zip(draft.candidates[level].tolist(), (edges - np.logaddexp.reduce(edges)).tolist(), strict=False))


def _markov_children(
    reference: DraftReference, markov: Markov, draft: Draft, anchor: int, path: Sequence[int], first: int | None
) -> dict[int, float]:
    position, previous = len(path) - reference.drafter.depth, [anchor, *path][-1]
    logits = draft.logits[position] + reference.markov_bias(markov, previous)[: len(draft.tokens)]
    # One more candidate than the device has, since the last place may be a near tie too.
    best = top_log_probabilities(logits + _MARGIN * (draft.tokens == first), CANDIDATES + 1)
    values = np.array(list(best.values()))
    if markov.confidence:
        # The best candidate gets the predicted acceptance probability, and the others share the rest.
        (chance,) = reference.confidences(markov, draft.hidden[[position]], [previous])
        others = np.exp(values[1:]) * (1 - chance) / max(1 - np.exp(values[0]), 1e-6)
        values = np.log([chance, *np.minimum(others, 0.99 * chance)])
    return dict(zip(draft.tokens[list(best)].tolist(), values.tolist(), strict=True))
