"""Portable ops: kernels that are written once, as `portable/<template>.h`, and run on every back end.

templates/common/work.h describes what such a header defines.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from luce.conf.schema.context import KvType
from luce.models.caches import Cache
from luce.models.graph import Dtype, Value, op
from luce.models.tensor import Tensor


@dataclass(frozen=True)
class Scratch:
    """An array of `ctype` that keeps its contents from one op and one stage to the next. Equal names share it."""

    name: str
    nbytes: int
    ctype: str = "float"
    writable: bool = True

    @property
    def read_only(self) -> "Scratch":
        return replace(self, writable=False)


@dataclass(frozen=True)
class TreeLog:
    """The op's own floats for each node of the pending trees, from which its commit replays a path."""

    token_bytes: int


@dataclass(frozen=True)
class RawWeights:
    """A matrix of any type, kept in its file's layout, for an op that reads only a few of its rows."""

    tensor: Tensor


@dataclass(frozen=True)
class CacheContents:
    """Read-only access to a shared cache that another op declares and commits."""

    cache: Cache


Operand = Value | Tensor | RawWeights | Scratch | TreeLog | Cache | CacheContents
Operands = Mapping[str, Operand | None]


@op
class Portable(Value):
    """One call of a portable kernel.

    The kernel's `Operands` struct is generated. It has `out`, unless `size` is 0, and then a member for each operand:
    an Input for a Value, bytes for RawWeights, its own type for a Scratch, and floats for any other.
    An operand that is None becomes a null pointer, and the constant `HAS_<NAME>` says which are.

    An op with a cache that commits by replay is called again in the commit stage, with the constant `IS_COMMIT` set.
    That call has no output, and its inputs are null pointers.
    """

    template: str
    constants: Mapping[str, object] = field(default_factory=dict)
    operands: Mapping[str, Operand | None] = field(default_factory=dict)
    # The width and the type of the output.
    size: int = Value.NO_OUTPUT
    element: Dtype = Dtype.FLOAT
    # A value that only this op uses. The output takes over its buffer, and so starts with its contents.
    into: Value | None = None
    # Whether its output has only the tokens that need logits, although its inputs have all.
    gathers_outputs: bool = False
    # The size of a GPU's thread block, and of the kernel's `Shared` struct.
    warps: int = 4
    shared_bytes: int = 0

    def output_width(self) -> int:
        return self.size

    def output_dtype(self) -> Dtype:
        return self.element

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        return tuple(operand for operand in self.operands.values() if isinstance(operand, Cache))

    @cached_property
    def inputs(self) -> dict[str, Value]:
        named = {"into": self.into, **self.operands}
        return {name: operand for name, operand in named.items() if isinstance(operand, Value)}

    @property
    def weights(self) -> tuple[Tensor, ...]:
        operands = (each.tensor if isinstance(each, RawWeights) else each for each in self.operands.values())
        return tuple(operand for operand in operands if isinstance(operand, Tensor))

    def with_inputs(self, inputs: Mapping[str, Value]) -> Value:
        operands = {name: inputs.get(name, operand) for name, operand in self.operands.items()}
        return replace(self, operands=operands, into=inputs.get("into", self.into))


def as_portable(small_op: Value) -> Portable:
    """Turns any op into a call of the portable kernel of its name, so `LayerNorm` runs `portable/layer_norm.h`.

    The op's inputs and weights become operands, and its other fields become constants beside `WIDTH`.
    """
    template = re.sub(r"(?<!^)(?=[A-Z])", "_", type(small_op).__name__).lower()
    arguments = small_op.arguments
    operands = {name: value for name, value in arguments.items() if isinstance(value, Value | Tensor | None)}
    constants = {name: value for name, value in arguments.items() if name not in operands}
    return Portable(template, {"width": small_op.width, **constants}, operands, small_op.width, small_op.dtype)
