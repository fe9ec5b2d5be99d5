"""What a model's config holds."""

from dataclasses import dataclass, field


@dataclass
class SamplerConfig:
    """How a token is drawn. A temperature of 0 takes the likeliest; a top_k of 0 keeps all."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0


@dataclass
class ModelConfig:
    name: str = ""
    # A GGUF file, a checkpoint folder or a hub id, given in place of a config's name.
    source: str | None = None
    # Random weights in the configured shapes, for timing: the text that they give means nothing.
    synthetic: bool = False
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
