"""Reads a Drafter from a header with llama.cpp's names. It rejects any feature that luce would not compute."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace

from gguf import GGMLQuantizationType as Type

from luce.errors import LuceError
from luce.models.families import NEUTRAL_SETTINGS
from luce.models.gguf.header import Header
from luce.models.gguf.quant_mix import is_matrix
from luce.models.graph import Block
from luce.models.modeling.attention import YARN_SETTINGS, AttentionShape, read_yarn
from luce.models.modeling.reader import LIMITS, ModelReader
from luce.models.tensor import Tensor, with_scales
from luce.optimizations.dflash.deepseek import DEEPSEEK_LIMITS, is_deepseek, read_backbone
from luce.optimizations.dflash.drafter import PREFIX, Confidence, Convolution, Drafter, Layer, Markov, Selector
from luce.optimizations.dflash.lucebox import is_list_of
from luce.optimizations.dflash.shapes import FEATURE_NORM, MASK_TOKEN, MAX_LAYERS
from luce.optimizations.dflash.target import Target, other_model

MAX_FEATURE_LAYERS = 32
MAX_RANK = 1024
DRAFT_LIMITS = {
    **LIMITS,
    **DEEPSEEK_LIMITS,
    "block_count": MAX_LAYERS,
    "nextn_predict_layers": 0,
    "block_size": 32,
    "attention.sliding_window": 2**30,
    "conv_kernel_size": 8,
    "conv_group_size": 2**16,
    "selector_rank": MAX_RANK,
    "selector_top_k": 16,
}
APPLIED = ("attention.causal", "attention.sliding_window", *YARN_SETTINGS)
NEUTRAL = {
    **{key: values for key, values in NEUTRAL_SETTINGS.items() if key not in APPLIED},
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "hidden_activation": ("silu",),
    "attention.kv_lora_rank": (0,),
}
FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)


def unsupported(feature: str) -> LuceError:
    return LuceError(f"it has {feature}, which luce does not apply, so it would draft badly; use another drafter")


class DrafterReader(ModelReader):
    """Returns tensors with the prefix that sets their names apart from the target's in one build."""

    limits = DRAFT_LIMITS

    def fault(self, cause: str) -> LuceError:
        return LuceError(f"{cause}; download or convert it again")

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = super().tensor(name, *shape)
        if len(shape) != 2 and not is_matrix(tensor) and name != "d2t" and tensor.type not in FLOAT_TYPES:
            raise self.fault(f"tensor {name} is {tensor.type.name}, where floats belong")
        return replace(tensor, name=PREFIX + name)

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self.tensor(name, *shape) if self.has(name) else None

    def flag(self, key: str, *, default: bool) -> bool:
        if (value := self.setting(key, default)) not in (False, True):
            raise self.fault(f"{key} is {reprlib.repr(value)}, not true or false")
        return bool(value)


def read_drafter(header: Header, target: Target) -> tuple[Drafter, dict[str, Tensor]]:
    """Returns the drafter, and its tensors by name."""
    reader = DrafterReader(header)
    backbone = read_backbone(reader) if is_deepseek(header) else None
    heads, head_dim = reader.count("attention.head_count"), reader.count("attention.key_length")
    kv_heads = reader.count("attention.head_count_kv", default=heads)
    if not backbone:
        _require_neutral(reader, NEUTRAL)
        _require_plain_heads(reader, heads, kv_heads, head_dim)
    feature_layers, output_vocab = _feature_layers(reader, target), _output_vocab(reader, target)
    width = reader.hidden_size
    drafter = Drafter(
        feature_layers=feature_layers,
        feature_projection=reader.tensor("fc.weight", width, len(feature_layers) * width),
        context_norm=reader.tensor("enc.output_norm.weight", width),
        layers=tuple(
            _layer(reader, layer, heads, kv_heads, head_dim) for layer in range(reader.layers) if not backbone
        ),
        output_norm=reader.tensor("output_norm.weight", width),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope_base=reader.real("rope.freq_base", minimum=1.0, maximum=1e12),
        eps=reader.eps,
        block=reader.count("block_size", minimum=2),
        mask_token=_mask_token(header, target),
        shifted=reader.flag("sample_from_anchor", default=False),
        embedding=reader.optional("token_embd.weight", target.vocab, width),
        output=(reader.tensor if reader.has("d2t") else reader.optional)("output.weight", output_vocab, width),
        target_tokens=replace(reader.tensor("d2t", output_vocab), type=Type.F32) if reader.has("d2t") else None,
        selector=_selector(reader, target) if reader.has("selector_hidden.weight") else None,
        markov=_markov(reader, target, output_vocab) if reader.has("markov_w1.weight") else None,
        feature_norms=tuple(
            reader.tensor(FEATURE_NORM.format(n), width) for n in range(len(feature_layers)) if _is_laguna(reader)
        ),
        backbone=backbone,
    )
    drafter = _with_scales(drafter, reader, target)
    if not backbone:  # DeepSeek's files repeat the model's YaRN keys, which only compressed layers apply.
        drafter = _with_yarn(drafter, reader)
    if drafter.selector and drafter.markov:
        raise unsupported("a selector together with a Markov head")
    if drafter.selector and drafter.selector.top_k > output_vocab:
        raise reader.fault(f"its selector takes the best {drafter.selector.top_k} of only {output_vocab} tokens")
    for name in header.tensors:
        if name not in reader.used_tensors:
            raise unsupported(f"the tensor {name[:80]!r}")
    return drafter, {tensor.name: tensor for tensor in tensors_in(drafter)}


def tensors_in(part: object) -> list[Tensor]:
    """Returns all tensors of a Drafter, or of any part of one."""
    if isinstance(part, Tensor):
        return list(with_scales([part]))
    if isinstance(part, Block):
        return list(part.weights)
    members = part if isinstance(part, tuple) else getattr(part, "__dict__", {}).values()
    return [tensor for member in members for tensor in tensors_in(member)]


def _is_laguna(reader: DrafterReader) -> bool:
    return reader.has(FEATURE_NORM.format(0))


def _with_scales(drafter: Drafter, reader: DrafterReader, target: Target) -> Drafter:
    """A shared embedding or LM head keeps the target's scales and softcap, unless the file sets one.

    DSpark's logits have neither a scale nor a softcap.
    """
    scale, logit_scale, softcap = (
        reader.real(key, minimum=0.0, maximum=1e6, default=0.0)
        for key in ("embedding_scale", "logit_scale", "final_logit_softcapping")
    )
    scale = scale or (1.0 if drafter.embedding else target.embedding_scale)
    if drafter.markov:
        return replace(drafter, embedding_scale=scale)
    logit_scale = logit_scale or (1.0 if drafter.output else target.logit_scale)
    softcap = softcap or (0.0 if drafter.output else target.logit_cap)
    return replace(drafter, embedding_scale=scale, logit_scale=logit_scale, logit_softcap=softcap)


def _with_yarn(drafter: Drafter, reader: DrafterReader) -> Drafter:
    if reader.setting("rope.scaling.type", "none") != "yarn":
        _require_neutral(reader, {key: NEUTRAL_SETTINGS[key] for key in YARN_SETTINGS})
    shape = AttentionShape(drafter.heads, drafter.kv_heads, drafter.head_dim, drafter.rope_base, drafter.head_dim, None)
    return replace(drafter, yarn=read_yarn(reader, shape))


def _require_neutral(reader: DrafterReader, settings: Mapping[str, tuple[object, ...]]) -> None:
    for key, neutral in settings.items():
        if (value := reader.setting(key, neutral[0])) not in neutral:
            raise unsupported(f"{key} = {reprlib.repr(value)}")


def _require_plain_heads(reader: DrafterReader, heads: int, kv_heads: int, head_dim: int) -> None:
    if heads % kv_heads or head_dim % 2:
        raise reader.fault(f"it cannot have {heads} query heads and {kv_heads} key heads of {head_dim} values")
    for key in ("attention.value_length", "rope.dimension_count"):
        if reader.count(key, default=head_dim) != head_dim:
            raise unsupported(f"{key} = {reader.setting(key)} in heads of {head_dim}")
    # M-RoPE with only the temporal section is plain RoPE.
    if reader.setting("rope.dimension_sections", [0] * 4) not in ([0] * 4, [head_dim // 2, 0, 0, 0]):
        raise unsupported("RoPE in several sections")
    if reader.setting("attention.rope_pattern", True) not in (True, [True] * reader.layers):
        raise unsupported("layers without RoPE")


def _feature_layers(reader: DrafterReader, target: Target) -> tuple[int, ...]:
    listed = reader.setting("target_layers", [])
    remedy = "set draft.feature_layers to its target_layer_ids"
    if not is_list_of(int, listed) or not 1 <= len(listed) <= MAX_FEATURE_LAYERS or len(set(listed)) < len(listed):
        raise LuceError(f"it does not list 1 to {MAX_FEATURE_LAYERS} different layers of the model to read; {remedy}")
    feature_layers = tuple(layer - 1 for layer in listed)
    if min(feature_layers) < 0:
        raise LuceError(f"it reads layer {min(feature_layers)}, so its list of layers is miscounted; {remedy}")
    if max(feature_layers) >= target.layers:
        raise other_model(f"it reads layer {max(feature_layers)}, and this has layers 0 to {target.layers - 1}")
    projection = reader.header.tensors.get("fc.weight")
    if projection and projection.shape[-1] != len(feature_layers) * reader.hidden_size:
        fused = projection.shape[-1] / reader.hidden_size
        raise LuceError(f"it fuses {fused:g} layers, and {len(feature_layers)} are listed; {remedy}")
    return feature_layers


def _mask_token(header: Header, target: Target) -> int:
    token = header.metadata.get(MASK_TOKEN)
    if type(token) is not int or token < 0:
        raise LuceError("it names no mask token; set draft.mask_token to its mask_token_id")
    if token >= target.vocab:
        raise other_model(f"its mask token is {token}, and this has {target.vocab} tokens")
    return token


def _output_vocab(reader: DrafterReader, target: Target) -> int:
    tokens = reader.header.tensors.get("d2t")
    if tokens and (tokens.type not in (Type.I32, Type.I64) or tokens.size > target.vocab):
        raise reader.fault("its tensor d2t is no list of the model's tokens")
    return tokens.size if tokens else target.vocab


def _layer(reader: DrafterReader, layer: int, heads: int, kv_heads: int, head_dim: int) -> Layer:
    width, ffn = reader.hidden_size, reader.count("feed_forward_length", layer=layer)
    window = reader.count("attention.sliding_window", default=0, minimum=0)
    slides = reader.setting("attention.sliding_window_pattern", True, layer) if window else False
    if slides not in (False, True):
        raise LuceError("its pattern of sliding layers is no list of flags; set draft.sliding to those layers")
    if reader.count("conv_kernel_size", default=0, minimum=0) and not reader.has(f"blk.{layer}.attn_conv_base"):
        raise reader.fault(f"it lacks the convolution of layer {layer} that its metadata describes")
    return Layer(
        attention_norm=reader.weight(layer, "attn_norm", width),
        q=reader.weight(layer, "attn_q", heads * head_dim, width),
        k=reader.weight(layer, "attn_k", kv_heads * head_dim, width),
        v=reader.weight(layer, "attn_v", kv_heads * head_dim, width),
        q_norm=reader.weight(layer, "attn_q_norm", head_dim),
        k_norm=reader.weight(layer, "attn_k_norm", head_dim),
        attention_output=reader.weight(layer, "attn_output", width, heads * head_dim),
        ffn_norm=reader.weight(layer, "ffn_norm", width),
        gate=reader.weight(layer, "ffn_gate", ffn, width),
        up=reader.weight(layer, "ffn_up", ffn, width),
        down=reader.weight(layer, "ffn_down", width, ffn),
        window=window if slides else None,
        causal=reader.flag("attention.causal", default=bool(slides)),
        attention_convolution=_convolution(reader, layer, "attn"),
        ffn_convolution=_convolution(reader, layer, "ffn"),
        head_gates=reader.weight(layer, "attn_gate", heads, width) if _is_laguna(reader) else None,
        q_bias=reader.optional(f"blk.{layer}.attn_q.bias", heads * head_dim),
        k_bias=reader.optional(f"blk.{layer}.attn_k.bias", kv_heads * head_dim),
        v_bias=reader.optional(f"blk.{layer}.attn_v.bias", kv_heads * head_dim),
        attention_output_bias=reader.optional(f"blk.{layer}.attn_output.bias", width),
    )


def _convolution(reader: DrafterReader, layer: int, sublayer: str) -> Convolution | None:
    if not reader.has(f"blk.{layer}.attn_conv_base"):
        return None
    kernel_size, group, width = reader.count("conv_kernel_size"), reader.count("conv_group_size"), reader.hidden_size
    if width % group:
        raise reader.fault(f"a hidden size of {width} does not divide into groups of {group}")
    base = reader.tensor(f"blk.{layer}.{sublayer}_conv_base", 2, kernel_size, width)
    projection = reader.weight(layer, f"{sublayer}_conv_proj", 2 * kernel_size * width // group, width)
    return Convolution(base, projection, kernel_size, group)


def _selector(reader: DrafterReader, target: Target) -> Selector:
    rank = reader.count("selector_rank")
    return Selector(
        projection=reader.tensor("selector_hidden.weight", rank, reader.hidden_size),
        predecessors=reader.tensor("selector_predecessor.weight", target.vocab, rank),
        successors=reader.tensor("selector_successor.weight", target.vocab, rank),
        top_k=reader.count("selector_top_k"),
    )


def _markov(reader: DrafterReader, target: Target, output_vocab: int) -> Markov:
    if (rank := reader.header.tensors["markov_w1.weight"].shape[-1]) > MAX_RANK:
        raise reader.fault(f"its Markov head has the rank {rank}, above {MAX_RANK}")
    if (kind := reader.setting("dspark.markov_type", "vanilla")) != "vanilla":
        raise unsupported(f"a Markov head of the type {reprlib.repr(kind)}")
    previous = reader.tensor("markov_w1.weight", target.vocab, rank)
    return Markov(previous, reader.tensor("markov_w2.weight", output_vocab, rank), _confidence(reader, rank))


def _confidence(reader: DrafterReader, rank: int) -> Confidence | None:
    """The file concatenates the weights of both inputs. It may lack the previous token's weights, and the bias."""
    if not (fused := reader.header.tensors.get("conf_proj.weight")):
        return None
    inputs = reader.hidden_size if fused.size == reader.hidden_size else reader.hidden_size + rank
    reader.tensor(fused.name, *(1, inputs)[-len(fused.shape) :])  # llama-quantize drops the dimension of 1
    if fused.type not in (*FLOAT_TYPES, Type.Q8_0):
        raise reader.fault(f"tensor {fused.name} is {fused.type.name}, where floats belong")
    reader.optional("conf_proj.bias", 1)
    shapes = {"hidden_weight": (1, reader.hidden_size), "previous_weight": (1, rank), "bias": (1,)}
    return Confidence(**{part: Tensor(f"{PREFIX}conf_proj.{part}", shape, Type.F32) for part, shape in shapes.items()})
