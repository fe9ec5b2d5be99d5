"""The texts that have been computed, as one tree of pages.

Keys and values can be cut back to any token. A recurrent state cannot, so a model that has one resumes only where a
snapshot was taken. A snapshot within a page hangs on a leaf that holds that part of the page.
"""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import numpy as np
from numpy.typing import NDArray

from luce.codegen.plan import PAGE_TOKENS, ceil_div


@dataclass(eq=False, slots=True)
class Piece:
    """A node's page or its state, in any of three places."""

    node: "Node"
    is_state: bool
    number: int | None = None
    data: NDArray[np.uint8] | None = None
    is_filed: bool = False
    last_use: int = 0
    # Of a state: how many requests resumed from it, and whether a conversation may still come back to it.
    uses: int = 0
    is_wanted: bool = True

    @property
    def name(self) -> str:
        return f"{self.node.key}.{'state' if self.is_state else 'page'}"


class Node:
    """Up to a page of tokens. Its key is made from all tokens since the root, whose own key names the build."""

    __slots__ = ("children", "end", "key", "page", "parent", "state", "tokens")

    def __init__(self, parent: "Node | str", tokens: tuple[int, ...] = ()) -> None:
        self.parent = None if isinstance(parent, str) else parent
        self.key: str = parent if isinstance(parent, str) else key_after(parent.key, tokens)
        self.tokens = tokens
        self.end: int = len(tokens) + (self.parent.end if self.parent else 0)
        self.children: dict[tuple[int, ...], Node] = {}
        self.page = Piece(self, is_state=False)
        self.state: Piece | None = None

    def child(self, tokens: Sequence[int]) -> "Node":
        key = tuple(tokens)
        if key not in self.children:
            self.children[key] = Node(self, key)
        return self.children[key]

    def path(self) -> "list[Node]":
        """From below the root to this one."""
        path, node = [], self
        while node.parent:
            path.append(node)
            node = node.parent
        return path[::-1]

    def subtree(self) -> "Iterator[Node]":
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += node.children.values()


@dataclass(frozen=True)
class Match:
    """A text can resume after `length` tokens, from the pages of `path` and from `state`."""

    length: int = 0
    path: list[Node] = field(default_factory=list)
    state: Piece | None = None
    # Every state that the text passes.
    states: list[Piece] = field(default_factory=list)
    # The tokens that it has in common with the most similar text, and whether that one goes on otherwise.
    common: int = 0
    diverges: bool = False
    # The key of the first whole page that the tree lacks.
    missing: str = ""


def key_after(key: str, tokens: Sequence[int]) -> str:
    return hashlib.sha256(key.encode() + array("i", tokens).tobytes()).hexdigest()[:32]


def find(root: Node, tokens: Sequence[int], *, is_recurrent: bool) -> Match:
    """The last token is always left to be read, since its logits are needed."""
    node, states = root, []
    while True:
        ahead = tuple(tokens[node.end : node.end + PAGE_TOKENS])
        alike = [child for child in node.children.values() if child.tokens[:1] == ahead[:1]]
        states += [child.state for child in alike if child.state and child.tokens == ahead[: len(child.tokens)]]
        if len(ahead) < PAGE_TOKENS or ahead not in node.children:
            break
        node = node.children[ahead]

    def in_common(child: Node) -> int:
        return sum(takewhile(bool, map(eq, child.tokens, ahead)))

    nearest = max(alike, key=in_common, default=node)
    common = node.end + (in_common(nearest) if alike else 0)
    diverges = common < len(tokens) and (common < nearest.end or bool(nearest.children))
    length, state = min(common, len(tokens) - 1), None
    if is_recurrent:
        state = max((each for each in states if each.node.end <= length), key=lambda each: each.node.end, default=None)
        length, nearest = (state.node.end, state.node) if state else (0, root)
    path = nearest.path()[: ceil_div(length, PAGE_TOKENS)]
    return Match(length, path, state, states, common, diverges, key_after(node.key, ahead))
