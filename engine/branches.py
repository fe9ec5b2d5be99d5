"""A network's branches, for checks that try one of each kind. A branch is a Norm and the ops up to the next."""

from collections.abc import Iterable
from itertools import pairwise

from luce.models.ops import Network, Op, tensors_of


def branch_spans(network: Network) -> list[tuple[int, int]]:
    """Where each starts and ends in the network's body."""
    starts = [index for index, op in enumerate(network.body) if network.opens_branch(op)]
    return list(pairwise([*starts, len(network.body)]))


def kind_of(branch: Iterable[Op]) -> object:
    """Branches of one kind share their kernels."""
    return tuple(
        (type(op), getattr(op, "window", None), *((tensor.shape, tensor.type) for tensor in tensors_of(op)))
        for op in branch
    )
