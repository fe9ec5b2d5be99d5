"""Settings of image input."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

ImageTokens = Annotated[int, Field(ge=1, le=4096)]


@dataclass
class ImagesConfig:
    # An image is scaled to at most this many tokens, which also sizes the vision encoder's scratch memory.
    # If unset, it is 1,024 for Qwen, 280 for Gemma 4, 17 tiles of 64 for SmolVLM, and 384 for DeepSeek V4.
    max_tokens: ImageTokens | None = None
    # Qwen enlarges a smaller image to this many tokens, or to 64 if it is unset, and DeepSeek V4 to about 84.
    # The other families always enlarge.
    min_tokens: ImageTokens | None = None
    # The device of the vision encoder, such as cuda:1 or cpu. If unset, it shares the model's.
    device: str | None = None
    # The encoder returns to the scheduler after about this long, so that other requests can decode.
    step_ms: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 20.0
