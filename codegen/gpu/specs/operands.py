"""The operands that many GPU kernels have."""

from collections.abc import Mapping

from luce.codegen.constants import Partials
from luce.codegen.kernel_spec import FLOATS_OUT, Access, Operand

Operands = Mapping[str, Operand]

# The layout of an optional input that a call does not have.
ABSENT = Partials(stride=0)
# The input of a GEMM, quantized once for each encoding that its matrices need (gpu/tiles/activations.h).
ENCODINGS = ("q256", "q32", "fp16", "tiled")
# A kernel that feeds a GEMM quantizes its own result. It also writes floats when any other op reads that result.
RESULT = {"out": Operand("Activations", Access.WRITE, ENCODINGS), "out_fp32": FLOATS_OUT}
SOURCE = Operand("Partials<Source>")
