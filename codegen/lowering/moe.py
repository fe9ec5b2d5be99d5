"""Lowers routing and combining to portable ops, and manages the dispatch tables between them.

A dispatch table lists the tokens of each expert (templates/common/routing.h). Its counts must be zero before routing.
To save a kernel in every layer, the previous layer's combine clears them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from luce.codegen.fusion.fused import GroupedGemm, MoeCombine, MoeRoute
from luce.codegen.kernel_spec import FLOATS_IN, FLOATS_OUT, Access, Operand
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.portable import Binding, portable_call
from luce.codegen.manifest import EXPERT_USAGE
from luce.codegen.plan import ALIGNMENT, LINK, SCRATCH, Call, ExpertLink, Export, Plan, ceil_div, round_up
from luce.codegen.portable import Portable, Scratch
from luce.codegen.program import EXPERT_INPUTS, EXPERT_OUTPUTS, Program, ReceivedRoutes
from luce.models.graph import WORD_BYTES, Value
from luce.models.ops.moe import CombineExperts

ROUTER_WARPS = 8
ROUTING_HEADER_WORDS = 3


@dataclass(frozen=True)
class DispatchShape:
    """The constants of a DispatchTable. It lists M tiles of two heights, for small batches and for large ones."""

    experts: int
    top_k: int
    small_block_m: int
    large_block_m: int

    @classmethod
    def of(cls, routes: Value, block_m: tuple[int, int]) -> "DispatchShape":
        if isinstance(routes, ReceivedRoutes):
            return cls(routes.experts, routes.top_k, *block_m)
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


def allocate_expert_link(plan: Plan, program: Program, max_tokens: int) -> ExpertLink | None:
    """These are the first buffers of LINK, so a main build and its peer agree on their offsets."""
    if not plan.offloaded_layers:
        return None
    combines = list(program.network.find(CombineExperts))
    top_k, width = max(op.routes.width for op in combines), max(op.width for op in combines)
    routing = plan.named(LINK, "expert routing", WORD_BYTES * (ROUTING_HEADER_WORDS + max_tokens * top_k))
    if not program.has_peer:
        return ExpertLink(routing)
    inputs = plan.export_memory(EXPERT_INPUTS, WORD_BYTES * max_tokens * width)
    return ExpertLink(routing, inputs, plan.export_memory(EXPERT_OUTPUTS, top_k * inputs.nbytes))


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
            if isinstance(op, MoeRoute) and (gemm := self._offloaded_gemm(op)) and self._link.inputs:
                # The router sends the experts' input, so its producer must write floats.
                context.users[gemm.x].append(op)

    @property
    def _link(self) -> ExpertLink:
        assert self._context.plan.expert_link
        return self._context.plan.expert_link

    def receive(self, op: ReceivedRoutes) -> Call:
        shape = DispatchShape.of(op, self._block_m)
        self._new_table(op)
        operands: dict[str, Binding] = {
            "dispatch": (Operand("DispatchTable<Dispatch>*", Access.WRITE), self._context.dispatch_tables[op]),
            "message": (Operand("RoutingMessage*"), self._link.routing),
        }
        call = portable_call(Portable("moe_receive", {"dispatch": shape}, warps=8), self._context, extra=operands)
        return replace(call, writes_batch=False)

    def route(self, op: MoeRoute) -> list[Call]:
        context, shape = self._context, DispatchShape.of(op, self._block_m)
        calls = []
        if op not in context.dispatch_tables:
            reset = Portable("moe_reset", {"counts": shape.counts})
            calls.append(portable_call(reset, context, extra={"counts": self._new_table(op)}))
        gemm = self._offloaded_gemm(op)
        usage_counts = self._usage_counts[context.plan.offloaded[gemm.matrices[0]]] if gemm else None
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
        if not gemm:
            return [*calls, portable_call(routing, context, result=op, extra={"dispatch": table})]
        sending = replace(
            routing,
            template="moe_route_send",
            constants={**routing.constants, "width": gemm.x.width},
            operands={**routing.operands, "x": gemm.x if self._link.inputs else None},
        )
        link: dict[str, Binding] = {
            "dispatch": table,
            "message": (Operand("RoutingMessage*", Access.WRITE), self._link.routing),
            "inputs": (FLOATS_OUT, self._link.inputs),
        }
        return [*calls, replace(portable_call(sending, context, result=op, extra=link), calls_host=True)]

    def combine(self, op: MoeCombine) -> Call:
        next_route = self._clears.get(op)
        counts = DispatchShape.of(next_route, self._block_m).counts if next_route else 0
        has_norm = op.routed_norm or op.shared_norm
        peer = self._peer_operands(op)
        constants = {"width": op.width, "top_k": op.routes.width, "eps": op.eps, "next_counts": counts}
        combining = Portable(
            "moe_combine",
            constants={**constants, "has_peer": bool(peer)},
            operands={
                "x": op.x,
                "routes": op.routes,
                "routed_norm": op.routed_norm,
                "shared_expert": op.shared,
                "shared_gate": op.shared_gate,
                "shared_norm": op.shared_norm,
            },
            size=op.width,
            warps=self._norm_warps() if has_norm else 8,
        )
        cleared = {"next_counts": self._new_table(next_route)} if next_route else {}
        call = portable_call(combining, self._context, result=op, extra=cleared | peer)
        # It reads only the pointers of the experts' matrices, and none of their weights.
        return replace(call, awaits_peer=True, weights_read=0) if peer else call

    def _norm_warps(self) -> int:
        """The order of a norm's sum follows from the block's size, so both executors of a build must have one size."""
        megakernel = self._context.config.megakernel
        return megakernel.warps if megakernel.enabled else 32

    def _peer_operands(self, op: MoeCombine) -> dict[str, Binding]:
        context, gemm = self._context, self._offloaded_gemm(op.routes)
        if not gemm or not self._link.outputs:
            return {}
        assert context.input_layout(op.x).stride == op.x.width
        pointers = next(each.buffer for each in context.plan.placements if each.tensor == gemm.matrices[0])
        return {
            "own_x": (FLOATS_IN, context.buffer(op.x)),
            "peer_x": (FLOATS_IN, self._link.outputs),
            "matrices": (Operand("const uint8_t* const*"), pointers),
        }

    def _new_table(self, op: Value) -> Binding:
        """Allocates the route's table, and binds its counts, which come first."""
        nbytes = DispatchShape.of(op, self._block_m).nbytes(self._context.config.batch.tokens)
        self._context.dispatch_tables[op] = self._context.plan.transient("dispatch table", nbytes)
        return Operand("int32_t*", Access.WRITE), self._context.dispatch_tables[op]

    def _offloaded_gemm(self, routes: Value) -> GroupedGemm | None:
        """Returns the first grouped GEMM of these routes, if its experts are offloaded."""
        gemms = (user for user in self._context.users[routes] if isinstance(user, GroupedGemm))
        return next((gemm for gemm in gemms if gemm.matrices[0] in self._context.plan.offloaded), None)
