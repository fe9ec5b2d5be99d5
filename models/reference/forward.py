"""One forward pass of the reference over one sequence."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

from numpy.typing import NDArray

from luce.conf.schema.context import KvType
from luce.models.graph import Value
from luce.models.reference.functions import Floats
from luce.models.reference.images import GivenImage
from luce.models.reference.weights import WeightReader


@dataclass
class Forward:
    """`forward[value]` is an op's result, with a row for each token."""

    weights: WeightReader
    tokens: Sequence[int]
    kv_types: tuple[KvType, KvType] | None = None
    # The RoPE position of the first token.
    first_position: int = 0
    # The keys and values that earlier passes left in each shared cache, as (KV heads, tokens, head_dim).
    shared_caches: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)
    values: dict[Value, NDArray[Any]] = field(default_factory=dict)
    # Whether queries are quantized to int8 where the keys are quantized.
    int8_queries: bool = False
    # The value of a PerLayerInput.
    per_layer_input: Floats | None = None
    images: Sequence[GivenImage] = ()

    def __getitem__(self, value: Value) -> NDArray[Any]:
        return self.values[value]

    def run(self, ops: Iterable[Value], compute: Callable[[Value, "Forward"], NDArray[Any]] | None = None) -> None:
        for op in ops:
            if op not in self.values:
                self.values[op] = (compute or evaluate)(op, self)


@singledispatch
def evaluate(op: Value, forward: Forward) -> NDArray[Any]:
    """Computes one op. Each op registers its own function."""
    raise TypeError(f"{type(op).__name__} has no NumPy reference; register one in models/reference/")
