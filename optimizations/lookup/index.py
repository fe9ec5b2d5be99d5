"""Finds where a text's ending occurred before, and makes a tree of what followed there."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# A longer match says little more.
LONGEST = 32


class Match(NamedTuple):
    after: int  # the index of the token that followed
    length: int


class Node(NamedTuple):
    chance: float
    token: int
    parent: int  # 0 is the root, and 1 the first node


class Index:
    """Of one growing text, whose every run of `shortest` tokens it remembers."""

    def __init__(self, tokens: list[int], shortest: int) -> None:
        self._tokens, self._shortest = tokens, shortest
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = shortest

    def matches(self, most: int) -> list[Match]:
        """The longest and latest few. An ending is looked up by its rarest runs, so a common last word hides none."""
        tokens, end, size = self._tokens, len(self._tokens), self._shortest
        for after in range(self._indexed, end):
            self._ends[tuple(tokens[after - size : after])].append(after)
        self._indexed = max(self._indexed, end)
        runs = [
            (earlier, back)
            for back in range(min(LONGEST // 2, end - size + 1))
            # A run before the very end has been indexed where it stands, which is no earlier occurrence.
            if len(earlier := self._ends.get(tuple(tokens[end - back - size : end - back]), ())) > bool(back)
        ]
        rarest = sorted(runs, key=lambda run: len(run[0]))[:4]
        starts = {after + back for earlier, back in runs[:1] + rarest for after in earlier[-most:]}
        found = [Match(after, self._length(after)) for after in starts if after < end]
        return heapq.nlargest(most, (match for match in found if match.length >= size), key=lambda match: match[::-1])

    def tree(self, matches: Sequence[Match], *, nodes: int, width: int, depth: int) -> list[Node]:
        """The likeliest continuations, in that order."""
        tree: list[Node] = []
        frontier = self._children(matches, 1.0, 0, 0, width) if depth else []
        heapq.heapify(frontier)
        while frontier and len(tree) < nodes:
            negated, parent, token, level, agreeing = heapq.heappop(frontier)
            tree.append(Node(-negated, token, parent))
            for child in self._children(agreeing, -negated, len(tree), level, width) if level < depth else ():
                heapq.heappush(frontier, child)
        return tree

    def _length(self, after: int) -> int:
        tokens, length = self._tokens, 0
        while length < min(LONGEST, after) and tokens[after - 1 - length] == tokens[-1 - length]:
            length += 1
        return length

    def _children(
        self, matches: Sequence[Match], chance: float, parent: int, level: int, width: int
    ) -> list[tuple[float, int, int, int, list[Match]]]:
        """Each match votes for its next token, the more the longer it has held. Some votes go to none of them."""
        end, voters = len(self._tokens), defaultdict(list)
        for match in matches:
            # A match that runs into the end of the text goes on as the repetition that it is.
            voters[self._tokens[match.after + level % (end - match.after)]].append(match)
        votes = {token: sum(match.length + level for match in agreeing) for token, agreeing in voters.items()}
        total = sum(votes.values()) + 3 * len(matches) ** 0.5
        best = heapq.nlargest(width, votes, key=votes.__getitem__)
        return [(-chance * votes[token] / total, parent, token, level + 1, voters[token]) for token in best]
