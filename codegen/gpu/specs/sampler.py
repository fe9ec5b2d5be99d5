"""The specs of the logits processor and the sampler."""

from dataclasses import dataclass

from luce.codegen.gpu.specs.operands import Operands
from luce.codegen.kernel_spec import Access, KernelSpec, Operand


@dataclass(frozen=True)
class SamplerKernel(KernelSpec):
    vocab_size: int

    def operands(self) -> Operands:
        return {"logits": Operand("Logits", Access.UPDATE, ("raw", "processed", "segment_max"))}

    def __str__(self) -> str:
        return f"{self.vocab_size} tokens"


@dataclass(frozen=True)
class LogitsProcessor(SamplerKernel):
    TEMPLATE = "logits_processor"


@dataclass(frozen=True)
class Sample(SamplerKernel):
    TEMPLATE = "sample"
