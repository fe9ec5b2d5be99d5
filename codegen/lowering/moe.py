"""Lowers routing and combining to portable ops, and manages the dispatch tables between them.

A dispatch table lists the tokens of each expert (templates/common/routing.h). Its counts must be zero before routing.
To save a kernel in every layer, the previous layer's combine clears them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from luce.codegen.fusion.fused import GroupedGemm, MoeCombine, MoeRoute
from luce.codegen.kernel_spec import Access, Operand
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.portable import Binding, portable_call
from luce.codegen.manifest import EXPERT_USAGE
from luce.codegen.plan import ALIGNMENT, SCRATCH, Call, Export, Plan, ceil_div, round_up
from luce.codegen.portable import Portable, Scratch
from luce.models.graph import Value

WORD_BYTES = 4
ROUTER_WARPS = 8


@dataclass(frozen=True)
class DispatchShape:
    """The constants of a DispatchTable. It lists M tiles of two heights, for small batches and for large ones."""

    experts: int
    top_k: int
    small_block_m: int
    large_block_m: int

    @classmethod
    def of(cls, routes: Value, block_m: tuple[int, int]) -> "DispatchShape":
        assert isinstance(routes, MoeRoute)
        return cls(routes.logits.width, routes.top_k, *block_m)

    @property
    def counts(self) -> int:
        """It counts the tokens of each expert, and the M tiles of each height."""
        return self.experts + 2

    def nbytes(self, max_tokens: int) -> int:
        m_tiles = self.experts + max_tokens * self.top_k // self.small_block_m
        return WORD_BYTES * (self.counts + 2 * 2 * m_tiles + self.experts * max_tokens)


def export_usage_counts(plan: Plan) -> list[Scratch]:
    """Allocates a count for each expert of each offloaded layer. They are contiguous, and so make one export."""
    if not plan.offloaded_layers:
        return []
    nbytes = round_up(WORD_BYTES * max(first.matrices for first, *_ in plan.offloaded_layers), ALIGNMENT)
    counts = [Scratch(f"expert usage {layer}", nbytes, "int32_t") for layer in range(len(plan.offloaded_layers))]
    buffers = [plan.named(SCRATCH, each.name, nbytes) for each in counts]
    plan.exports[EXPERT_USAGE] = Export(buffers[0], nbytes // WORD_BYTES, nbytes // WORD_BYTES, len(counts))
    return counts


class MoeLowering:
    def __init__(self, context: StageContext, block_m: tuple[int, int], usage_counts: Sequence[Scratch]) -> None:
        self._context, self._block_m, self._usage_counts = context, block_m, usage_counts
        # For a combine, the next route, whose table it clears.
        self._clears: dict[MoeCombine, MoeRoute] = {}
        last_combine = None
        for op in context.ops:
            if isinstance(op, MoeCombine):
                last_combine = op
            elif isinstance(op, MoeRoute) and last_combine:
                self._clears[last_combine], last_combine = op, None

    def route(self, op: MoeRoute) -> list[Call]:
        context, shape = self._context, DispatchShape.of(op, self._block_m)
        calls = []
        if op not in context.dispatch_tables:
            reset = Portable("moe_reset", {"counts": shape.counts})
            calls.append(portable_call(reset, context, extra={"counts": self._new_table(op)}))
        usage_counts = self._usage_counts_of(op)
        routing = Portable(
            "moe_route",
            constants={
                "dispatch": shape,
                "scoring": op.scoring,
                "logit_scale": op.logit_scale,
                "scaling_factor": op.scaling_factor,
            },
            operands={
                "logits": op.logits,
                "selection_bias": op.selection_bias,
                "image_bias": op.image_bias,
                "token_table": op.token_table,
                "expert_scales": op.expert_scales,
                "usage_counts": usage_counts,
            },
            size=op.width,
            element=op.dtype,
            warps=min(ROUTER_WARPS, ceil_div(shape.experts, 32)),
            # Each expert has a score and two 64-bit keys, and each choice has a key and an index.
            shared_bytes=WORD_BYTES * (5 * shape.experts + 3 * op.top_k + 4),
        )
        table = Operand("DispatchTable<Dispatch>*", Access.UPDATE), context.dispatch_tables[op]
        call = portable_call(routing, context, result=op, extra={"dispatch": table})
        return [*calls, replace(call, calls_host=usage_counts is not None)]

    def combine(self, op: MoeCombine) -> Call:
        next_route = self._clears.get(op)
        counts = DispatchShape.of(next_route, self._block_m).counts if next_route else 0
        has_norm = op.routed_norm or op.shared_norm
        combining = Portable(
            "moe_combine",
            constants={"width": op.width, "top_k": op.routes.width, "eps": op.eps, "next_counts": counts},
            operands={
                "x": op.x,
                "routes": op.routes,
                "routed_norm": op.routed_norm,
                "shared_expert": op.shared,
                "shared_gate": op.shared_gate,
                "shared_norm": op.shared_norm,
            },
            size=op.width,
            warps=32 if has_norm else 8,
        )
        cleared = {"next_counts": self._new_table(next_route)} if next_route else {}
        return portable_call(combining, self._context, result=op, extra=cleared)

    def _new_table(self, op: MoeRoute) -> Binding:
        """Allocates the route's table, and binds its counts, which come first."""
        nbytes = DispatchShape.of(op, self._block_m).nbytes(self._context.config.batch.tokens)
        self._context.dispatch_tables[op] = self._context.plan.transient("dispatch table", nbytes)
        return Operand("int32_t*", Access.WRITE), self._context.dispatch_tables[op]

    def _usage_counts_of(self, op: MoeRoute) -> Scratch | None:
        offloaded = self._context.plan.offloaded
        for user in self._context.users[op]:
            if isinstance(user, GroupedGemm) and user.matrices[0] in offloaded:
                return self._usage_counts[offloaded[user.matrices[0]]]
        return None
