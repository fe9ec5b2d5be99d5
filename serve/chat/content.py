"""Reads a request's content parts, and handles the parts and tools that the model cannot use."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from pydantic import BaseModel

from luce.progress import notice
from luce.serve.chat.conversation import Json, Tool
from luce.serve.chat.images import is_marker
from luce.serve.http.errors import unsupported
from luce.serve.images.sources import ImageSource

_IMAGES = frozenset({"image", "image_url", "input_image"})
# These types of content part are not text.
MEDIA = _IMAGES | {"input_audio", "audio_url", "video_url", "input_video_reference", "file", "input_file"}


class ContentPart(BaseModel):
    type: str = "text"
    # Once an image has been loaded, this is its marker, or a note that says why it is left out.
    text: str | None = None
    refusal: str | None = None
    # Chat Completions has an object here, and Responses a string. A malformed one must not fail an old message.
    image_url: object = None
    detail: object = None

    @property
    def is_media(self) -> bool:
        return self.type in MEDIA or self.is_image

    @property
    def is_image(self) -> bool:
        """vLLM also takes an `image_url` without a type."""
        return self.type in _IMAGES or (self.image_url is not None and "type" not in self.model_fields_set)

    def image_source(self) -> ImageSource:
        fields = self.image_url if isinstance(self.image_url, dict) else {"url": self.image_url}
        url, detail = fields.get("url"), fields.get("detail", self.detail)
        return ImageSource(url if isinstance(url, str) else "", is_low_detail=detail == "low")

    def nested_parts(self) -> Iterator[tuple[str, Sequence["ContentPart"]]]:
        """Yields each list of parts that this part holds, with its field's name."""
        return iter(())

    def as_text(self) -> str:
        """A part that is neither text nor an image becomes a note.

        Clients resend the history in every turn, so rejecting such a part would end the conversation for good.
        """
        if (text := self.text if self.text is not None else self.refusal) is not None:
            return text
        log_once("A part of type {} was left out of a prompt: the model cannot read it.", self.type)
        return f"[{self.type} left out: this model cannot read it]"


def text_of(content: str | Sequence[ContentPart] | None, separator: str = "\n") -> str:
    """An image has no separator around it, as in the chat templates that models are trained with."""
    if isinstance(content, str):
        return content
    pieces: list[str] = []
    for text in (part.as_text() for part in content or ()):
        pieces += [separator, text] if pieces and not (is_marker(pieces[-1]) or is_marker(text)) else [text]
    return "".join(pieces)


def refuse_media(
    content: str | Sequence[ContentPart] | None, param: str, why_text_only: str | None = "the model reads only text"
) -> None:
    """Rejects media in the user's newest message, which the user can still withdraw.

    `why_text_only` is None for a model that reads images.
    """
    for index, part in enumerate(content if isinstance(content, list) else ()):
        why = why_text_only if part.is_image else f"luce reads only text and images; leave the {part.type} out"
        if part.is_media and why:
            raise unsupported(f"{param}[{index}].type", why)


def tool_of(name: str, description: str | None, parameters: Json | None, *, strict: bool | None) -> Tool:
    return Tool(name, description or "", parameters or {"type": "object", "properties": {}}, bool(strict))


def skip_tool(kind: str) -> None:
    log_once("A tool of type {} was left out: luce runs no hosted tools, and needs each tool's schema.", kind)


def log_once(sentence: str, quoted: str) -> None:
    """Logs a sentence that quotes a client's text, unless the same sentence was logged recently."""
    _log(sentence.format(repr(quoted[:80])))


_log = lru_cache(maxsize=1024)(notice)
