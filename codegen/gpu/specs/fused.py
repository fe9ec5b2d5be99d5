"""The kernels in templates/gpu/fused/, each of which is made of two others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from luce.codegen.kernel_spec import KernelSpec


@dataclass(frozen=True)
class Fused(KernelSpec):
    """Its operands are those of `first`, then those of `second`, and then its counters if it has any."""

    HAS_COUNTERS: ClassVar[bool] = False
    first: KernelSpec
    second: KernelSpec
    max_tokens: int

    def constants(self) -> Mapping[str, object]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, KernelSpec)}

    def __str__(self) -> str:
        return f"{self.first}; {self.second}"


@dataclass(frozen=True)
class Prologue(Fused):
    TEMPLATE = "prologue"
    # Whether other GEMMs read the producer's result, which must then be stored.
    has_other_readers: bool = False


@dataclass(frozen=True)
class Epilogue(Fused):
    TEMPLATE = "epilogue"
    HAS_COUNTERS = True


@dataclass(frozen=True)
class Concurrent(Fused):
    TEMPLATE = "concurrent"


@dataclass(frozen=True)
class ConvRecurrence(Fused):
    TEMPLATE = "conv_recurrence"
    HAS_COUNTERS = True
