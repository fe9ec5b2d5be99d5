"""Decides in which forms a GPU kernel writes its result.

A GEMM reads quantized activations, and every other op reads floats.
A tuned kernel quantizes its own result for the GEMMs after it. Any other result is quantized by a kernel of its own.
"""

from collections.abc import Mapping
from typing import TypedDict

from luce.codegen.formats import Encoding, encoding_for
from luce.codegen.fusion.fused import Gemm, GroupedGemm
from luce.codegen.gpu import specs
from luce.codegen.gpu.gemm import SMALL_M
from luce.codegen.gpu.layout import SEGMENT, TILED_ACTIVATION_BYTES, activation_bytes, tiled_tokens
from luce.codegen.gpu.w8a8 import count_w8a8_matrices, min_tokens
from luce.codegen.gpu.warpgroup_gemm import is_warpgroup_gemm
from luce.codegen.lowering.context import StageContext
from luce.codegen.plan import Buffer, Call, ceil_div
from luce.conf.schema import Config
from luce.models.graph import Value

# The members of an `Activations` operand.
Quantized = Mapping[str, Buffer | None]
_MEMBERS = {Encoding.Q256: "q256", Encoding.Q32: "q32", Encoding.FLOAT: "fp16"}


def min_tiled_tokens(config: Config) -> int:
    """Returns the smallest pass in which a GEMM may read tiled activations."""
    tuning = config.kernels.gpu.warpgroup
    if not (config.hardware.has_warpgroup_mma and tuning.enabled):
        return min_tokens(config)
    return 1 + max(m for m in SMALL_M if m < tuning.min_tokens)


class Result(TypedDict):
    out: Quantized
    out_fp32: Buffer | None


class Activations:
    """Activations are quantized in `groups` equal parts, one for each expert that has an input of its own."""

    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._quantized: dict[tuple[Value, int], Quantized] = {}

    def result(self, value: Value, label: str, groups: int = 1) -> Result:
        """Allocates the outputs of a kernel that can quantize its result."""
        context = self._context
        only_gemms_read_it = len(self._gemms(value, groups)) == len(context.readers(value))
        needs_floats = value in context.exported or not only_gemms_read_it
        floats = context.output(value, label) if needs_floats else None
        return {"out": self._allocate(value, label, groups), "out_fp32": floats}

    def unpadded_groups(self, value: Value) -> int:
        """Returns the groups of a batched GEMM that reads the value, if they are whole segments, and otherwise 1."""
        batches = (reader.batch for reader in self._context.readers(value) if isinstance(reader, Gemm))
        return next((batch for batch in batches if value.width % (batch * SEGMENT) == 0), 1)

    def gemm_input(self, x: Value, groups: int = 1) -> tuple[Quantized, list[Call]]:
        """Returns the quantized form of `x`, and the call that makes it if its producer has not."""
        if (x, groups) in self._quantized:
            return self._quantized[x, groups], []
        context = self._context
        out = self._allocate(x, "quantized", groups)
        spec = specs.Quantize(x.width // groups, groups, context.input_layout(x), outputs_only=x in context.on_outputs)
        return out, [context.plan.call(spec, out=out, x=context.buffer(x))]

    def _allocate(self, value: Value, label: str, groups: int) -> Quantized:
        needed = {encoding_for(matrix.type) for gemm in self._gemms(value, groups) for matrix in gemm.matrices}
        buffers: dict[str, Buffer | None] = dict.fromkeys(_MEMBERS.values())
        for encoding in sorted(needed):
            # The layout has room for a whole batch, however few tokens the value has.
            nbytes = groups * activation_bytes(encoding, value.width // groups, self._context.config.batch.tokens)
            buffers[_MEMBERS[encoding]] = self._context.plan.transient(f"{label} {_MEMBERS[encoding]}", nbytes)
        buffers["tiled"] = None
        if any(self._reads_tiled(gemm) for gemm in self._gemms(value, groups)):
            nbytes = ceil_div(value.width, SEGMENT) * tiled_tokens(self._context.config) * TILED_ACTIVATION_BYTES
            buffers["tiled"] = self._context.plan.transient(f"{label} tiled", nbytes)
        self._quantized[value, groups] = buffers
        return buffers

    def _reads_tiled(self, gemm: Gemm | GroupedGemm) -> bool:
        if isinstance(gemm, GroupedGemm) or gemm.batch > 1:
            return False
        has_wgmma = is_warpgroup_gemm(specs.matrices_of(gemm.matrices), self._context.config)
        return has_wgmma or count_w8a8_matrices(gemm, self._context) > 0

    def _gemms(self, value: Value, groups: int) -> list[Gemm | GroupedGemm]:
        gemms = [reader for reader in self._context.readers(value) if isinstance(reader, Gemm | GroupedGemm)]
        return [gemm for gemm in gemms if value.width == groups * gemm.matrices[0].inputs]
