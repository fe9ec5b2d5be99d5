"""Turns fused ops into calls of GPU kernels.

GEMMs and small kernels alternate. A GEMM leaves the partial sums of split-K, which the kernel after it adds up.
A small kernel leaves its result quantized for the GEMM after it.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import e, log2
from typing import Any

from luce.codegen.constants import NO_CLAMP, Partials
from luce.codegen.fusion.columns import as_view
from luce.codegen.fusion.fused import (
    AddRmsNorm,
    AnyAttention,
    Embedding,
    FusedAttention,
    FusedCollapse,
    FusedLatentAttention,
    FusedLinearAttention,
    GatedActivation,
    Gemm,
    GroupedGemm,
    OutputGate,
)
from luce.codegen.fusion.fused_rows import FusedCompressedAttention
from luce.codegen.gpu import specs
from luce.codegen.gpu.activations import Activations
from luce.codegen.gpu.attention import AttentionPlan, plan_attention
from luce.codegen.gpu.compressed_attention import compressed_attention_calls
from luce.codegen.gpu.gemm import large_m_grouped_tiling
from luce.codegen.gpu.latent_attention import plan_latent_attention
from luce.codegen.gpu.layout import SEGMENT, mma_tokens, packed_bytes
from luce.codegen.gpu.linear_attention import linear_attention_calls, replay_call
from luce.codegen.gpu.partition import choose_split_k
from luce.codegen.gpu.w8a8 import count_w8a8_matrices, w8a8_calls
from luce.codegen.lowering.backend import Backend, activation_name, gemm_name, latent_inputs, norm_name
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.hyper_connections import collapse_call
from luce.codegen.lowering.moe import DispatchShape
from luce.codegen.plan import Buffer, Call, ceil_div, round_up
from luce.errors import LuceError
from luce.models.graph import FP16_BYTES, FP32_BYTES, Value
from luce.models.ops.elementwise import Nonlinearity
from luce.models.tensor import Tensor


class GpuLowering(Backend):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._activations = Activations(context)
        self._split_k: dict[tuple[tuple[specs.Matrix, ...], int], int] = {}

    def embedding(self, op: Embedding) -> list[Call]:
        spec = specs.Embed(op.table.type, op.table.outputs, op.width, op.scale, op.takes_given)
        call = self.plan.call(spec, out=self.context.output(op, "embedding"), table=self._packed(op.table))
        return [replace(call, weights_read=0)]  # It reads only one row of its table.

    def rms_norm(self, op: AddRmsNorm) -> list[Call]:
        context, floats = self.context, self.plan.floats
        result = self._activations.result(op, "normed")
        # In a GEMM's prologue, one block writes the residual while the others may still read x.
        residual = context.residual_output(op, in_place=self.config.kernels.gpu.fusion.prologue_kib == 0)
        spec = specs.RmsNorm(
            width=op.width,
            eps=op.eps,
            source=context.input_layout(op.x),
            sublayer=context.layout(op.sublayer) if op.sublayer else specs.ABSENT,
            outputs_only=op in context.on_outputs,
            gathers_outputs=op.gathers_outputs,
            normalizes=op.weight is not None,
            post_norm=op.post_norm_weight is not None,
            post_norm_eps=op.post_norm_eps,
            sublayer_scale=op.sublayer_scale,
            scaled=op.residual_scale is not None,
            writes_residual=residual is not None,
            writes_fp32=result["out_fp32"] is not None,
        )
        call = self.plan.call(
            spec,
            norm_name(op),
            **result,
            residual=residual,
            x=context.buffer(op.x),
            sublayer=context.optional_buffer(op.sublayer),
            weight=floats(op.weight),
            post_norm_weight=floats(op.post_norm_weight),
            scale=floats(op.residual_scale),
        )
        return [call]

    def collapse_streams(self, op: FusedCollapse) -> list[Call]:
        return [collapse_call(op, self.context, specs.CollapseStreams, **self._activations.result(op, "normed"))]

    def gemm(self, op: Gemm) -> list[Call]:
        context = self.context
        x, calls = self._activations.gemm_input(op.x, op.batch)
        matrices = specs.matrices_of(op.matrices, op.max_outputs)
        outputs_only = op in context.on_outputs
        # A softcap needs the whole sum, the host does not add partial sums, and the sampler reads logits many times.
        may_split = not (op.softcap or op in context.exported or outputs_only or op.batch > 1)
        split_k = self._choose_split_k(matrices, op.x.width) if may_split else 1
        result = Partials(round_up(op.width, 8), split_k, self.config.kernels.gpu.small_m.split_k_tokens)
        rows = context.max_tokens(op)
        if split_k > 1:
            rows = max(rows, split_k * min(self.config.batch.tokens, result.split_k_tokens))
        name = gemm_name(op.matrices)
        out = context.bind(op, self.plan.transient(name, FP32_BYTES * result.stride * rows), result)
        inputs = op.matrices[0].inputs
        spec = specs.Gemm(matrices, inputs, result, outputs_only, op.softcap, has_bias=any(op.biases), batch=op.batch)
        packed = [self._packed(matrix) for matrix in op.matrices]
        spec = replace(spec, scale=op.scale, has_weight_scales=any(matrix.scale for matrix in op.matrices))
        spec = replace(spec, w8a8_matrices=count_w8a8_matrices(op, context))
        calls.append(self.plan.call(spec, name, out=out, x=x, matrices=packed, **self._epilogue_operands(op)))
        if spec.w8a8_matrices:
            calls += w8a8_calls(self.plan, name, spec, self.config, out=out, x=x["tiled"], packed=packed)
        return calls

    def grouped_gemm(self, op: GroupedGemm) -> list[Call]:
        x, calls = self._activations.gemm_input(op.x, op.input_groups)
        spec = specs.GroupedGemm(
            specs.matrices_of(op.matrices),
            op.matrices[0].inputs,
            Partials(op.width),
            has_bias=any(op.biases),
            has_weight_scales=any(matrix.scale for matrix in op.matrices),
            dispatch=DispatchShape.of(op.routes, self.dispatch_block_m()),
            per_expert_inputs=op.input_groups > 1,
            indirect=op.matrices[0] in self.plan.offloaded,
        )
        name = gemm_name(op.matrices)
        call = self.plan.call(
            spec,
            name,
            out=self.context.output(op, name),
            x=x,
            dispatch=self.context.dispatch_tables[op.routes],
            matrices=[self._packed(matrix) for matrix in op.matrices],
            **self._epilogue_operands(op),
        )
        return [*calls, replace(call, weights_read=spec.dispatch.top_k / spec.dispatch.experts)]

    def gated_activation(self, op: GatedActivation) -> list[Call]:
        gelu = op.function is Nonlinearity.GELU_TANH
        name = activation_name(op)
        result = self._activations.result(op, name, op.groups)
        spec = specs.Swiglu(
            width=op.size,
            groups=op.groups,
            source=self.context.layout(op.x),
            gelu=gelu,
            clamp=op.clamp or NO_CLAMP,
            squared_relu=op.is_squared_relu,
            up=self.context.layout(as_view(op.up).x) if op.up else specs.ABSENT,
            outputs_only=op in self.context.on_outputs,
            writes_fp32=result["out_fp32"] is not None,
        )
        up = self.context.first_column(op.up) if op.up else None
        return [self.plan.call(spec, name, **result, x=self.context.buffer(op.x), up=up)]

    def attention(self, op: FusedAttention) -> list[Call]:
        _require_head_size("attention", op.head_dim, [*range(32, SEGMENT + 1, 32), 384, 512])
        context, plan = self.context, self.plan
        planned, (cache,), tokens = self._plan_attention(op), context.caches(op), context.max_tokens(op)
        source, qkv = context.layout(op.qkv), context.buffer(op.qkv)
        queries = plan.transient("queries", FP16_BYTES * tokens * op.width) if op.heads else None
        prepare = plan.call(
            specs.QkNormRope(
                planned.heads, source, op.columns, op.rotary, op.eps, op.value_norm, op.temperature, op.writes_kv
            ),
            "qk_norm_rope" if op.heads else "store_kv",
            queries=queries,
            cache=cache if op.writes_kv else None,
            x=qkv,
            q_norm=plan.floats(op.q_norm),
            k_norm=plan.floats(op.k_norm),
            frequency_factors=plan.floats(op.frequency_factors),
        )
        return [prepare, *self._attend(op, planned, queries)] if op.heads else [prepare]

    def latent_attention(self, op: FusedLatentAttention) -> list[Call]:
        context, plan, inputs = self.context, self.plan, latent_inputs(op)
        planned, (cache,), tokens = self._plan_attention(op), context.caches(op), context.max_tokens(op)
        layouts: dict[str, Any] = {name: context.input_layout(x) for name, x in inputs.items()}
        queries = plan.transient("queries", FP16_BYTES * tokens * op.heads * op.head_dim) if op.heads else None
        prepare = plan.call(
            specs.LatentRope(planned.heads, **layouts, rotary=op.rotary, norm_eps=op.norm_eps),
            "latent_rope" if op.heads else "store_latent",
            queries=queries,
            cache=cache,
            **{name: context.buffer(x) for name, x in inputs.items()},
            norm=plan.floats(op.norm),
        )
        return [prepare, *self._attend(op, planned, queries)] if op.heads else [prepare]

    def _attend(self, op: AnyAttention, planned: AttentionPlan, queries: Buffer | None) -> list[Call]:
        """Returns the calls that attend over the KV splits, and merge them."""
        context, plan, heads, kv_split = self.context, self.plan, planned.heads, planned.kv_split
        name, gate, gates, block_mask, block_tokens = "latent_attention", OutputGate(), None, None, 0
        if isinstance(op, FusedAttention):
            name, gate, block_mask, block_tokens = "attention", op.gate, op.block_mask, op.block_tokens
            gates = op.qkv if gate != OutputGate() else None
        partials = planned.max_partials(context.max_tokens(op))
        splits = {
            "partial_out": plan.transient("partial attention", FP16_BYTES * partials * op.width),
            "lse": plan.transient("lse", FP32_BYTES * partials * op.heads),
        }
        attend = plan.call(
            planned.kernel(heads, kv_split, log2(e) * op.softmax_scale, op.window or 0, block_tokens),
            name,
            out=splits,
            queries=queries,
            cache=context.caches(op)[0],
            block_masks=context.optional_buffer(block_mask),
        )
        result = self._activations.result(op, "attention", self._activations.unpadded_groups(op))
        merge = specs.AttentionMerge(
            heads,
            kv_split,
            context.layout(gates) if gates else specs.ABSENT,
            gate,
            writes_fp32=result["out_fp32"] is not None,
            has_sinks=op.sinks is not None,
        )
        sinks = {"sinks": plan.floats(op.sinks)} if op.sinks else {}
        return [attend, plan.call(merge, **result, splits=splits, x=context.optional_buffer(gates), **sinks)]

    def compressed_attention(self, op: FusedCompressedAttention) -> list[Call]:
        return compressed_attention_calls(op, self.context, self._activations)

    def compact_kv(self, op: AnyAttention) -> Call:
        (cache,) = self.context.caches(op)
        return self.plan.call(specs.KvCommit(self._plan_attention(op).heads), cache=cache)

    def linear_attention(self, op: FusedLinearAttention) -> list[Call]:
        return linear_attention_calls(op, self.context, self._activations)

    def replay_linear_attention(self, op: FusedLinearAttention) -> Call:
        return replay_call(op, self.context)

    def sampler(self, logits: Value) -> list[Call]:
        raw, outputs = self.context.buffer(logits), self.config.batch.outputs
        if self.context.layout(logits).stride != round_up(logits.width, 8):
            raise TypeError("on a GPU, a head must end with a Linear, or have a multiple of 8 logits")
        buffers = {
            "raw": raw,
            "processed": self.plan.transient("processed logits", raw.nbytes),
            "segment_max": self.plan.transient("segment max", FP32_BYTES * outputs * ceil_div(logits.width, SEGMENT)),
        }
        return [self.plan.call(spec(logits.width), logits=buffers) for spec in (specs.LogitsProcessor, specs.Sample)]

    def dispatch_block_m(self) -> tuple[int, int]:
        large = large_m_grouped_tiling(self.config)
        return mma_tokens(self.config.hardware.matrix), large.m_warps * large.warp_m

    def _choose_split_k(self, matrices: tuple[specs.Matrix, ...], inputs: int) -> int:
        if (matrices, inputs) not in self._split_k:
            self._split_k[matrices, inputs] = choose_split_k(matrices, inputs, self.config)
        return self._split_k[matrices, inputs]

    def _plan_attention(self, op: AnyAttention) -> AttentionPlan:
        (cache,) = op.caches(self.config.kv.types)
        if isinstance(op, FusedLatentAttention):
            return plan_latent_attention(op, self.context.ring_pages(cache), self.config)
        return plan_attention(op, self.context.ring_pages(cache), self.config)

    def _epilogue_operands(self, op: Gemm | GroupedGemm) -> dict[str, list[Buffer | None]]:
        tensors = {"biases": op.biases, "weight_scales": tuple(matrix.scale for matrix in op.matrices)}
        return {name: list(map(self.plan.floats, each)) for name, each in tensors.items() if any(each)}

    def _packed(self, matrix: Tensor) -> Buffer:
        return self.plan.matrix(matrix, packed_bytes(matrix))


def _require_head_size(kind: str, size: int, supported: Sequence[int]) -> None:
    if size not in supported:
        sizes = ", ".join(map(str, supported))
        raise LuceError(f"this model's {kind} heads have size {size}; use a model whose heads are one of {sizes}")
