"""The constants and the operands of DeepSeek V4's attention that every back end has."""

from collections.abc import Mapping
from dataclasses import dataclass

from luce.codegen.constants import InputLayout, Rotary
from luce.codegen.fusion.fused_rows import FusedCompressedAttention
from luce.codegen.kernel_spec import KernelSpec, Operand
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.row_caches import RowLayout, row_buffers, row_cache_operand
from luce.codegen.plan import Argument


@dataclass(frozen=True)
class KeyRule:
    """The constants of AttendedKeys (templates/common/attended_keys.h)."""

    window: int
    # The tokens of an entry, or 0 if there are no entries.
    ratio: int
    # With 0, a token attends to all entries.
    top_k: int
    causal: bool
    bidirectional_images: bool


@dataclass(frozen=True)
class CompressedAttentionKernel(KernelSpec):
    """A back end's subclass adds its output, and its own constants."""

    TEMPLATE = "compressed_attention"
    head_count: int
    keys: KeyRule
    window: RowLayout
    entries: RowLayout
    q: InputLayout
    q_norm_eps: float
    rotary: Rotary

    @staticmethod
    def of(op: FusedCompressedAttention, context: StageContext) -> "CompressedAttentionKernel":
        window, entries = op.rows.cache, (op.entries or op.rows).cache
        ratio, top_k = entries.ratio if op.entries else 0, op.selection.top_k if op.selection else 0
        return CompressedAttentionKernel(
            op.heads,
            KeyRule(window.window, ratio, top_k, op.causal, op.bidirectional_images),
            RowLayout.of(window, context.config),
            RowLayout.of(entries, context.config),
            context.input_layout(op.q),
            op.q_norm_eps or 0.0,
            Rotary.of_config(window.rope),
        )

    def operands(self) -> Mapping[str, Operand]:
        caches = {name: row_cache_operand(name) for name in ("window", "entries")}
        return {"q": Operand("Input<Q>"), **caches, "selection": Operand("const int32_t*")}

    def __str__(self) -> str:
        entries = f" and {self.keys.top_k or 'all'} entries of {self.keys.ratio} tokens" if self.keys.ratio else ""
        return f"{self.head_count} heads over {self.keys.window} rows{entries}"


def attention_inputs(op: FusedCompressedAttention, context: StageContext) -> dict[str, Argument]:
    return {
        "q": context.buffer(op.q),
        "window": row_buffers(op.rows, context),
        "entries": row_buffers(op.entries, context),
        "selection": context.optional_buffer(op.selection),
    }
