"""What a fusion pattern knows of the graph."""

from collections.abc import Collection, Sequence
from typing import Any

from luce.models.graph import Value, schedule, users_of


class Fusion:
    """`fusion[op]` is the fused op that computes a small op's value."""

    def __init__(self, roots: Sequence[Value], exports: Collection[Value]) -> None:
        self.ops = schedule(roots)
        self.users = users_of(self.ops)
        self.exports = frozenset(exports)
        # A pattern with several results enters the others here, ahead of their turn.
        self.fused: dict[Value, Value] = {}
        # The latest fused op whose result later sublayers find by each name.
        self.named: dict[str, Value] = {}

    def __getitem__(self, op: Value) -> Value:
        return self.fused[op]

    def arguments_of(self, op: Value) -> dict[str, Any]:
        """Returns the op's arguments, with each input replaced by its fused op."""
        return op.arguments | {name: self[value] for name, value in op.inputs.items()}

    def sole_user(self, op: Value) -> Value | None:
        """Returns the op's user, if nothing else needs the op's value."""
        users = self.users[op]
        return users[0] if len(users) == 1 and op not in self.exports else None
