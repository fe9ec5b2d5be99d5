"""Gets llama.cpp's time to the first token of a prompt with an image, through llama_timer/mtmd_timer.cpp."""

from pathlib import Path

from pydantic import BaseModel

from luce.bench.llama_cpp import device_arguments, find_mtmd_timer, timer_output
from luce.conf.schema import Config
from luce.models.gguf.file import ModelFile
from luce.models.vision import image_processor
from luce.progress import notice


class PeerImageTimes(BaseModel):
    # llama.cpp scales an image by its own rules, so this may differ from luce's count.
    image_tokens: int
    # One for each repeat. The time to the first token includes the encoder's.
    encode_ms: list[float]
    first_token_ms: list[float]


def time_first_token(
    config: Config, model: Path, projector: Path, *, size: tuple[int, int], text_tokens: int, repeats: int
) -> PeerImageTimes:
    """The prompt is an image of this width and height, and then the text. One run before the repeats warms up."""
    timer = find_mtmd_timer(config)
    notice(f"Timing llama.cpp with {timer}.")
    max_tokens = image_processor(ModelFile(projector).header, ModelFile(model).header, config.images).max_tokens
    min_tokens = min(config.images.min_tokens or 1, max_tokens)
    counts = (*size, min_tokens, max_tokens, max(text_tokens, 1), repeats)
    output = timer_output([timer, model, *device_arguments(config), projector, *map(str, counts)])
    return PeerImageTimes.model_validate_json(output)
