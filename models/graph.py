"""The form that both levels of the IR share: a dataflow graph in static single assignment.

An op is also the value that it computes, as in LLVM or torch.fx, and its fields name its inputs.
A value has `width` elements for each token of a batch.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum, auto
from functools import cache, cached_property
from typing import Any, ClassVar, TypeVar, cast, dataclass_transform

from luce.conf.schema.context import KvType
from luce.models.caches import Cache
from luce.models.tensor import Tensor, with_scales

T = TypeVar("T")

FP16_BYTES = 2
FP32_BYTES = 4
# Any 32-bit value, such as a counter or an index.
WORD_BYTES = 4


class Dtype(StrEnum):
    FLOAT = auto()
    # Only the fusion pass of a vision encoder gives this type, to the inputs of a GPU's GEMMs.
    FP16 = auto()
    # An expert that a token is routed to, and the weight of that expert's output.
    ROUTE = auto()
    # 64 bits, each of which says whether a token attends to one block of keys.
    BLOCK_MASK = auto()
    # The 32-bit index of an entry of a cache.
    INDEX = auto()

    @property
    def itemsize(self) -> int:
        return {Dtype.FP16: FP16_BYTES, Dtype.FLOAT: FP32_BYTES, Dtype.INDEX: WORD_BYTES}.get(self, 8)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def op(cls: type[T]) -> type[T]:
    """Declares an op's record. Two ops with equal fields are still two ops, so records compare by identity."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)


@op
class Value:
    """The base of every op. A field is an input, a weight (a Tensor) or a constant, and the first two may be None."""

    # Both are set when the op is made, since a lookup through the inputs would recurse through the whole model.
    width: int = field(init=False)
    dtype: Dtype = field(init=False)

    # Ops that only store to a cache or to scratch memory have no width.
    NO_OUTPUT: ClassVar[int] = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", self.output_width())
        object.__setattr__(self, "dtype", self.output_dtype())

    def output_width(self) -> int:
        """Most ops keep the width of their first input."""
        return next(iter(self.inputs.values())).width

    def output_dtype(self) -> Dtype:
        return Dtype.FLOAT

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        """Declares what the op keeps for each sequence from one forward pass to the next."""
        return ()

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _argument_names(cast(Hashable, type(self)))}

    @cached_property
    def inputs(self) -> dict[str, "Value"]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Value)}

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return with_scales(value for value in self.arguments.values() if isinstance(value, Tensor))

    def with_inputs(self, inputs: Mapping[str, "Value"]) -> "Value":
        """Returns a new op that differs only in these inputs."""
        changes: Mapping[str, Any] = inputs
        return replace(self, **changes)

    def __add__(self, other: "Value") -> "Add":
        return Add(self, other)

    def __mul__(self, other: "Value") -> "Mul":
        return Mul(self, other)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of width {self.width}>"


@cache
def _argument_names(cls: type[Value]) -> tuple[str, ...]:
    return tuple(each.name for each in fields(cls) if each.init)


@op
class Input(Value):
    """A value that comes from outside the graph: a block's argument, or activations that the host writes."""

    size: int

    def output_width(self) -> int:
        return self.size


@op
class Add(Value):
    x: Value
    y: Value

    def output_width(self) -> int:
        assert self.x.width == self.y.width
        return self.x.width


@op
class Mul(Value):
    """Multiplies element by element. A narrower `y` is broadcast: each element scales one head, or group, of `x`."""

    x: Value
    y: Value

    def output_width(self) -> int:
        assert self.x.width % self.y.width == 0
        return self.x.width


def schedule(roots: Iterable[Value], known: Sequence[Value] = ()) -> list[Value]:
    """Orders the ops that compute the roots from the `known` values.

    The roots keep their order, and any other op comes just before its first use.
    """
    order: dict[Value, None] = dict.fromkeys(known)
    # The search keeps a stack of its own, because a model is deeper than Python's recursion limit.
    stack = list(roots)[::-1]
    while stack:
        if missing := [value for value in stack[-1].inputs.values() if value not in order]:
            stack += reversed(missing)
        else:
            order.setdefault(stack.pop())
    return list(order)[len(known) :]


def users_of(ops: Sequence[Value]) -> dict[Value, list[Value]]:
    """Lists the ops that read each of the scheduled ops, in the schedule's order."""
    users: dict[Value, list[Value]] = {value: [] for value in ops}
    for user in ops:
        for value in dict.fromkeys(user.inputs.values()):
            users[value].append(user)
    return users


@dataclass(frozen=True, eq=False)
class Block:
    """A function of one value, such as a residual sublayer. The embedding is a block that ignores its argument."""

    input: Input
    output: Value

    @classmethod
    def trace(cls, forward: Callable[[Value], Value], width: int) -> "Block":
        argument = Input(width)
        return cls(argument, forward(argument))

    @cached_property
    def ops(self) -> tuple[Value, ...]:
        return tuple(schedule([self.output], known=[self.input]))

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(tensor for value in self.ops for tensor in value.weights))

    def find(self, kind: type[T]) -> list[T]:
        return [value for value in self.ops if isinstance(value, kind)]

    def __call__(self, x: Value | None = None, rewrite: Callable[[Value], Value] | None = None) -> Value:
        """Inlines the block: copies its ops onto `x`. `rewrite` sees each copy, and returns the op to use instead."""
        copies: dict[Value, Value] = {self.input: x or self.input}
        for value in self.ops:
            copy = value.with_inputs({name: copies[source] for name, source in value.inputs.items()})
            copies[value] = rewrite(copy) if rewrite else copy
        return copies[self.output]

    def signature(self, describe_weight: Callable[[Tensor], Hashable] = lambda tensor: tensor) -> Hashable:
        """Blocks have the same signature when they apply the same ops in the same way."""
        numbers = {value: number for number, value in enumerate((self.input, *self.ops))}

        def describe(argument: Any) -> Hashable:
            if isinstance(argument, Value):
                return numbers[argument]
            return describe_weight(argument) if isinstance(argument, Tensor) else argument

        return tuple((type(value), *map(describe, value.arguments.values())) for value in numbers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Block) and self.signature() == other.signature()

    def __hash__(self) -> int:
        return hash(self.signature())
