"""The request body of /api/generate."""

import re

from pydantic import Field, StrictInt

from luce.serve.chat.content import ContentPart, text_of
from luce.serve.chat.conversation import Message, ToolChoice
from luce.serve.chat.fim import suffix_prompt
from luce.serve.chat.prompts import Prompt
from luce.serve.http.errors import unsupported
from luce.serve.http.fields import Items
from luce.serve.http.image_parts import Content, attach_images
from luce.serve.model import Model
from luce.serve.ollama.context import Turn, decode_context, messages_of
from luce.serve.ollama.fields import OllamaBody, image_parts, refuse_images
from luce.serve.ollama.reply import GenerateWriter

# Some editors send this Go template in place of `raw`.
_BARE_PROMPT = re.compile(r"\{\{-? *\.Prompt *-?\}\}")
_NOT_IN_CONTEXT = "[image left out: `context` holds no images]\n"


class GenerateBody(OllamaBody):
    given: str = Field("", alias="prompt")
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: Items[StrictInt] = Field(default_factory=list)
    raw: bool = False
    images: Items[str] | None = None

    def refuse_unsupported(self) -> None:
        if self.images and (self._is_raw or self.suffix):
            raise unsupported("images", "only the chat template can place an image; leave out `raw` and `suffix`")
        if self.template and not _BARE_PROMPT.fullmatch(self.template):
            raise unsupported("template", "luce runs no Go templates; format the prompt yourself, and set `raw`")
        super().refuse_unsupported()

    def prompt(self, model: Model) -> Prompt:
        if not (self.given or self.suffix or self.images):
            self.only_load()
        if turns := self._turns():
            refuse_images(self.images, "images", model)
            parts = image_parts(self.images)
            images = attach_images(model, [Content(parts, "images", "user", is_question=True)])
            messages = [*messages_of(turns[:-1]), Message("user", text_of([*parts, ContentPart(text=self.given)]))]
            return model.chat_prompt(self.conversation(messages, [], ToolChoice(), images=images))
        if self._is_raw:
            return model.raw_prompt(self.given, self.requested_format())
        return suffix_prompt(model, self.given, self.suffix, self.requested_format())

    def writer(self, model: Model) -> GenerateWriter:
        return GenerateWriter(model, self._turns())

    @property
    def _is_raw(self) -> bool:
        return self.raw or bool(self.template)

    def _turns(self) -> list[Turn]:
        """Returns the conversation as `context` holds it. It is empty for a prompt that bypasses the chat template."""
        if self._is_raw or self.suffix:
            return []
        turns = decode_context(self.context)
        if self.system:
            turns = [("system", self.system), *(turn for turn in turns if turn[0] != "system")]
        return [*turns, ("user", _NOT_IN_CONTEXT * len(self.images or []) + self.given)]
