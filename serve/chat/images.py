"""Places a conversation's images in its prompt.

In a message's text an image is a marker, so every rewrite of the history keeps the images in their places.
The chat template then gets an image part for each marker and writes its placeholder, which becomes the image's tokens.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

from luce.engine.images.inputs import Image
from luce.errors import LuceError
from luce.models.text.tokenizer import Tokenizer
from luce.models.vision.processor import ImageProcessor
from luce.serve.chat.conversation import Call, Json, Message
from luce.serve.images.processed import ProcessedImage

# A marker starts with a lone surrogate, so no client's text can spell one.
_MARKER = re.compile("(\udbfe[0-9a-f]{64})")
_MOVED = "[The image is in the next message.]"


@dataclass(frozen=True)
class ImageRules:
    """How a chat template takes images. A template that knows no image parts gets the placeholder in the text."""

    placeholder: str
    as_parts: bool
    in_tool_results: bool


def marker_of(image: ProcessedImage) -> str:
    return f"\udbfe{image.digest.hex()}"


def is_marker(text: str) -> bool:
    return bool(_MARKER.fullmatch(text))


def markers_in(messages: Iterable[Message]) -> list[str]:
    return [marker for message in messages if message.role != "assistant" for marker in _MARKER.findall(message.text)]


def split_at_markers(text: str) -> list[str]:
    """The markers are at the odd indices."""
    return _MARKER.split(text)


def without_markers(text: str) -> str:
    return _MARKER.sub("", text)


def probe_image_rules(placeholder: str, render: Callable[[list[Message], ImageRules], str]) -> ImageRules:
    marker, call = "\udbfe" + 64 * "0", Call("call00001", "luce_probe", {})
    result = Message("tool", f"luce-text{marker}", call_id=call.id, name=call.name)

    def writes_placeholder(*messages: Message) -> bool:
        try:
            text = render(list(messages), ImageRules(placeholder, as_parts=True, in_tool_results=True))
        except LuceError:
            return False
        return text.count(placeholder) == 1 and "luce-text" in text

    if not writes_placeholder(Message("user", result.text)):
        return ImageRules(placeholder, as_parts=False, in_tool_results=True)
    in_results = writes_placeholder(Message("user", "A question"), Message("assistant", calls=[call]), result)
    return ImageRules(placeholder, as_parts=True, in_tool_results=in_results)


def with_images_in_user_turns(messages: Iterable[Message], *, from_tool_results: bool) -> Iterator[Message]:
    """Qwen's template rejects an image in a system message, and Gemma's drops one from a tool result."""
    for role, group in groupby(messages, lambda message: message.role):
        if role != "system" and not (role == "tool" and from_tool_results):
            yield from group
            continue
        moved = []
        for message in group:  # nothing may come between the results of parallel calls
            if markers := markers_in([message]):
                origin = f"the result of {message.name or 'a tool'}" if role == "tool" else "the system message"
                moved.append(f"From {origin}:\n{''.join(markers)}")
            yield replace(message, text=_MARKER.sub(_MOVED, message.text))
        if moved:
            yield Message("user", "\n".join(moved))


def content_with_images(content: str | list[Json], rules: ImageRules) -> str | list[Json]:
    """Takes the content of a message that is not the assistant's, after its control tokens have been escaped."""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    pieces = split_at_markers(text)
    if len(pieces) == 1:
        return content
    if not rules.as_parts:
        text = rules.placeholder.join(pieces[::2])
        return text if isinstance(content, str) else [{"type": "text", "text": text}]
    return [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]


class PlaceholderExpander:
    """Turns each placeholder into its image's tokens.

    Those start and end with a special token, so they are the same as if the whole prompt had been tokenized with them.
    """

    def __init__(self, processor: ImageProcessor, tokenizer: Tokenizer) -> None:
        self._placeholder = tokenizer.encode(processor.placeholder)
        self._row_text, self._row_token = processor.row_token, tokenizer.special_token(processor.row_token)
        self._encode = lru_cache(maxsize=16)(tokenizer.encode)  # an agent's screenshots all have one layout

    def starts(self, tokens: Sequence[int]) -> list[int]:
        placeholder = self._placeholder
        candidates = (start for start, token in enumerate(tokens) if token == placeholder[0])
        return [start for start in candidates if list(tokens[start : start + len(placeholder)]) == placeholder]

    def expand(self, tokens: list[int], images: Sequence[ProcessedImage]) -> tuple[list[int], tuple[Image, ...]]:
        """Returns the prompt, and the encoder's inputs: one for each tile of each image."""
        if self._row_token is None:
            raise LuceError(f"the model's vocabulary lacks {self._row_text}; give the projector of this model")
        starts = self.starts(tokens)
        if len(starts) != len(images):
            cause = f"the model's chat template wrote {len(starts)} placeholders for {len(images)} images"
            raise LuceError(f"{cause}; set model.chat_template to a template for this model")
        expanded, inputs, done = list[int](), [], 0
        for start, image in zip(starts, images, strict=True):
            expanded += tokens[done:start]
            position, done = len(expanded), start + len(self._placeholder)
            layout = image.processor.layout(*image.size, position)
            expanded += self._encode(layout.text)
            for tile, digest, pixels in zip(layout.tiles, image.digests, image.pixels, strict=True):
                inputs.append(Image(expanded.index(self._row_token, position), tile.tokens, digest, tile.grid, pixels))
                position = inputs[-1].end
        return expanded + tokens[done:], tuple(inputs)
