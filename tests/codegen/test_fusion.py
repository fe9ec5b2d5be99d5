"""What the fusion pass and the lowering make of a network, before any compiler runs."""

from itertools import combinations, product

import pytest

from luce.codegen.constants import Partials
from luce.codegen.fusion import fuse
from luce.codegen.fusion.fused import FusedLinearAttention, Gemm
from luce.codegen.generate import plan_of
from luce.codegen.gpu import specs
from luce.codegen.kernel_spec import PortableSpec
from luce.codegen.liveness import live_ranges
from luce.codegen.plan import KV, SCRATCH, STATE, Plan
from luce.codegen.program import BODY, COMMIT, HEAD, Program
from luce.models.families import network_of
from luce.models.graph import schedule
from luce.pipeline import generate, plan_manifest
from support.targets import Target
from support.tiny import SHAPES, tiny_header, with_early_layout


def plan_for(family, hardware="sm_90", **shapes):
    network = network_of(tiny_header(family, types="Q4_K", **shapes))
    return plan_of(Program.forward_pass(network), Target(hardware).config())


def names(calls):
    return [call.kernel.name for call in calls]


def calls_for(plan, tokens):
    return [call for call in plan.stages[BODY] if call.serves(tokens)]


def parts_of(call):
    return [leaf for part in call.parts for leaf in parts_of(part)] or [call]


def test_a_hybrid_model_becomes_kernels_that_are_named_by_their_role():
    plan = plan_for("qwen35")
    stages = plan.stages
    mlp = ["add_rms_norm", "ffn_gate_up_gemm", "swiglu", "ffn_down_gemm"]
    delta_net = ["delta_conv", "delta_recurrent", "delta_chunk_prepare", "delta_chunk_scan", "gated_rms_norm"]
    attention = ["qk_norm_rope", "attention", "attention_merge"]
    assert [name.removesuffix("_2") for name in names(calls_for(plan, 100))] == [
        *("embed", "rms_norm", "attn_qkv_gate_ssm_beta_alpha_gemm", *delta_net, "ssm_out_gemm", *mlp),
        # The attention output has the shape of DeltaNet's, and so shares its kernel.
        *("add_rms_norm", "attn_q_k_v_gemm", *attention, "ssm_out_gemm", *mlp),
    ]
    assert names(stages[HEAD]) == ["final_rms_norm", "lm_head_gemm", "logits_processor", "sample"]
    assert names(stages[COMMIT]) == ["delta_commit", "kv_commit"]


@pytest.mark.parametrize("hardware", ["cpu", "sm_90"])
@pytest.mark.parametrize("family", ["gemma4-e", "muse-glimmer"])
def test_the_portable_ops_of_an_embedding_run_once_and_more_layers_need_no_more_kernels(family, hardware):
    few, many = (plan_for(family, hardware, layers=layers) for layers in (6, 10))

    def unfused(plan):
        parts = (part for call in calls_for(plan, 100) for part in parts_of(call))
        return names(part for part in parts if isinstance(part.kernel.spec, PortableSpec | specs.Quantize))

    assert unfused(few) == unfused(many) and len(unfused(many)) <= 4
    assert len(few.kernels) == len(many.kernels)


@pytest.mark.parametrize("family", ["mistral3", "granite"])
def test_the_multipliers_of_mistral_and_granite_cost_no_call(family):
    plain, scaled = (plan_for(each, tied=False) for each in ("llama", family))
    assert names(scaled.all_calls()) == names(plain.all_calls())


@pytest.mark.parametrize("hardware", ["cpu", "sm_90"])
@pytest.mark.parametrize("family", [family for family in SHAPES if family not in ("gemma4-e", "muse-glimmer")])
def test_no_family_leaves_a_small_op_unfused(family, hardware):
    kernels = plan_for(family, hardware).kernels
    assert {kernel.template for kernel in kernels if isinstance(kernel.spec, PortableSpec)} <= {
        "moe_reset",
        "moe_route",
        "moe_combine",
        "gated_short_conv",
    }
    # Latent attention has GEMMs that read the results of other GEMMs, and LFM2's convolution is a portable op.
    assert family in ("deepseek2", "lfm2", "lfm2moe") or "quantize" not in {kernel.template for kernel in kernels}


def test_delta_net_reads_the_interleaved_columns_of_an_early_qwen3next_file_in_place():
    (sublayer, _) = network_of(with_early_layout(tiny_header("qwen3next"))).layers[0].sublayers
    (fused,) = (op for op in schedule(fuse([sublayer.output]).values()) if isinstance(op, FusedLinearAttention))
    assert isinstance(fused.x, Gemm)


@pytest.mark.parametrize("hardware", ["cpu", "sm_90"])
@pytest.mark.parametrize("family", SHAPES)
def test_buffers_that_are_live_together_never_overlap(family, hardware):
    plan = plan_for(family, hardware)
    ranges = live_ranges(plan.all_calls())
    always = range(sum(map(len, plan.stages.values())))
    scratch = [buffer for buffer in plan.buffers if buffer.region == SCRATCH and not buffer.alias_of]
    assert max(buffer.offset + buffer.nbytes for buffer in scratch) <= plan.region_bytes[SCRATCH]
    for first, second in combinations(scratch, 2):
        if set(ranges.get(first, always)) & set(ranges.get(second, always)):
            assert first.offset + first.nbytes <= second.offset or second.offset + second.nbytes <= first.offset


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3moe"])
def test_more_layers_need_no_more_scratch_memory(family):
    few, many = (plan_for(family, layers=layers).region_bytes[SCRATCH] for layers in (4, 12))
    assert few == many


@pytest.mark.parametrize("prologue_kib", ["0", "null", "32"])
def test_the_residual_stream_stays_in_one_buffer_unless_a_norm_may_be_a_prologue(prologue_kib):
    """In a prologue, one thread block writes the residual while the others may still read it."""
    program = Program.forward_pass(network_of(tiny_header("llama", types="Q4_K", layers=4)))
    calls = calls_for(plan_of(program, Target("sm_90").config(f"kernels.gpu.fusion.prologue_kib={prologue_kib}")), 100)
    updated = [call.reads & call.writes for call in calls if call.kernel.name.startswith("add_rms_norm")]
    assert len(updated) == 7 and len(set(updated)) == 1 and len(updated[0]) == (prologue_kib == "0")


@pytest.mark.parametrize("ssm_head_dim", [128, 256])
def test_the_recurrence_fits_the_smallest_shared_memory(ssm_head_dim):
    network = network_of(tiny_header("qwen35", types="Q4_K", ssm_head_dim=ssm_head_dim))
    assert "kernels/delta_recurrent.h" in generate(network, Target("sm_61").config()).files


def test_one_token_of_a_dense_layer_takes_six_calls():
    layer = names(calls_for(plan_for("llama", "sm_86", layers=2), 1))[-6:]
    assert [name.removesuffix("_2") for name in layer] == [
        *("add_rms_norm_attn_q_k_v_gemm", "qk_norm_rope", "attention", "attention_merge_attn_output_gemm"),
        *("add_rms_norm_ffn_gate_up_gemm", "swiglu_ffn_down_gemm"),
    ]


@pytest.mark.parametrize("family", SHAPES)
def test_every_size_of_pass_does_each_calls_work_once_and_after_its_inputs(family):
    plan = plan_for(family, "sm_86")
    unfused = calls_for(plan, 100)
    for tokens in (1, 2, 32, 33):
        done = [part for call in calls_for(plan, tokens) for part in parts_of(call)]
        assert sorted(names(done)) == sorted(names(unfused))
        written = set()
        for part in done:
            assert {buffer for buffer in part.reads - part.writes if buffer.transient} <= written
            written |= part.writes


def test_a_prologue_does_not_overwrite_the_residual_that_other_blocks_still_read():
    fused = [call for call in calls_for(plan_for("llama", "sm_86", layers=3), 1) if call.parts]
    assert fused
    for call in fused:
        for read, written in product(call.reads - call.writes, call.writes - call.reads):
            is_apart = read.offset + read.nbytes <= written.offset or written.offset + written.nbytes <= read.offset
            assert read.region != written.region or is_apart


def test_the_sizes_of_a_page_and_a_slot_follow_from_the_declared_caches():
    network = network_of(tiny_header("qwen35"))
    declared = [cache for block in network.blocks for op in block.ops for cache in op.caches(("f16", "f16"))]
    sizes = plan_for("qwen35").region_bytes
    assert sizes[KV] == 64 * sum(cache.entry_bytes for cache in declared if cache.kind == "paged") > 0
    assert sizes[STATE] == sum(cache.entry_bytes for cache in declared if cache.kind == "state") > 0


def test_a_call_must_name_exactly_its_kernels_operands():
    weight_type = tiny_header("llama").tensors["token_embd.weight"].type
    plan, spec = Plan(), specs.Embed(weight_type, 608, 256, 1.0, takes_given=False)
    out, table = plan.transient("out", 256), plan.transient("table", 256)
    call = plan.call(spec, table=table, out=out)
    assert (call.pointers, call.reads, call.writes) == ((out, table), {table}, {out})
    with pytest.raises(AssertionError, match="embed takes"):
        plan.call(spec, out=out, matrix=table)


def test_a_softcap_cannot_be_specified_under_split_k():
    with pytest.raises(ValueError, match="split-K"):
        specs.Gemm((), 256, Partials(256, split_k=4), softcap=30.0)


def test_planning_renders_nothing_and_agrees_with_the_build(monkeypatch):
    network, config = network_of(tiny_header("qwen35")), Target("sm_90").config()
    built = generate(network, config).manifest
    monkeypatch.setattr("jinja2.Template.render", None)
    assert plan_manifest(network, config) == built.model_copy(update={"resources": {}})
