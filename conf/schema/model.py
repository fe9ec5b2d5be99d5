"""Settings of a model: where its weights are, its shapes, and its defaults for sampling and reasoning."""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from luce.conf.schema.hardware import DeviceName, Fraction

Temperature = Annotated[float, Field(ge=0, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]


@dataclass
class SamplerConfig:
    """These are the default sampling parameters. A temperature of 0 is greedy, and a top_k of 0 turns top-k off."""

    temperature: Temperature = 1.0
    top_k: NonNegativeInt = 0
    top_p: Fraction = 1.0
    min_p: Fraction = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0


@dataclass
class SamplerChanges:
    """Each parameter that is set here replaces that of a SamplerConfig."""

    temperature: Temperature | None = None
    top_k: NonNegativeInt | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None

    @property
    def values(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass
class EffortConfig:
    """These are the max reasoning tokens at each effort that a request can name."""

    minimal: NonNegativeInt = 1024
    low: NonNegativeInt = 4096
    medium: NonNegativeInt = 16384
    high: NonNegativeInt = 32768
    xhigh: NonNegativeInt = 57344
    max: NonNegativeInt = 81920


@dataclass
class ThinkingConfig:
    """These settings apply to a model whose chat template supports reasoning."""

    # The mode of a request that sets none. Without reasoning, an agent tends to announce an action and then stop.
    default: Literal["always", "with_tools", "never"] = "with_tools"
    effort: EffortConfig = field(default_factory=EffortConfig)
    # The part of a reply's max tokens that reasoning must leave for the answer. At most half is reserved.
    reserve: NonNegativeInt = 4096
    # This text is appended to the reasoning when its budget runs out, so that the model does not reason in its answer.
    wrap_up: str = "I have no time to think further, so I will answer now from what I have worked out."


@dataclass
class DecoderShapes:
    """Models and drafters both have these dimensions."""

    layers: int = 0
    hidden_size: int = 0
    ffn: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    vocab: int = 0
    context: int = 0
    eps: float = 1e-6
    rope_base: float = 10000.0


@dataclass
class ShapesConfig(DecoderShapes):
    """These suffice to list a model's tensors without its file. A file's own header always wins."""

    # The GGUF architecture, such as llama or qwen35.
    family: str = ""
    # Whether the LM head is tied to the embedding table.
    tied: bool = False
    # The dimensions of a head that RoPE rotates. If unset, it rotates all of them.
    rope_dims: int | None = None
    # If this is n > 1, only every nth layer is attention. The others are Gated DeltaNet, with the shapes below.
    attention_interval: int = 1
    key_heads: int = 0
    value_heads: int = 0
    ssm_head_dim: int = 0
    conv_kernel: int = 4
    # Whether the file has an MTP block after its layers.
    mtp: bool = False
    # Any other GGUF keys of the family, nested at their dots. They override the fields above.
    # A list is repeated to cover all layers, and then the MTP block.
    metadata: dict[str, Any] = field(default_factory=dict)
    # For Qwen3.5's M-RoPE: how many pairs take time, height and width. If empty, the pairs are dealt evenly.
    rope_sections: list[int] = field(default_factory=list)


@dataclass
class VisionConfig:
    """This locates the model's projector, and lists its tensors without its file. A file's own header always wins."""

    # The projector's type, such as qwen3vl_merger. It is empty for a model that reads no images.
    family: str = ""
    # The file in the model's hub repository. If unset, the repository is searched.
    file: str | None = None
    layers: int = 0
    hidden_size: int = 0
    ffn: int = 0
    heads: int = 0
    patch_size: int = 16
    # The side, in pixels, of the image that the position embeddings were learned for.
    image_size: int = 224
    eps: float = 1e-6
    # Any other GGUF keys of the family, without `clip.vision.`, nested at their dots.
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class HubConfig:
    """This locates the weights on the Hugging Face hub."""

    repo: str | None = None
    # A GGUF file, or the first of its shards, where {quant} stands for `model.quant`. If unset, the repository is
    # searched for a file named after `model.quant`, and then for a safetensors checkpoint to import.
    # The same search finds a quant whose file is not where {quant} suggests, such as one that is split into shards.
    file: str | None = None
    revision: str | None = None


@dataclass
class ModelConfig:
    name: str = ""
    # A GGUF file, a checkpoint folder or a hub id, given in place of a config's name.
    source: str | None = None
    # Uses random weights in the configured shapes, for timing. The generated text is meaningless.
    synthetic: bool = False
    # Any quantization that the model's repository has, such as Q4_K_M, UD-Q4_K_XL or BF16.
    # If unset, a checkpoint is imported as Q8_0, and the Q4_K_M file is taken from a GGUF repository.
    quant: str | None = None
    # Where a published file differs from llama.cpp's mix of types: quantization -> tensor role -> type.
    # In place of one type, runs of types by layer may be given, such as "Q6_K*2 Q4_K".
    quant_overrides: dict[str, dict[str, str]] = field(default_factory=dict)
    # The default of `draft=`.
    draft: str = "none"
    # The default of `pflash.scorer`.
    scorer: str = "qwen3-0.6b"
    shapes: ShapesConfig = field(default_factory=ShapesConfig)
    hub: HubConfig = field(default_factory=HubConfig)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    thinking: ThinkingConfig = field(default_factory=ThinkingConfig)
    # A chat reply without reasoning uses these in place of `sampler`'s values.
    # A user who sets a parameter in `sampler` alone sets it for both modes.
    non_thinking_sampler: SamplerChanges = field(default_factory=SamplerChanges)
    # A Jinja file, or a tokenizer_config.json, whose chat template is used in place of the model's own.
    chat_template: str | None = None
    # The vision encoder and projector: a GGUF file, a checkpoint folder or a hub file. If unset, it is found beside the
    # model. `none` turns images off, and `synthetic` gives random weights in the shapes of `vision`.
    projector: str | None = None
    vision: VisionConfig = field(default_factory=VisionConfig)
    # The default of `experts.device`, where a discrete GPU offloads experts.
    expert_device: DeviceName | None = None
