"""Speculative decoding with a drafter whose kernels turn a block of input tokens into a tree, on the device."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from luce.conf.schema import Config
from luce.conf.schema.draft import Residency
from luce.engine.runtime.executor import Executor
from luce.engine.runtime.runner import Runner, Weights
from luce.engine.scheduling.decoding import DecodeState
from luce.engine.speculation.budget import AcceptanceEstimate
from luce.engine.speculation.continuation import PromptLookup
from luce.engine.speculation.speculator import DraftProposal, Speculator
from luce.engine.speculation.trees import NO_CONTINUATION, Continuation
from luce.errors import LuceError


class BlockSpeculator(Speculator):
    """A block is the request's last token and then `masks`. Prompt lookup's continuation joins the same tree.

    The drafter's weights go to `executor`, which is by default the runner's draft executor.
    """

    def __init__(
        self,
        runner: Runner,
        config: Config,
        weights: Weights,
        depth: int,
        masks: Sequence[int],
        executor: Executor | None = None,
    ) -> None:
        super().__init__(runner, config, depth)
        if (tokens := 1 + len(masks)) > self.max_block_tokens:
            cause = f"the drafter's block has {tokens} tokens, and a pass gives logits for {self.max_block_tokens}"
            raise LuceError(f"{cause}; raise batch.outputs and batch.tokens, or set draft.block")
        self._weights, self._masks = weights, masks
        self._executor = executor or runner.draft_executor
        self._lookup_config = config.draft.lookup
        self._is_joint = config.draft.lookup.joint and config.ddtree.budget > 0
        self._lookups: WeakKeyDictionary[DecodeState, PromptLookup] = WeakKeyDictionary()
        self._is_persistent = config.draft.residency is Residency.persistent
        if self._is_persistent:
            self._executor.load_drafter(weights)
        self.on_idle()

    def propose(self, state: DecodeState, depth: int, estimate: AcceptanceEstimate) -> DraftProposal:
        nodes = self.nodes if self.width > 1 else min(self.nodes, depth)
        return DraftProposal(estimate.probabilities[:nodes], block=[state.tokens[-1], *self._masks])

    def look_up(self, state: DecodeState, depth: int) -> Continuation:
        if not self._is_joint:
            return NO_CONTINUATION
        if (lookup := self._lookups.get(state)) is None:
            lookup = self._lookups[state] = PromptLookup(state.tokens, self._lookup_config)
        continuation = lookup.continuation(min(depth, self._lookup_config.max_nodes))
        # A benchmark's step pays for the search, but must keep the size and the accepted length that it reports.
        return NO_CONTINUATION if self.forced_length else continuation

    def on_busy(self) -> None:
        if not self._is_persistent:
            self._executor.load_drafter(self._weights)

    def on_idle(self) -> None:
        if not self._is_persistent:
            self._executor.unload_drafter()
