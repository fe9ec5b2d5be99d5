"""Finds where a text's suffix occurred before, and builds a draft tree of what followed there."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from luce.engine.runtime.batch import int32_ids

# A longer match says little more.
MAX_MATCH = 32
# Of the matches that are this long, only the latest MAX_TIES are compared further, which bounds a search's time.
TIE_LENGTH = 8
MAX_TIES = 256
# It pads the text's start, and equals no token.
_NO_TOKEN = -1
_HASH_FACTOR = 40503


class Match(NamedTuple):
    after: int  # the index of the token that followed
    length: int


class Node(NamedTuple):
    probability: float
    token: int
    parent: int  # 0 is the root, and 1 the first node


class Index:
    """Searches one text for matches of at least `min_match` tokens. The caller goes on appending to `tokens`.

    A search is a vectorized scan over a 16-bit hash of the last two tokens at each position.
    Building a hash table of a long prompt's n-grams would stall every request.
    """

    def __init__(self, tokens: list[int], min_match: int) -> None:
        self._tokens, self._min_match = tokens, min_match
        self._allocate(2 * len(tokens) + 1)

    def matches(self, max_matches: int) -> list[Match]:
        """Returns the longest matches of the text's suffix, and among equals the latest."""
        self._copy_new_tokens()
        ends = self._candidate_ends(max_matches)
        if not len(ends):
            return []
        differs = self._windows[ends] != self._windows[len(self._tokens) - 1]
        differs[:, 0] = True
        keys = differs[:, ::-1].argmax(axis=1) << 32 | ends
        keys.sort()
        best = [divmod(key, 1 << 32) for key in keys[: -max_matches - 1 : -1].tolist()]
        return [Match(end + 1, length) for length, end in best if length >= self._min_match]

    def tree(self, matches: Sequence[Match], *, nodes: int, width: int, depth: int) -> list[Node]:
        """Returns the most probable continuations, in that order, from a best-first search."""
        tree: list[Node] = []
        frontier = self._children(matches, 1.0, 0, 0, width) if depth else []
        heapq.heapify(frontier)
        while frontier and len(tree) < nodes:
            negated, parent, token, level, agreeing = heapq.heappop(frontier)
            tree.append(Node(-negated, token, parent))
            for child in self._children(agreeing, -negated, len(tree), level, width) if level < depth else ():
                heapq.heappush(frontier, child)
        return tree

    def _candidate_ends(self, max_matches: int) -> NDArray[np.intp]:
        """Returns the last indices of some earlier occurrences of the suffix, among which the best matches are."""
        last, max_ties = len(self._tokens) - 1, max(MAX_TIES, max_matches)
        (ends,) = (self._hashes[:last] == self._hashes[last]).nonzero()
        # Each round keeps the occurrences whose match extends one token further back, and the latest few of the others.
        shorter = []
        for distance in range(min(self._min_match, 2), TIE_LENGTH):
            if len(ends) <= max_ties:
                break
            earlier = self._padded[MAX_MATCH - distance :]
            extends = earlier.take(ends) == earlier[last]
            shorter.append(ends[~extends][-max_matches:])
            ends = ends[extends]
        return np.concatenate([*shorter, ends[-max_ties:]]) if shorter else ends[-max_ties:]

    def _allocate(self, capacity: int) -> None:
        # A copy of the first `_copied` tokens, after enough padding that window i ends with token i.
        self._padded = np.full(MAX_MATCH + capacity, _NO_TOKEN, np.int32)
        self._windows = sliding_window_view(self._padded, MAX_MATCH + 1)
        self._hashes = np.empty(capacity, np.uint16)
        self._copied = 0

    def _copy_new_tokens(self) -> None:
        if len(self._tokens) > len(self._hashes):
            self._allocate(2 * len(self._tokens))
        start, end = self._copied, len(self._tokens)
        new = self._padded[MAX_MATCH + start : MAX_MATCH + end]
        new[:] = int32_ids(self._tokens[start:])
        if self._min_match > 1:
            new = new + _HASH_FACTOR * self._padded[MAX_MATCH - 1 + start : MAX_MATCH - 1 + end]
        self._hashes[start:end] = new
        self._copied = end

    def _children(
        self, matches: Sequence[Match], probability: float, parent: int, level: int, width: int
    ) -> list[tuple[float, int, int, int, list[Match]]]:
        """Returns heap items for a node's children.

        Each match votes for its next token, with its length so far. Some votes are held back for an unseen token.
        """
        end, voters = len(self._tokens), defaultdict(list)
        for match in matches:
            # A match that reaches the end of the text is a repetition, so it wraps around.
            voters[self._tokens[match.after + level % (end - match.after)]].append(match)
        votes = {token: sum(match.length + level for match in agreeing) for token, agreeing in voters.items()}
        total = sum(votes.values()) + 3 * len(matches) ** 0.5
        # An image's tokens have negative ids, and cannot be sampled.
        best = heapq.nlargest(width, (token for token in votes if token >= 0), key=votes.__getitem__)
        return [(-probability * votes[token] / total, parent, token, level + 1, voters[token]) for token in best]
