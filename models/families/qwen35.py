"""Qwen3.5 and its successors: Gated DeltaNet layers, with gated attention every few.

The three sections of their RoPE share one position for text, which makes it ordinary partial RoPE.
"""

from collections.abc import Sequence

from luce.models.families.blocks import Branch, attention, decoder, project_in, project_out
from luce.models.families.parts import Parts, inconsistent
from luce.models.ops import DeltaNet, Network, Op, Value


def network(parts: Parts, ffn: Branch | None = None) -> Network:
    interval = parts.count("full_attention_interval", default=4)

    def attend(layer: int) -> Sequence[Op]:
        return attention(parts, layer, head_norms=True, gated=True)

    def mixer(layer: int) -> Sequence[Op]:
        recurs = parts.setting("attention.recurrent_layers", (layer + 1) % interval != 0, layer)
        return delta_net(parts, layer) if recurs else attend(layer)

    return decoder(parts, mixer, ffn=ffn, ffn_norm="post_attention_norm", mtp_mixer=attend)


def delta_net(parts: Parts, layer: int) -> list[Op]:
    key_heads, value_heads = parts.count("ssm.group_count"), parts.count("ssm.time_step_rank")
    head_dim = parts.count("ssm.state_size")
    values = value_heads * head_dim
    channels = 2 * key_heads * head_dim + values
    if value_heads % key_heads:
        raise inconsistent(f"{value_heads} DeltaNet value heads cannot share {key_heads} key heads")
    if parts.count("ssm.inner_size", default=values) != values:
        raise inconsistent("its DeltaNet key heads and value heads differ in size")

    weights = parts.stacked(layer, "attn_qkv_gate", {"attn_qkv": channels, "attn_gate": values})
    weights += parts.stacked(layer, "ssm_beta_alpha", {"ssm_beta": value_heads, "ssm_alpha": value_heads})
    inputs = project_in(parts, weights)
    recur = DeltaNet(
        x=inputs.out,
        key_heads=key_heads,
        value_heads=value_heads,
        head_dim=head_dim,
        conv=parts.weight(layer, "ssm_conv1d", channels, parts.count("ssm.conv_kernel", least=2)),
        decay=parts.tensor(f"blk.{layer}.ssm_a", value_heads),
        step_bias=parts.tensor(f"blk.{layer}.ssm_dt.bias", value_heads),
        norm=parts.weight(layer, "ssm_norm", head_dim),
        eps=parts.eps,
        out=Value("mixed", values),
    )
    return [inputs, recur, project_out(parts, layer, "ssm_out", recur.out)]
