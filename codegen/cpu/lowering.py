"""Lowers ops to calls of the CPU kernels: one call for each op, in order."""

from dataclasses import dataclass
from typing import assert_never

from luce.codegen.cpu import specs
from luce.codegen.formats import Encoding, encoding_for
from luce.codegen.plan import PAGE_TOKENS, Buffer, Call, Plan, Region, ceil_div, round_up
from luce.conf.schema import BatchConfig
from luce.models.ops import Attention, DeltaNet, Embed, Network, Norm, Op, Product, SwiGlu, Tensor, Value

FLOAT_BYTES = 4
HALF_BYTES = 2


def lower(network: Network, batch: BatchConfig, tile: int) -> tuple[Plan, Buffer]:
    """The plan, with matrices packed in tiles of `tile` outputs, and the buffer of its logits."""
    plan = Plan()
    body = _Lowering(plan, tile, batch.rows, batch.tree_rows)
    plan.body += [body.call(op) for op in network.body]
    head = _Lowering(plan, tile, batch.outputs, batch.tree_rows)
    norm, product = network.head
    plan.head += [head.norm(norm, gather=True), head.product(product)]
    return plan, head.value(product.out)


@dataclass(frozen=True)
class _Lowering:
    """Each method lists its operands in the order in which templates/cpu/kernels.cpp.j2 hands them on."""

    plan: Plan
    tile: int
    rows: int
    tree_rows: int

    def call(self, op: Op) -> Call:
        match op:
            case Embed():
                spec = specs.EmbedSpec(op.table.type.name, op.out.width)
                return self.plan.call("embed", spec, self.matrix(op.table), self.value(op.out))
            case Norm():
                return self.norm(op, gather=False)
            case Product():
                return self.product(op)
            case SwiGlu():
                return self.plan.call("swiglu", specs.SwiGluSpec(op.out.width), self.value(op.x), self.value(op.out))
            case Attention():
                return self.attention(op)
            case DeltaNet():
                return self.delta_net(op)
            case _:
                assert_never(op)

    def value(self, value: Value) -> Buffer:
        return self.plan.scratch(value.name, self.rows * value.width * FLOAT_BYTES)

    def matrix(self, tensor: Tensor) -> Buffer:
        outputs = tensor.size // tensor.shape[-1]
        return self.plan.matrix(tensor, tensor.nbytes // outputs * round_up(outputs, self.tile))

    def norm(self, op: Norm, *, gather: bool) -> Call:
        # Gathered rows move, so they cannot share a buffer with those that they come from.
        assert not gather or op.out not in (op.x, op.branch)
        operands = self.value(op.x), op.branch and self.value(op.branch), self.plan.floats(op.weight)
        return self.plan.call("norm", specs.NormSpec(op.x.width, op.eps, gather), *operands, self.value(op.out))

    def product(self, op: Product) -> Call:
        matrices, outputs, tiles = [], 0, 0
        for weight in op.weights:
            matrices.append(specs.Matrix(weight.type.name, weight.shape[0], outputs, tiles))
            outputs += weight.shape[0]
            tiles += ceil_div(weight.shape[0], self.tile)
        spec = specs.ProductSpec(op.x.width, outputs, tiles, tuple(matrices))
        floating = {weight.type.name for weight in op.weights if encoding_for(weight.type) is Encoding.FLOAT}
        # A rounded input takes a byte, and less than another for its share of the scales and sums.
        panels = [
            self.plan.scratch(f"panels {index}", self.rows * op.x.width * (FLOAT_BYTES if name in floating else 2))
            for index, name in enumerate(spec.types)
        ]
        weights = map(self.matrix, op.weights)
        return self.plan.call("product", spec, self.value(op.x), self.value(op.out), *panels, *weights)

    def attention(self, op: Attention) -> Call:
        plan = self.plan
        cache = plan.allocate(Region.KV, "cache", 2 * op.kv_heads * PAGE_TOKENS * op.head_dim * HALF_BYTES)
        plan.commit.append(plan.call("commit_attention", specs.CommitAttentionSpec(op.kv_heads, op.head_dim), cache))
        spec = specs.AttentionSpec(op.heads, op.kv_heads, op.head_dim, op.rope, op.gated, op.eps)
        norms = [weight and plan.floats(weight) for weight in (op.q_norm, op.k_norm)]
        return plan.call("attention", spec, self.value(op.x), *norms, cache, self.value(op.out))

    def delta_net(self, op: DeltaNet) -> Call:
        plan = self.plan
        spec = specs.DeltaNetSpec(op.key_heads, op.value_heads, op.head_dim, op.taps, op.conv.type.name, op.eps)
        operands = (
            self.matrix(op.conv),  # packing puts each tap's channels side by side
            *map(plan.floats, (op.decay, op.step_bias, op.norm)),
            plan.allocate(Region.STATE, "window", (op.taps - 1) * op.channels * FLOAT_BYTES),
            plan.allocate(Region.STATE, "state", op.value_heads * op.head_dim**2 * FLOAT_BYTES),
            plan.allocate(Region.SCRATCH, "log", self.tree_rows * op.x.width * FLOAT_BYTES),
            self.value(Value("convolved", op.channels)),
        )
        plan.commit.append(plan.call("delta_net", spec, None, *operands, None))
        return plan.call("delta_net", spec, self.value(op.x), *operands, self.value(op.out))
