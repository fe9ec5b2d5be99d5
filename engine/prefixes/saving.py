"""Decides what is worth the disk's budget, and writes it. A state is large, so only those still wanted are."""

from collections.abc import Iterator

from luce.engine.prefixes.files import Files
from luce.engine.prefixes.tiers import Tiers
from luce.engine.prefixes.tree import Node, Piece

# Of a file, beside its page or state.
HEADER_BYTES = 512


def disk_bytes(tiers: Tiers, files: Files) -> int:
    return sum(tiers.size(piece) + HEADER_BYTES for piece in tiers.filed) + sum(size for _, size in files.strays)


def save(root: Node, tiers: Tiers, files: Files, budget: float) -> Iterator[None]:
    """Yields after each file, and may be abandoned there. The newest texts go first, each from its start."""
    chosen = _chosen(root, tiers, budget)
    spare = sorted(tiers.filed - chosen.keys(), key=lambda piece: -piece.last_use)
    unwritten = [piece for piece in chosen if not piece.is_filed]
    excess = disk_bytes(tiers, files) + sum(tiers.size(piece) + HEADER_BYTES for piece in unwritten) - budget
    while excess > 0 and files.strays:
        excess -= files.delete_a_stray()
    while excess > 0 and spare:
        tiers.unfile(piece := spare.pop())
        excess -= tiers.size(piece) + HEADER_BYTES
    for piece in unwritten:
        files.write(piece, tiers.bytes_of(piece))
        piece.is_filed = True
        tiers.filed.add(piece)
        yield


def _chosen(root: Node, tiers: Tiers, budget: float) -> dict[Piece, None]:
    nodes = [node for node in root.subtree() if node.parent]
    if tiers.is_recurrent:
        ends = [node.state for node in nodes if node.state and node.state.is_wanted]
    else:
        ends = [node.page for node in nodes if not node.children]
    chosen: dict[Piece, None] = {}
    for end in sorted(ends, key=lambda piece: -piece.last_use):
        pieces, node = [end] if end.is_state else [], end.node
        while node.parent and node.page not in chosen:
            pieces.append(node.page)
            node = node.parent
        size = sum(tiers.size(piece) + HEADER_BYTES for piece in pieces)
        if size <= budget:
            budget -= size
            chosen |= dict.fromkeys(reversed(pieces))
    return chosen
