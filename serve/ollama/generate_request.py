"""The request body of /api/generate."""

import re

from pydantic import Field, StrictInt

from luce.serve.chat.conversation import ToolChoice
from luce.serve.chat.fim import suffix_prompt
from luce.serve.chat.prompts import Prompt
from luce.serve.http.errors import unsupported
from luce.serve.http.fields import Items
from luce.serve.model import Model
from luce.serve.ollama.context import Turn, decode_context, messages_of
from luce.serve.ollama.fields import OllamaBody, refuse_images
from luce.serve.ollama.reply import GenerateWriter

# Some editors send this Go template in place of `raw`.
_BARE_PROMPT = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


class GenerateBody(OllamaBody):
    given: str = Field("", alias="prompt")
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: Items[StrictInt] = Field(default_factory=list)
    raw: bool = False
    images: Items[str] | None = None

    def refuse_unsupported(self) -> None:
        refuse_images(self.images, "images")
        if self.template and not _BARE_PROMPT.fullmatch(self.template):
            raise unsupported("template", "luce runs no Go templates; format the prompt yourself, and set `raw`")
        super().refuse_unsupported()

    def prompt(self, model: Model) -> Prompt:
        if not (self.given or self.suffix):
            self.only_load()
        if turns := self._turns():
            return model.chat_prompt(self.conversation(messages_of(turns), [], ToolChoice()))
        if self._is_raw:
            return model.raw_prompt(self.given, self.requested_format())
        return suffix_prompt(model, self.given, self.suffix, self.requested_format())

    def writer(self, model: Model) -> GenerateWriter:
        return GenerateWriter(model, self._turns())

    @property
    def _is_raw(self) -> bool:
        return self.raw or bool(self.template)

    def _turns(self) -> list[Turn]:
        """Returns the conversation, which is empty for a prompt that bypasses the chat template."""
        if self._is_raw or self.suffix:
            return []
        turns = decode_context(self.context)
        if self.system:
            turns = [("system", self.system), *(turn for turn in turns if turn[0] != "system")]
        return [*turns, ("user", self.given)]
