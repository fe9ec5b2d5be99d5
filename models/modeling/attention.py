"""The parts of an attention sublayer that families share."""

from dataclasses import dataclass
from math import ceil, floor, log, pi

from luce.models.graph import Value
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, inconsistent, unsupported
from luce.models.ops.attention import Rope, RopeConfig, Yarn
from luce.models.tensor import Tensor

# The `applied_settings` of a family that calls `read_yarn`.
YARN_SETTINGS = ("rope.scaling.type", "rope.scaling.factor")


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    rope_base: float
    rope_dims: int
    window: int | None

    @property
    def q_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_dim


def attention_shape(layer: LayerReader, *, sliding: bool = False, has_rope: bool = True) -> AttentionShape:
    """A layer with a sliding window may have a head size and a RoPE of its own, under keys that end in `_swa`."""
    model = layer.model

    def count(key: str, default: int) -> int:
        usual = model.count(key, default=default)
        return model.count(f"{key}_swa", default=usual) if sliding else usual

    heads = layer.count("attention.head_count")
    kv_heads = layer.count("attention.head_count_kv", default=heads)
    head_dim = count("attention.key_length", model.hidden_size // heads)
    rope_dims = count("rope.dimension_count", head_dim) if has_rope else 0
    rope_base = model.real("rope.freq_base", minimum=1.0, maximum=1e12, default=1e4)
    if sliding:
        rope_base = model.real("rope.freq_base_swa", minimum=1.0, maximum=1e12, default=rope_base)
    if heads % kv_heads:
        raise inconsistent(f"{heads} query heads cannot share {kv_heads} key heads")
    if count("attention.value_length", head_dim) != head_dim:
        raise inconsistent("its key heads and value heads differ in size")
    if rope_dims % 2 or rope_dims > head_dim:
        raise inconsistent(f"RoPE cannot rotate {rope_dims} dimensions of a head of {head_dim}")
    window = model.count("attention.sliding_window") if sliding else None
    return AttentionShape(heads, kv_heads, head_dim, rope_base, rope_dims, window)


def is_sliding(layer: LayerReader, usual_period: int) -> bool:
    """The file's pattern either lists the sliding layers, or is a period that ends with the one global layer."""
    model, key = layer.model, "attention.sliding_window_pattern"
    if not model.count("attention.sliding_window", default=0, minimum=0):
        return False
    if isinstance(model.setting(key, usual_period), list):
        return bool(model.setting(key, layer=layer.index))
    return (layer.index + 1) % model.count(key, default=usual_period) != 0


def project_qkv(
    layer: LayerReader, x: Value, shape: AttentionShape, *, bias: bool = False, usually_merged: bool = False
) -> list[Value]:
    outputs = {"attn_q": shape.q_size, "attn_k": shape.kv_size, "attn_v": shape.kv_size}
    return layer.linears(x, outputs, merged="attn_qkv", usually_merged=usually_merged, bias=bias)


def apply_rope(
    q: Value,
    k: Value,
    shape: AttentionShape,
    *,
    interleaved: bool = False,
    yarn: Yarn | None = None,
    frequency_factors: Tensor | None = None,
    sections: tuple[int, int, int] | None = None,
) -> tuple[Value, Value]:
    config = RopeConfig(shape.rope_base, shape.rope_dims, interleaved, yarn or Yarn(), sections)
    return Rope(q, shape.head_dim, config, frequency_factors), Rope(k, shape.head_dim, config, frequency_factors)


def read_yarn(
    model: ModelReader, shape: AttentionShape, *, truncate: bool = True, reads_magnitude: bool = True
) -> Yarn | None:
    """Reads YaRN as transformers computes it.

    `truncate` says whether the ramp starts and ends at whole pairs, unless the file says so itself.
    Without `reads_magnitude`, the magnitude follows from the factor even if the file has one.
    """
    has_factor = model.setting("rope.scaling.factor", 1) not in (0, 1)
    kind = model.setting("rope.scaling.type", "linear" if has_factor else "none")
    if kind == "none":
        return None
    if kind != "yarn" or shape.rope_base == 1:
        raise unsupported("a RoPE scaling other than YaRN")
    factor = model.real("rope.scaling.factor", minimum=1.0, maximum=1e6)
    original_context = model.count("rope.scaling.original_context_length")

    def correction_dim(key: str, default: float) -> float:
        """Finds the pair that makes this many rotations over the original context."""
        rotations = model.real(f"rope.scaling.{key}", minimum=1e-3, maximum=1e6, default=default)
        return shape.rope_dims * log(original_context / (2 * pi * rotations)) / (2 * log(shape.rope_base))

    first, last = correction_dim("yarn_beta_fast", 32.0), correction_dim("yarn_beta_slow", 1.0)
    if model.setting("rope.scaling.yarn_truncate", truncate):
        first, last = floor(first), ceil(last)
    first, last = min(max(0, first), shape.rope_dims), min(shape.rope_dims - 1, last)
    magnitude = 1 + 0.1 * log(factor)
    if reads_magnitude:
        magnitude = model.real("rope.scaling.yarn_attn_factor", minimum=1e-3, maximum=1e3, default=magnitude)
    return Yarn(factor, first, last if last > first else first + 1, magnitude)


def read_rope_scaling(model: ModelReader, shape: AttentionShape) -> Yarn | None:
    """Reads YaRN or linear scaling, which is YaRN with its ramp before the first pair."""
    if model.setting("rope.scaling.type", "linear") != "linear":
        return read_yarn(model, shape)
    factor = model.real("rope.scaling.factor", minimum=0.0, maximum=1e6, default=1.0)
    return None if factor in (0, 1) else Yarn(factor, first=-1, last=0)
