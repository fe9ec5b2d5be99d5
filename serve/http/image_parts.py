"""Loads the images among a request's content parts, in any dialect."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from luce.serve.chat.content import ContentPart, log_once, refuse_media
from luce.serve.chat.images import marker_of
from luce.serve.images.loading import RequestedImage
from luce.serve.images.processed import ProcessedImage
from luce.serve.model import Model


class Content(NamedTuple):
    """The content of one message or tool result. `param` is its field in the request."""

    parts: object
    param: str
    role: str
    # Whether this is the user's newest message. Only there does a part that cannot be read fail the request.
    is_question: bool = False


def question_index(roles: Sequence[str]) -> int | None:
    """Agents send the images that a tool returned in a user message, which is not a question that can be withdrawn."""
    last = len(roles) - 1
    return last if roles[last] == "user" and roles[last - 1] != "tool" else None


def attach_images(model: Model, contents: Iterable[Content]) -> dict[str, ProcessedImage]:
    """Gives each image part its text, and returns the images by their markers.

    Clients resend the history in every turn, so an older image that cannot be read becomes a note.
    """
    parts, requested, images = list[ContentPart](), [], {}
    for content in contents:
        if not isinstance(content.parts, list):
            continue
        if content.is_question:
            refuse_media(content.parts, content.param, model.why_text_only)
        for part, param in _image_parts(content.parts, content.param):
            if content.role == "assistant":
                _leave_out(part, "a reply cannot hold an image")
            else:
                parts.append(part)
                requested.append(RequestedImage(part.image_source(), param, is_required=content.is_question))
    for part, loaded in zip(parts, model.load_images(requested) if requested else (), strict=True):
        if isinstance(loaded, str):
            _leave_out(part, loaded)
        else:
            part.text = marker_of(loaded)
            images[part.text] = loaded
    return images


def _image_parts(parts: Sequence[ContentPart], param: str) -> Iterator[tuple[ContentPart, str]]:
    for index, part in enumerate(parts):
        if part.is_image:
            yield part, f"{param}[{index}]"
        for name, nested in part.nested_parts():
            yield from _image_parts(nested, f"{param}[{index}].{name}")


def _leave_out(part: ContentPart, why: str) -> None:
    cause = why.partition("; ")[0]  # the remedy after it is not for the model
    log_once("An image was left out of a prompt: {}.", cause)
    part.text = f"[image left out: {cause}]"
