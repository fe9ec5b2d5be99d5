"""The cached texts, as a trie whose nodes are KV pages.

A KV cache can be truncated at any token. A recurrent state cannot, so a model with one resumes only at a snapshot.
A snapshot in the middle of a page belongs to a leaf that holds the page's tokens up to there.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import numpy as np
from numpy.typing import NDArray

from luce.codegen.plan import PAGE_TOKENS, ceil_div
from luce.engine.images.tokens import PackedTokens, outside_image


@dataclass(eq=False, slots=True)
class Entry:
    """A node's KV page or its state snapshot. It may be in several tiers at once."""

    node: "Node"
    is_state: bool
    number: int | None = None  # its page or slot on the device
    data: NDArray[np.uint8] | None = None  # its copy in host memory
    on_disk: bool = False
    last_use: int = 0
    # For a state: how many requests resumed from it, and whether a conversation may still come back to it.
    uses: int = 0
    is_wanted: bool = True

    @property
    def name(self) -> str:
        return f"{self.node.key}.{'state' if self.is_state else 'page'}"


class Node:
    """Holds up to a page of tokens. Its key hashes all tokens since the root, and the root's key names the build."""

    __slots__ = ("children", "end", "key", "page", "parent", "state", "tokens")

    def __init__(self, parent: "Node | str", tokens: tuple[int, ...] = ()) -> None:
        self.parent = None if isinstance(parent, str) else parent
        self.key: str = parent if isinstance(parent, str) else key_after(parent.key, tokens)
        self.tokens = tokens
        self.end: int = len(tokens) + (self.parent.end if self.parent else 0)
        self.children: dict[tuple[int, ...], Node] = {}
        self.page = Entry(self, is_state=False)
        self.state: Entry | None = None

    def child(self, tokens: Sequence[int]) -> "Node":
        key = tuple(tokens)
        if key not in self.children:
            self.children[key] = Node(self, key)
        return self.children[key]

    def path(self) -> "list[Node]":
        """Returns the nodes from the root's child down to this node."""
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
    """A prompt can resume after `length` tokens, from the pages of `path` and from `state`."""

    length: int = 0
    path: list[Node] = field(default_factory=list)
    state: Entry | None = None
    # Every snapshot along the prompt.
    states: list[Entry] = field(default_factory=list)
    # The longest prefix that the prompt shares with a cached text, and whether that text continues differently.
    common: int = 0
    diverges: bool = False
    # The key of the first full page that the tree lacks.
    missing: str = ""


def key_after(key: str, tokens: Sequence[int]) -> str:
    ids, images = PackedTokens.of(tokens)
    return hashlib.sha256(key.encode() + ids.tobytes() + " ".join(map(hex, images)).encode()).hexdigest()[:32]


def find(root: Node, tokens: Sequence[int], *, is_recurrent: bool, whole_images: bool = False) -> Match:
    """Finds the longest usable prefix. The last token is always left to prefill, since its logits are needed.

    With `whole_images` the prefix never ends inside an image, whose earlier tokens attend to its later ones.
    """
    node, states = root, []
    while True:
        ahead = tuple(tokens[node.end : node.end + PAGE_TOKENS])
        matching = [child for child in node.children.values() if child.tokens[:1] == ahead[:1]]
        states += [child.state for child in matching if child.state and child.tokens == ahead[: len(child.tokens)]]
        if len(ahead) < PAGE_TOKENS or ahead not in node.children:
            break
        node = node.children[ahead]

    def in_common(child: Node) -> int:
        return sum(takewhile(bool, map(eq, child.tokens, ahead)))

    nearest = max(matching, key=in_common, default=node)
    common = node.end + (in_common(nearest) if matching else 0)
    diverges = common < len(tokens) and (common < nearest.end or bool(nearest.children))
    length, state = min(common, len(tokens) - 1), None
    if whole_images:
        length = outside_image(tokens, length)
    if is_recurrent:
        state = max((each for each in states if each.node.end <= length), key=lambda each: each.node.end, default=None)
        length, nearest = (state.node.end, state.node) if state else (0, root)
    path = nearest.path()[: ceil_div(length, PAGE_TOKENS)]
    return Match(length, path, state, states, common, diverges, key_after(node.key, ahead))
