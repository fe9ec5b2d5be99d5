"""The constants that specialize a kernel, and their declarations in C++."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from enum import Enum
from math import log2

from gguf import GGMLQuantizationType

from luce.conf.schema.context import KvType
from luce.models.ops.attention import Rope, RopeConfig, Yarn
from luce.models.ops.elementwise import SwigluClamp


@dataclass(frozen=True)
class Partials:
    """How a buffer of floats is laid out. Tokens lie `stride` apart.

    In batches of up to `split_k_tokens`, it holds `split_k` partial sums that the reader adds (gpu/tiles/split_k.h).
    """

    stride: int
    split_k: int = 1
    split_k_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class InputLayout(Partials):
    """The columns of a buffer that a portable op reads as one input. The fields are those of a View."""

    width: int
    offset: int
    group_size: int
    group_stride: int


@dataclass(frozen=True)
class Rotary:
    """The constants of a back end's RotaryEmbedding (gpu/rotary.h, cpu/rotary.h)."""

    dims: int
    interleaved: bool
    base: float
    log2_base: float
    yarn: Yarn
    has_frequency_factors: bool
    # M-RoPE's sections for height and width. Both are 0 for ordinary RoPE.
    height_pairs: int = 0
    width_pairs: int = 0

    @classmethod
    def of(cls, op: Rope) -> "Rotary":
        return cls.of_config(op.config, has_factors=bool(op.frequency_factors))

    @classmethod
    def of_config(cls, rope: RopeConfig, *, has_factors: bool = False) -> "Rotary":
        _, *sections = rope.sections or (0, 0, 0)
        return cls(rope.dims, rope.interleaved, rope.base, log2(rope.base), rope.yarn, has_factors, *sections)


# For a layer with no position embedding.
NO_ROTARY = Rotary(dims=0, interleaved=False, base=1.0, log2_base=0.0, yarn=Yarn(), has_frequency_factors=False)
# For a gated activation that clamps nothing.
NO_CLAMP = SwigluClamp(limit=0.0)


def pascal_case(name: str) -> str:
    """Turns the name of a template or a field into that of its C++ type: `rms_norm` becomes `RmsNorm`."""
    return name.title().replace("_", "")


def declarations(values: Mapping[str, object]) -> list[str]:
    """Declares the values as the members of a C++ struct.

    Only numbers and luce's own names can get through, so no text of a model file reaches a compiler.
    """
    return [line for name, value in values.items() for line in _declaration(name, value)]


def _declaration(name: str, value: object) -> list[str]:
    match value:
        case GGMLQuantizationType():
            return [f"using {pascal_case(name)} = {value.name};"]
        case KvType():
            return [f"using {pascal_case(name)} = kv::{value.upper()};"]
        case Enum():  # It becomes a flag for each member, such as `Function::SILU`.
            return struct(name, declarations({member.name: member is value for member in type(value)}))
        case bool():
            return [f"static constexpr bool {name.upper()} = {str(value).lower()};"]
        case int():
            return [f"static constexpr int {name.upper()} = {value};"]
        case float():
            return [f"static constexpr float {name.upper()} = {value!r}f;"]
        case tuple():
            items = {f"{name}_{index}": item for index, item in enumerate(value)}
            return [
                *declarations(items),
                f"using {pascal_case(name)} = TypeList<{', '.join(map(pascal_case, items))}>;",
            ]
        case _ if is_dataclass(value):
            return struct(name, declarations(vars(value)))
    raise TypeError(f"{name} cannot be a constant of a kernel")


def struct(name: str, members: list[str]) -> list[str]:
    return [f"struct {pascal_case(name)} {{", *(f"    {line}" for line in members), "};"]
