"""An MTP block as ops of its model's program.

The model's own forward pass fills the block's KV cache, and saves the last token's hidden state in the state slot.
A draft runs the block once for each draft token. Round i settles token i, and makes it the input of position i + 1.
Every round runs all positions of the draft, since they cost little more than one.
"""

from dataclasses import replace

from luce.codegen.portable import CacheContents, Operands, Portable, Scratch
from luce.codegen.program import GatherOutputs
from luce.conf.schema import Config
from luce.models.caches import Cache, CacheKind, Commit
from luce.models.graph import Dtype, Value, schedule
from luce.models.network import Mtp, Network
from luce.models.ops.attention import Attention, StoreKv
from luce.models.ops.latent_attention import LatentAttention
from luce.models.ops.linear import Linear
from luce.optimizations.ddtree.ops import DraftLogits, top_k

# How many tokens a draft has, unless `draft.block` says otherwise.
DEFAULT_DEPTH = 4
KV_CACHE = "mtp"


def depth_of(config: Config) -> int:
    return min(config.draft.block or DEFAULT_DEPTH, config.batch.outputs, config.batch.tokens)


def block_of(network: Network) -> Mtp:
    assert network.mtp, "draft=mtp has been refused for a model without one"
    return network.mtp


class MtpGraph:
    def __init__(self, network: Network, config: Config) -> None:
        self._network, self._config, self._mtp = network, config, block_of(network)
        state_bytes = Dtype.FLOAT.itemsize * network.hidden_size
        self._saved_state = Cache("mtp state", CacheKind.STATE, Commit.REPLAY, state_bytes, shared=True)
        self._tree_log = Scratch("mtp tree log", config.batch.tree_tokens * state_bytes)

    def context(self, last_layer_output: Value) -> list[Value]:
        """Returns the effects that keep the block's caches up to date in the model's own forward pass."""
        states = self._network.final_norm(last_layer_output)
        layer_input = self._layer_input(states)
        # Only the ops that lead to the block's keys and values are needed here. The others get no user.
        ops = schedule([self._mtp.layer(layer_input)], known=[layer_input])
        (attention,) = (op for op in ops if isinstance(op, Attention | LatentAttention))
        operands: Operands = {"states": states, "saved_state": self._saved_state, "tree_log": self._tree_log}
        save_state = Portable("mtp_save_state", {"width": states.width}, operands, warps=16)
        # The layer's input reads the saved state, so the new one is saved last.
        return [_store_only(attention), save_state]

    def draft(self) -> tuple[list[Value], DraftLogits]:
        """Returns the effects of all rounds, and the last round's logits."""
        depth = depth_of(self._config)
        effects: list[Value] = []
        states = None
        for position in range(depth):
            hidden = self._layer_input(states)
            for sublayer in self._mtp.layer.sublayers:
                hidden = sublayer(hidden, rewrite=_with_shared_cache)
            states = self._mtp.final_norm(GatherOutputs(hidden))
            logits = DraftLogits(self._mtp.lm_head(states, rewrite=self._with_draft_vocab), shifted=True, chained=True)
            effects += top_k(logits, self._config, feeds=position + 1 < depth)
        return effects, logits

    def _with_draft_vocab(self, op: Value) -> Value:
        return replace(op, max_outputs=self._config.draft.vocab) if isinstance(op, Linear) else op

    def _layer_input(self, states: Value | None) -> Value:
        mtp, width = self._mtp, self._network.hidden_size
        operands: Operands = {
            "embedded": mtp.embedding(),
            "states": states,
            "saved_state": CacheContents(self._saved_state),
            "embedding_norm": mtp.embedding_norm,
            "state_norm": mtp.state_norm,
        }
        joined = Portable("mtp_input", {"width": width, "eps": mtp.eps}, operands, size=2 * width, warps=16)
        return Linear(joined, mtp.projection)


def _store_only(attention: Attention | LatentAttention) -> Value:
    if isinstance(attention, LatentAttention):
        return replace(attention, q=None, q_rope=None, shared_cache=KV_CACHE)
    return StoreKv(attention.k, attention.v, attention.head_dim, KV_CACHE)


def _with_shared_cache(op: Value) -> Value:
    return replace(op, shared_cache=KV_CACHE) if isinstance(op, Attention | LatentAttention) else op
