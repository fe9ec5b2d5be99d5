"""Lowers ops to calls of the CPU kernels: one call for each op, in order."""

from collections.abc import Sequence

from gguf import GGML_QUANT_SIZES

from luce.codegen.cpu import specs
from luce.codegen.formats import Encoding, encoding_for, packed_block_bytes
from luce.codegen.lowering import FLOAT_BYTES, Lowering
from luce.codegen.plan import Buffer, Call, Region, ceil_div, round_up
from luce.codegen.program import Program, Step
from luce.conf.schema import Config
from luce.models.ops import Attention, DeltaNet, Embed, Norm, Op, Product, SwiGlu, Tensor, Value


class CpuLowering(Lowering):
    """Each method lists its operands in the order in which templates/cpu/kernels.cpp.j2 hands them on."""

    def __init__(self, program: Program, config: Config, tile: int) -> None:
        """Matrices are packed in tiles of `tile` outputs."""
        super().__init__(program, config)
        self._tile = tile

    def op(self, op: Op, later: Sequence[Step]) -> list[Call]:
        match op:
            case Embed():
                spec = specs.EmbedSpec(op.table.type.name, op.out.width)
                return [self.plan.call("embed", spec, self._matrix(op.table), self.floats(op.out))]
            case Norm():
                return [self._norm(op)]
            case Product():
                return [self._product(op)]
            case SwiGlu():
                operands = self.floats(op.x), self.floats(op.out)
                return [self.plan.call("swiglu", specs.SwiGluSpec(op.out.width), *operands)]
            case Attention():
                return [self._attention(op)]
            case DeltaNet():
                return [self._delta_net(op)]

    def sampling(self, logits: Value) -> list[Call]:
        return []  # templates/cpu/sampler.cpp has no constants

    def compaction(self, op: Attention, cache: Buffer) -> Call:
        return self.plan.call("commit_attention", self._cache_spec(op), cache)

    def _matrix(self, tensor: Tensor) -> Buffer:
        outputs, blocks = tensor.size // tensor.shape[-1], tensor.shape[-1] // GGML_QUANT_SIZES[tensor.type][0]
        row_bytes = blocks * packed_block_bytes(tensor.type, on_cpu=True)
        return self.plan.matrix(tensor, row_bytes * round_up(outputs, self._tile))

    def _norm(self, op: Norm) -> Call:
        # Gathered rows move, so they cannot share a buffer with those that they come from.
        assert not self.on_outputs or op.out not in (op.x, op.branch)
        operands = self.floats(op.x), self.floats(op.branch) if op.branch else None, self.plan.floats(op.weight)
        spec = specs.NormSpec(op.x.width, op.eps, gather=self.on_outputs)
        return self.plan.call("norm", spec, *operands, self.floats(op.out))

    def _product(self, op: Product) -> Call:
        matrices, outputs, tiles = [], 0, 0
        for weight in op.weights:
            matrices.append(specs.Matrix(weight.type.name, weight.shape[0], outputs, tiles))
            outputs += weight.shape[0]
            tiles += ceil_div(weight.shape[0], self._tile)
        spec = specs.ProductSpec(op.x.width, outputs, tiles, tuple(matrices))
        floating = {weight.type.name for weight in op.weights if encoding_for(weight.type) is Encoding.FLOAT}
        # A rounded input takes a byte, and less than another for its share of the scales and sums.
        panels = [
            self.plan.scratch(f"panels {index}", self.rows * op.x.width * (FLOAT_BYTES if name in floating else 2))
            for index, name in enumerate(spec.types)
        ]
        weights = map(self._matrix, op.weights)
        return self.plan.call("product", spec, self.floats(op.x), self.floats(op.out), *panels, *weights)

    def _cache_spec(self, op: Attention) -> specs.CacheSpec:
        return specs.CacheSpec(op.kv_heads, op.head_dim, *self.config.kv.types)

    def _attention(self, op: Attention) -> Call:
        block, seen = self.blocks(op)
        reach = (op.window or 0, op.causal, block)
        spec = specs.AttentionSpec(op.heads, self._cache_spec(op), op.rope, op.gated, op.eps, *reach)
        norms = [self.plan.floats(weight) if weight else None for weight in (op.q_norm, op.k_norm)]
        return self.plan.call("attention", spec, self.floats(op.x), *norms, self.cache(op), self.floats(op.out), seen)

    def _delta_net(self, op: DeltaNet) -> Call:
        plan = self.plan
        spec = specs.DeltaNetSpec(op.key_heads, op.value_heads, op.head_dim, op.taps, op.conv.type.name, op.eps)
        operands = (
            self._matrix(op.conv),  # packing puts each tap's channels side by side
            *map(plan.floats, (op.decay, op.step_bias, op.norm)),
            plan.allocate(Region.STATE, "window", (op.taps - 1) * op.channels * FLOAT_BYTES),
            plan.allocate(Region.STATE, "state", op.value_heads * op.head_dim**2 * FLOAT_BYTES),
            plan.allocate(Region.SCRATCH, "log", self.config.batch.tree_rows * op.x.width * FLOAT_BYTES),
            self.floats(Value("convolved", op.channels)),
        )
        plan.commit.append(plan.call("delta_net", spec, None, *operands, None))
        return plan.call("delta_net", spec, self.floats(op.x), *operands, self.floats(op.out))
