"""Qwen2 and Qwen2.5, with Qwen2.5-Coder, QwQ and the R1 distills. The q, k and v projections have biases."""

from luce.models.graph import Value
from luce.models.modeling.attention import YARN_SETTINGS, apply_rope, attention_shape, project_qkv, read_yarn
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family
from luce.models.modeling.ffn import swiglu_sublayer
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader
from luce.models.network import Network
from luce.models.ops.attention import Attention


def network(model: ModelReader) -> Network:
    return decoder(model, [attention, swiglu_sublayer])


def attention(layer: LayerReader, x: Value) -> Value:
    shape = attention_shape(layer)
    q, k, v = project_qkv(layer, layer.rms_norm("attn_norm", x), shape, bias=True)
    q, k = apply_rope(q, k, shape, yarn=read_yarn(layer.model, shape))
    return x + layer.linear("attn_output", Attention(q, k, v, shape.head_dim), x.width)


FAMILY = Family("qwen2", network, Checkpoint("qwen2"), applied_settings=YARN_SETTINGS)
