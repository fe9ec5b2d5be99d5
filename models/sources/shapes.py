"""Makes the header that a file of given shapes would have, so that a model builds without its file."""

from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

from gguf import GGMLQuantizationType

from luce.conf.export import dotted
from luce.conf.schema.model import DecoderShapes, ShapesConfig
from luce.models.families import family_of
from luce.models.gguf.header import Header
from luce.models.modeling.reader import ModelReader
from luce.models.tensor import Tensor


class ShapeTracer(ModelReader):
    """Makes up every tensor that a family asks for, so that the family's forward pass is also its tensor table."""

    def __init__(self, header: Header, limits: Mapping[str, int], *, tied: bool) -> None:
        super().__init__(header, limits)
        self.tied = tied

    def has(self, name: str, *, usually: bool = False) -> bool:
        return not self.tied if name == "output.weight" else usually

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.used_tensors.setdefault(name, Tensor(name, shape, GGMLQuantizationType.F32))

    def integers(self, name: str, *shape: int) -> Tensor:
        return self.used_tensors.setdefault(name, Tensor(name, shape, GGMLQuantizationType.I32))


def float_header(shapes: ShapesConfig) -> Header:
    """Every weight is F32; `quant_mix` gives the matrices their types."""
    family = family_of(shapes.family)
    metadata = {f"{shapes.family}.{key}": value for key, value in _settings(shapes).items()}
    tracer = ShapeTracer(Header(shapes.family, metadata, {}), family.limits, tied=shapes.tied)
    family(tracer)
    return Header(shapes.family, metadata, tracer.used_tensors)


def decoder_settings(shapes: DecoderShapes) -> dict[str, Any]:
    """Returns the shapes under GGUF's keys, without the architecture's prefix."""
    return {
        "block_count": shapes.layers,
        "context_length": shapes.context,
        "embedding_length": shapes.hidden_size,
        "feed_forward_length": shapes.ffn,
        "vocab_size": shapes.vocab,
        "attention.head_count": shapes.heads,
        "attention.head_count_kv": shapes.kv_heads,
        "attention.key_length": shapes.head_dim,
        "attention.value_length": shapes.head_dim,
        "attention.layer_norm_rms_epsilon": float(shapes.eps),
        "rope.freq_base": float(shapes.rope_base),
    }


def _settings(shapes: ShapesConfig) -> dict[str, Any]:
    settings = decoder_settings(shapes) | {"rope.dimension_count": shapes.rope_dims or shapes.head_dim}
    if shapes.value_heads:
        settings |= {
            "full_attention_interval": shapes.attention_interval,
            "ssm.conv_kernel": shapes.conv_kernel,
            "ssm.state_size": shapes.ssm_head_dim,
            "ssm.group_count": shapes.key_heads,
            "ssm.time_step_rank": shapes.value_heads,
            "ssm.inner_size": shapes.value_heads * shapes.ssm_head_dim,
        }
    if shapes.rope_sections:
        settings["rope.dimension_sections"] = [*shapes.rope_sections, 0]
    if shapes.mtp:
        settings |= {"block_count": shapes.layers + 1, "nextn_predict_layers": 1}
    if not shapes.ffn:
        del settings["feed_forward_length"]
    given = {key: value for key, value in dotted(shapes.metadata).items() if value not in (None, {})}
    for key, value in given.items():
        settings[key] = list(islice(cycle(value), settings["block_count"])) if isinstance(value, list) else value
    return settings | dict(family_of(shapes.family).file_settings(settings | given))
