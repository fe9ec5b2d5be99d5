"""Turns each fused op into one call of a CPU kernel. Every value is a plain array of floats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gguf import GGML_QUANT_SIZES

from luce.codegen.constants import NO_CLAMP
from luce.codegen.cpu import specs
from luce.codegen.formats import Encoding, encoding_for, packed_block_bytes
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
)
from luce.codegen.fusion.fused_rows import FusedCompressedAttention
from luce.codegen.lowering.backend import Backend, activation_name, gemm_name, latent_inputs, norm_name
from luce.codegen.lowering.compressed_attention import CompressedAttentionKernel, attention_inputs
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.hyper_connections import CollapseStreams, collapse_call
from luce.codegen.lowering.moe import DispatchShape
from luce.codegen.plan import Argument, Buffer, Call, Form, ceil_div, round_up
from luce.errors import LuceError
from luce.models.graph import FP32_BYTES, Value
from luce.models.ops.elementwise import Nonlinearity
from luce.models.ops.latent_attention import row_type
from luce.models.tensor import Tensor

# A quantized activation takes one byte, and less than another for its share of the scales and the sums.
QUANTIZED_BYTES = 2


class CpuLowering(Backend):
    def __init__(self, context: StageContext, tile: int) -> None:
        """Matrices are packed in tiles of `tile` outputs."""
        super().__init__(context)
        self._tile = tile

    def embedding(self, op: Embedding) -> list[Call]:
        spec = specs.Embed(op.table.type, op.width, op.scale, op.takes_given)
        call = self.plan.call(spec, out=self.context.output(op, "embedding"), table=self._packed(op.table))
        return [replace(call, weights_read=0)]  # It reads only one row of its table.

    def rms_norm(self, op: AddRmsNorm) -> list[Call]:
        context, floats = self.context, self.plan.floats
        source = context.input_layout(op.x)
        call = self.plan.call(
            specs.RmsNorm(op.width, op.eps, op.gathers_outputs, source, op.post_norm_eps, op.sublayer_scale),
            norm_name(op),
            out=context.output(op, "normed"),
            residual=context.residual_output(op),
            x=context.buffer(op.x),
            sublayer=context.optional_buffer(op.sublayer),
            weight=floats(op.weight),
            post_norm_weight=floats(op.post_norm_weight),
            scale=floats(op.residual_scale),
        )
        return [call]

    def collapse_streams(self, op: FusedCollapse) -> list[Call]:
        return [collapse_call(op, self.context, CollapseStreams, out_fp32=self.context.output(op, "normed"))]

    def gemm(self, op: Gemm) -> list[Call]:
        matrices = self._matrix_specs(op.matrices, op.max_outputs)
        spec = specs.Gemm(op.matrices[0].inputs, op.width, matrices[-1].end_tile, matrices, op.softcap, op.scale)
        if op.batch > 1:
            spec = specs.BatchedGemm(**vars(spec), batch=op.batch, source=self.context.input_layout(op.x))
        operands = self._gemm_operands(op, spec, rows=self.context.max_tokens(op) * op.batch)
        return [self.plan.call(spec, gemm_name(op.matrices), **operands)]

    def grouped_gemm(self, op: GroupedGemm) -> list[Call]:
        matrices, top_k = self._matrix_specs(op.matrices), op.routes.width
        if any(matrix.outputs % self._tile for matrix in op.matrices):
            raise LuceError(f"a tile of {self._tile} outputs would span two experts; set kernels.cpu.tile_vectors=2")
        spec = specs.GroupedGemm(
            op.matrices[0].inputs,
            op.width // top_k,
            matrices[-1].end_tile,
            matrices,
            dispatch=DispatchShape.of(op.routes, self.dispatch_block_m()),
            per_expert_inputs=op.input_groups > 1,
            indirect=op.matrices[0] in self.plan.offloaded,
        )
        call = self.plan.call(
            spec,
            gemm_name(op.matrices),
            **self._gemm_operands(op, spec, rows=self.context.max_tokens(op) * top_k),
            dispatch=self.context.dispatch_tables[op.routes],
        )
        return [replace(call, weights_read=top_k / spec.dispatch.experts)]

    def gated_activation(self, op: GatedActivation) -> list[Call]:
        gelu = op.function is Nonlinearity.GELU_TANH
        name = activation_name(op)
        up, up_stride = (self.context.first_column(op.up), as_view(op.up).x.width) if op.up else (None, 0)
        spec = specs.Swiglu(op.size, op.groups, op.x.width, gelu, op.clamp or NO_CLAMP, op.is_squared_relu, up_stride)
        return [self.plan.call(spec, name, out=self.context.output(op, name), x=self.context.buffer(op.x), up=up)]

    def attention(self, op: FusedAttention) -> list[Call]:
        context, floats = self.context, self.plan.floats
        spec = specs.Attention(
            heads=op.heads,
            kv=self._kv_shape(op),
            stride=op.qkv.width,
            columns=op.columns,
            rotary=op.rotary,
            gate=op.gate,
            eps=op.eps,
            value_norm=op.value_norm,
            scale=op.softmax_scale,
            window=op.window or 0,
            causal=op.causal,
            sparse_block=op.block_tokens,
            temperature=op.temperature,
            writes_kv=op.writes_kv,
            bidirectional_images=op.bidirectional_images,
        )
        (cache,) = context.caches(op)
        call = self.plan.call(
            spec,
            "attention" if op.heads else "store_kv",
            out=context.output(op, "attention") if op.heads else None,
            cache=cache,
            x=context.buffer(op.qkv),
            q_norm=floats(op.q_norm),
            k_norm=floats(op.k_norm),
            frequency_factors=floats(op.frequency_factors),
            sinks=floats(op.sinks),
            block_masks=context.optional_buffer(op.block_mask),
        )
        return [call]

    def latent_attention(self, op: FusedLatentAttention) -> list[Call]:
        context, inputs = self.context, latent_inputs(op)
        layouts: dict[str, Any] = {name: context.input_layout(x) for name, x in inputs.items()}
        spec = specs.LatentAttention(
            heads=op.heads,
            kv=self._kv_shape(op),
            **layouts,
            rotary=op.rotary,
            norm_eps=op.norm_eps,
            scale=op.softmax_scale,
            window=op.window or 0,
            causal=op.causal,
        )
        (cache,) = context.caches(op)
        call = self.plan.call(
            spec,
            "latent_attention" if op.heads else "store_latent",
            out=context.output(op, "attention") if op.heads else None,
            cache=cache,
            **{name: context.buffer(x) for name, x in inputs.items()},
            norm=self.plan.floats(op.norm),
            sinks=self.plan.floats(op.sinks),
        )
        return [call]

    def compressed_attention(self, op: FusedCompressedAttention) -> list[Call]:
        context = self.context
        spec = specs.CompressedAttention(**vars(CompressedAttentionKernel.of(op, context)))
        out, sinks = context.output(op, "attention"), self.plan.floats(op.sinks)
        return [self.plan.call(spec, out=out, **attention_inputs(op, context), sinks=sinks)]

    def compact_kv(self, op: AnyAttention) -> Call:
        (cache,) = self.context.caches(op)
        return self.plan.call(specs.KvCommit(self._kv_shape(op)), cache=cache)

    def linear_attention(self, op: FusedLinearAttention) -> list[Call]:
        return [self._linear_attention_call(op, self.context.output(op, "linear attention"), self.context.buffer(op.x))]

    def replay_linear_attention(self, op: FusedLinearAttention) -> Call:
        return self._linear_attention_call(op, out=None, x=None)

    def sampler(self, logits: Value) -> list[Call]:
        return []  # The sampler, templates/cpu/sampler.cpp, has no constants and is part of the runtime.

    def dispatch_block_m(self) -> tuple[int, int]:
        return self.config.kernels.cpu.panel_m, self.config.kernels.cpu.panel_m

    def _packed(self, matrix: Tensor, *, is_routed: bool = False) -> Buffer:
        """Routed experts keep their codebook indices, and so have the size that they have on a GPU."""
        blocks = matrix.inputs // GGML_QUANT_SIZES[matrix.type][0]
        row_bytes = blocks * packed_block_bytes(matrix.type, on_cpu=not is_routed)
        nbytes = row_bytes * round_up(matrix.size // matrix.inputs, self._tile)
        return self.plan.matrix(matrix, nbytes, Form.PACKED_EXPERTS if is_routed else Form.PACKED)

    def _matrix_specs(self, matrices: Sequence[Tensor], max_outputs: int | None = None) -> tuple[specs.Matrix, ...]:
        formats = list(dict.fromkeys(matrix.type for matrix in matrices))
        placed: list[specs.Matrix] = []
        column = tile = 0
        for matrix in matrices:
            outputs = min(matrix.outputs, max_outputs or matrix.outputs)
            end_tile = tile + ceil_div(outputs, self._tile)
            is_first = all(earlier.format is not matrix.type for earlier in placed)
            panels = formats.index(matrix.type)
            placed.append(specs.Matrix(matrix.type, outputs, column, tile, end_tile, panels, is_first))
            column, tile = column + outputs, end_tile
        return tuple(placed)

    def _gemm_operands(self, op: Gemm | GroupedGemm, spec: specs.Gemm, rows: int) -> dict[str, Argument]:
        panels = []
        for matrix in spec.matrices:
            if matrix.fills_panels:
                itemsize = FP32_BYTES if encoding_for(matrix.format) is Encoding.FLOAT else QUANTIZED_BYTES
                panels.append(self.plan.transient("panels", rows * spec.inputs * itemsize))
        return {
            "out": self.context.output(op, gemm_name(op.matrices)),
            "x": self.context.buffer(op.x),
            "panels": panels,
            "matrices": [self._packed(matrix, is_routed=isinstance(op, GroupedGemm)) for matrix in op.matrices],
            "biases": [self.plan.floats(bias) for bias in op.biases],
            "weight_scales": [self.plan.floats(matrix.scale) for matrix in op.matrices],
        }

    def _kv_shape(self, op: AnyAttention) -> specs.KvShape:
        key, value = self.config.kv.types
        (cache,) = op.caches((key, value))
        if isinstance(op, FusedLatentAttention):
            kind = row_type((key, value))
            return specs.KvShape(1, op.head_dim, kind, kind, self.context.ring_pages(cache), op.value_dim)
        return specs.KvShape(op.kv_heads, op.head_dim, key, value, self.context.ring_pages(cache))

    def _linear_attention_call(self, op: FusedLinearAttention, out: Buffer | None, x: Buffer | None) -> Call:
        context, plan = self.context, self.plan
        conv_states, states = context.caches(op)
        return plan.call(
            specs.DeltaNet(op.shape, op.x.width, op.conv_weight.type, op.eps),
            "mamba" if op.shape.is_mamba else "delta_net",
            out=out,
            x=x,
            conv=self._packed(op.conv_weight),  # Packing puts the channels of each tap side by side.
            conv_bias=plan.floats(op.conv_bias),
            decay=plan.floats(op.decay),
            dt_bias=plan.floats(op.dt_bias),
            skip=plan.floats(op.skip),
            norm=plan.floats(op.norm_weight),
            conv_states=conv_states,
            states=states,
            tree_log=context.tree_log(op, FP32_BYTES * op.x.width),
            convolved=plan.transient("convolved", FP32_BYTES * context.max_tokens(op) * op.conv_weight.outputs),
        )
