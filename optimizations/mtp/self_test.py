"""The MTP block's part in the self-test, with its forward pass in NumPy."""

from collections.abc import Iterator, Sequence

import numpy as np

from luce.conf.schema import Config
from luce.conf.schema.draft import DraftKind
from luce.engine.startup.self_test.drafting import DrafterCase, ExpectedDraft, top_log_probabilities
from luce.engine.startup.self_test.weights import ExtraWeights
from luce.models.gguf.quant_mix import is_router
from luce.models.network import Network
from luce.models.ops.linear import Linear
from luce.models.reference import Reference
from luce.models.reference.functions import Floats, rms_norm
from luce.optimizations.ddtree.ops import CANDIDATES
from luce.optimizations.mtp.graph import block_of, depth_of


def self_test(config: Config, network: Network) -> Iterator[DrafterCase]:
    if config.draft.kind is not DraftKind.mtp:
        return
    mtp, depth = block_of(network), depth_of(config)
    blocks = (mtp.embedding, *mtp.layer.sublayers, mtp.final_norm, mtp.lm_head)
    tensors = frozenset({mtp.embedding_norm, mtp.state_norm, mtp.projection}.union(*(each.weights for each in blocks)))
    # The router's input depends on the context, so no choice of tokens could rule out a near tie between experts.
    zeros = {tensor: np.zeros(tensor.nbytes, np.uint8) for tensor in tensors if is_router(tensor)}
    (head,) = mtp.lm_head.find(Linear)
    yield DrafterCase(ExtraWeights(tensors, head.weight, fixed=zeros), [0] * (depth - 1), depth, _expect)


def mtp_logits(reference: Reference, context: Sequence[int], block: Sequence[int]) -> Floats:
    """Returns the logits after each token of `block`, which is the anchor and then the draft tokens."""
    network = reference.network
    mtp, tokens = block_of(network), list(context)
    states = reference.run(network.final_norm, tokens, reference.layer_outputs(tokens)[-1])
    # Each token is paired with the state of the token before it, and the first with zeros.
    states = np.pad(states, [(1, 0), (0, 0)])
    for token in block:
        tokens.append(token)
        embedded = rms_norm(reference.run(mtp.embedding, tokens), mtp.eps) * reference.floats(mtp.embedding_norm)
        normed_states = rms_norm(states, mtp.eps) * reference.floats(mtp.state_norm)
        hidden = reference.multiply(np.hstack([embedded, normed_states]), mtp.projection)
        *with_context, feed_forward = mtp.layer.sublayers
        for sublayer in with_context:
            hidden = reference.run(sublayer, tokens, hidden)
        last = reference.run(feed_forward, tokens[-1:], hidden[-1:])
        states = np.vstack([states, reference.run(mtp.final_norm, tokens[-1:], last)])
    return reference.run(mtp.lm_head, block, states[-len(block) :])


def _expect(reference: Reference, context: Sequence[int], anchor: int, drafted: Floats) -> ExpectedDraft:
    # The reference follows the device's own draft tokens, so a near tie cannot part them.
    block = [anchor, *drafted[:-1].argmax(axis=1).tolist()]
    logits = mtp_logits(reference, context, block)[:, : drafted.shape[1]]
    return ExpectedDraft(logits, lambda path, _: top_log_probabilities(drafted[len(path)], CANDIDATES))
