"""The portable ops that turn a drafter's logits into token trees, and verify them. See templates/portable/."""

from dataclasses import dataclass

from luce.codegen.plan import ceil_div
from luce.codegen.portable import Portable, Scratch
from luce.conf.schema import Config
from luce.engine.runtime.library import MAX_TREE_TOKENS, TREE
from luce.models.graph import Value
from luce.models.tensor import Tensor

# These three repeat templates/portable/candidates.h.
CANDIDATES = 16
SEGMENT_TOKENS = 1024
SEGMENT_SUMMARY_BYTES = 8
# This repeats templates/portable/top_k_final.h.
MAX_LISTED = 256
# No draft block has more tokens than this.
MAX_DEPTH = 32


def candidates(config: Config) -> Scratch:
    """For each draft token, its candidates' ids, and their log-probabilities after each of the previous token's."""
    return Scratch("candidates", config.batch.outputs * 4 * CANDIDATES * (1 + CANDIDATES), "portable::Candidates")


@dataclass(frozen=True)
class DraftLogits:
    logits: Value
    # Whether a token of the draft block predicts the next position. Otherwise it predicts its own.
    shifted: bool
    bias: Value | None = None
    # The target's id for each logit, when the drafter has a smaller vocabulary.
    target_ids: Tensor | None = None
    # Whether a position's logits are conditioned on the best token of each position before it.
    chained: bool = False
    # Whether a later op gives each candidate of the previous position edges of its own, as DFlash2's selector does.
    conditioned: bool = False


def top_k(draft: DraftLogits, config: Config, *, feeds: bool = False) -> list[Portable]:
    """Fills the candidates. With `feeds` it instead makes each position's best token the next position's input."""
    segments = ceil_div(draft.logits.width, SEGMENT_TOKENS)
    nbytes = config.batch.outputs * segments * SEGMENT_SUMMARY_BYTES
    summaries = Scratch("segment summaries", nbytes, "portable::SegmentSummary")
    inputs = {"logits": draft.logits, "bias": draft.bias}
    partial = Portable(
        "top_k_partial", {}, {**inputs, "summaries": summaries}, warps=2, shared_bytes=4 * SEGMENT_TOKENS
    )
    final = Portable(
        "top_k_final",
        {"shifted": draft.shifted, "chained": draft.chained, "feeds": feeds},
        {**inputs, "summaries": summaries.read_only, "candidates": candidates(config), "target_ids": draft.target_ids},
        warps=16,
        shared_bytes=8 * (segments + MAX_LISTED + 2 * CANDIDATES + 1),
    )
    return [partial, final]


def build_tree(config: Config, *, shifted: bool, chained: bool = False, conditioned: bool = True) -> Portable:
    """DraftLogits explains the flags. With `conditioned`, the kernel assumes nothing about the candidates' edges."""
    position_bytes = 4 * (2 * CANDIDATES + (CANDIDATES if conditioned else 1))
    # A Node, and its entries of the frontier.
    node_bytes = 4 * (13 + CANDIDATES)
    return Portable(
        "build_tree",
        {"shifted": shifted, "chained": chained, "conditioned": conditioned, "max_depth": MAX_DEPTH},
        {"candidates": candidates(config).read_only},
        shared_bytes=TREE.itemsize + MAX_DEPTH * position_bytes + MAX_TREE_TOKENS * node_bytes,
    )


def accept_path() -> Portable:
    return Portable("accept_path", warps=1, shared_bytes=MAX_TREE_TOKENS * 12)
