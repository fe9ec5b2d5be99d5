"""Turns a network's ops into calls of GPU kernels.

Products and small ops alternate. A product leaves partial sums, which the op after it adds up; a small op leaves its
result in the encodings that the product after it needs. Operands are in the order of each op's `Operands` struct.
"""

from collections.abc import Sequence
from math import e, log2, sqrt

from luce.codegen.formats import Encoding, encoding_for
from luce.codegen.gpu import specs
from luce.codegen.gpu.layout import CHUNK_TOKENS, SPAN, SPLIT_ROWS, chunk_bytes, encoded_bytes, packed_bytes
from luce.codegen.gpu.partition import choose_slices
from luce.codegen.plan import PAGE_TOKENS, Buffer, Call, Plan, Region, ceil_div, round_up
from luce.conf.schema import Config
from luce.errors import LuceError
from luce.models import ops

NO_BRANCH = specs.Partials(stride=0, slices=1, sliced_rows=0)


class Lowering:
    def __init__(self, network: ops.Network, config: Config) -> None:
        self.plan = Plan()
        self._config = config
        self._rows = config.batch.rows
        self._results: dict[str, tuple[specs.Partials, Buffer]] = {}
        self._slices: dict[tuple[tuple[specs.Matrix, ...], int], int] = {}
        for index, op in enumerate(network.body):
            self.plan.body += self._lower(op, network.body[index + 1 :])
        self.logits = self._head(*network.head)

    def _lower(self, op: ops.Op, later: Sequence[ops.Op]) -> list[Call]:
        match op:
            case ops.Embed():
                spec = specs.Embed(op.table.type, *op.table.shape)
                return [self.plan.call("embed", spec, self._floats(op.out), self._matrix(op.table))]
            case ops.Norm():
                return [self._norm(op, self._encoded(op.out, later), on_outputs=False)]
            case ops.Product():
                return [self._product(op, on_outputs=False)]
            case ops.SwiGlu():
                source, x = self._results[op.x.name]
                return [self.plan.call("swiglu", specs.Swiglu(op.out.width, source), *self._encoded(op.out, later), x)]
            case ops.Attention():
                return self._attention(op, self._encoded(op.out, later))
            case ops.DeltaNet():
                return self._delta_net(op, self._encoded(op.out, later))

    def _head(self, norm: ops.Norm, product: ops.Product) -> Buffer:
        plan, outputs, vocab = self.plan, self._config.batch.outputs, product.out.width
        plan.head.append(self._norm(norm, self._encoded(norm.out, [product]), on_outputs=True))
        plan.head.append(self._product(product, on_outputs=True))
        _, logits = self._results[product.out.name]
        adjusted = plan.scratch("adjusted scores", logits.nbytes)
        tops = plan.scratch("span tops", 4 * outputs * ceil_div(vocab, SPAN))
        plan.head += [plan.call(op, specs.Sampling(vocab), logits, adjusted, tops) for op in ("score", "draw")]
        return logits

    def _norm(self, op: ops.Norm, out: list[Buffer | None], *, on_outputs: bool) -> Call:
        shape, branch = self._results[op.branch.name] if op.branch else (NO_BRANCH, None)
        spec = specs.Norm(op.x.width, op.eps, shape, on_outputs)
        return self.plan.call("norm", spec, *out, self._floats(op.x), branch, self.plan.floats(op.weight))

    def _product(self, op: ops.Product, *, on_outputs: bool) -> Call:
        weights = [self._matrix(tensor) for tensor in op.weights]
        matrices = tuple(specs.Matrix(tensor.type, tensor.shape[0]) for tensor in op.weights)
        key = (matrices, op.x.width)
        if key not in self._slices:
            self._slices[key] = choose_slices(*key, self._config)
        rows = self._config.batch.outputs if on_outputs else self._rows
        # Sampling reads the logits many times, so they are never left in slices.
        slices = 1 if on_outputs else self._slices[key]
        result = specs.Partials(round_up(op.out.width, 8), slices, self._config.kernels.gpu.few.sliced_rows)
        out = self.plan.scratch(op.out.name, 4 * result.stride * max(rows, slices * min(rows, result.sliced_rows)))
        self._results[op.out.name] = (result, out)
        spec = specs.Product(matrices, op.x.width, result, on_outputs)
        return self.plan.call("product", spec, out, *self._encoded(op.x, [op]), *weights)

    def _attention(self, op: ops.Attention, out: list[Buffer | None]) -> list[Call]:
        _require_head_size("attention", op.head_dim, range(32, SPAN + 1, 32))
        plan, (source, x) = self.plan, self._results[op.x.name]
        heads = specs.Heads(op.heads, op.kv_heads, op.head_dim, op.gated)
        splitting = specs.Splitting(self._config.kernels.gpu.attention.splits, SPLIT_ROWS)
        results = op.heads * max(self._rows, splitting.splits * SPLIT_ROWS)
        splits = plan.scratch("split means", 2 * results * op.head_dim), plan.scratch("split weights", 4 * results)
        queries = plan.scratch("queries", 2 * self._rows * op.out.width)
        cache = plan.allocate(Region.KV, "cache", 2 * 2 * op.kv_heads * PAGE_TOKENS * op.head_dim)
        norms = [plan.floats(norm) if norm else None for norm in (op.q_norm, op.k_norm)]
        rope = specs.Rope(heads, source, op.rope.dims, op.rope.adjacent, log2(op.rope.base), op.eps)
        plan.commit.append(plan.call("compact", specs.OnHeads(heads), cache))
        return [
            plan.call("rope", rope, queries, cache, x, *norms),
            plan.call(
                "attention", specs.Attention(heads, splitting, log2(e) / sqrt(op.head_dim)), *splits, queries, cache
            ),
            plan.call("merge", specs.Merge(heads, splitting, source), *out, *splits, x),
        ]

    def _delta_net(self, op: ops.DeltaNet, out: list[Buffer | None]) -> list[Call]:
        _require_head_size("DeltaNet", op.head_dim, (32, 64, 128, 256))
        plan, (source, x) = self.plan, self._results[op.x.name]
        long_chain = self._config.kernels.gpu.chunks.long_chain
        shape = specs.DeltaShape(op.key_heads, op.value_heads, op.head_dim, op.taps, long_chain)
        stage = specs.DeltaStage(shape, source, op.eps)
        record_bytes = 4 * (2 * op.channels + 4 * op.value_heads)
        records = (
            plan.scratch("records", self._rows * record_bytes),
            plan.allocate(Region.SCRATCH, "tree log", self._config.batch.tree_rows * record_bytes),
        )
        state = plan.allocate(Region.STATE, "state", 4 * op.value_heads * op.head_dim**2)
        history = plan.allocate(Region.STATE, "history", 4 * (op.taps - 1) * op.channels)
        most_chunks = self._rows // CHUNK_TOKENS + self._rows // long_chain
        chunks = plan.scratch("chunks", op.value_heads * most_chunks * chunk_bytes(op.head_dim))
        heads = self._floats(op.out)
        plan.commit.append(plan.call("recur", specs.Recur(shape, commit=True), None, state, history, *records))
        return [
            plan.call("convolve", stage, *records, x, history, *map(plan.floats, (op.conv, op.decay, op.step_bias))),
            plan.call("recur", specs.Recur(shape, commit=False), heads, state, history, *records),
            plan.call("solve", specs.OnDelta(shape), chunks, *records),
            plan.call("scan", specs.OnDelta(shape), heads, state, chunks, *records),
            plan.call("gate", stage, *out, heads, x, plan.floats(op.norm)),
        ]

    def _matrix(self, tensor: ops.Tensor) -> Buffer:
        return self.plan.matrix(tensor, packed_bytes(tensor))

    def _floats(self, value: ops.Value) -> Buffer:
        return self.plan.scratch(f"{value.name} floats", 4 * self._rows * value.width)

    def _encoded(self, value: ops.Value, later: Sequence[ops.Op]) -> list[Buffer | None]:
        """An `Encoded` operand: a buffer for each encoding that a product reads before the value is written again."""
        needed: set[Encoding] = set()
        for op in later:
            if isinstance(op, ops.Product) and op.x == value:
                needed |= {encoding_for(tensor.type) for tensor in op.weights}
            if op.out.name == value.name:
                break
        return [
            self.plan.scratch(f"{value.name} {encoding}", encoded_bytes(encoding, value.width, self._rows))
            if encoding in needed
            else None
            for encoding in Encoding
        ]


def _require_head_size(kind: str, size: int, supported: Sequence[int]) -> None:
    if size not in supported:
        sizes = ", ".join(map(str, supported))
        raise LuceError(f"this model's {kind} heads have size {size}; use a model whose heads are one of {sizes}")
