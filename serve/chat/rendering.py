"""Renders a history through the chat template, and supplies the calls and text that the template misplaces or omits."""

import re
import uuid
from dataclasses import replace

from luce.models.text.chat import ChatTemplate, map_strings
from luce.models.text.special_tokens import any_of
from luce.models.text.tokenizer import Tokenizer
from luce.serve.chat.capabilities import TemplateCapabilities
from luce.serve.chat.conversation import Call, Json, Message
from luce.serve.chat.images import ImageRules, content_with_images, probe_image_rules
from luce.serve.chat.message_objects import message_objects

_MARKERS = re.compile("luce[0-9a-f]{32}")


class HistoryRenderer:
    """Only the template and the call format can write a control token. Its spelling in a message is escaped."""

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, capabilities: TemplateCapabilities, placeholder: str = ""
    ) -> None:
        """`placeholder` is the text that the template writes for an image, if the model reads images."""
        self._template, self._tokenizer, self._capabilities = template, tokenizer, capabilities
        turn_ends = {tokenizer.decode([token], control=True) for token in tokenizer.stop_tokens}
        if capabilities.reasoning_format.messages:  # in a history, Harmony's final message ends like any other
            turn_ends.add(capabilities.reasoning_format.closer)
        self._turn_end = any_of(filter(None, turn_ends))
        self.image_rules: ImageRules | None = None
        if placeholder:
            self.image_rules = probe_image_rules(placeholder, lambda turns, rules: self._render(turns, {}, rules))

    def text_of(self, messages: list[Message], variables: Json) -> str:
        """The text beside a call is rendered where the model wrote it, before the calls, if the template would not.

        A unique marker in the first call's name shows the place.
        """
        call_format = self._capabilities.call_format
        if not (self._capabilities.misplaces_text and call_format):
            return self._render(messages, variables, self.image_rules)
        texts, marked = {}, []
        for message in messages:
            if message.calls and message.text:
                texts[marker := f"luce{uuid.uuid4().hex}"] = self._tokenizer.escape(message.text)
                first, *others = message.calls
                message = replace(message, text="", calls=[replace(first, name=marker + first.name), *others])
            marked.append(message)
        rendered, pieces, done = self._render(marked, variables, self.image_rules), list[str](), 0
        for marker, text in texts.items():
            if (start := rendered.rfind(call_format.opener, done, max(rendered.find(marker, done), 0))) >= 0:
                pieces += (rendered[done:start], text)
                done = start
        # Gemma's template repeats a call's name in its result.
        return _MARKERS.sub(lambda found: "" if found[0] in texts else found[0], "".join(pieces) + rendered[done:])

    def text_after(self, reply: Message, before: list[Message], after: list[Message], variables: Json) -> str | None:
        """Returns the text from the token that ends the reply on, or None if no such token follows the reply.

        A placeholder with a unique marker is rendered in the reply's place.
        Some templates render a tool result only beside its call, so the placeholder keeps the reply's calls.
        """
        marker, call_format = uuid.uuid4().hex, self._capabilities.call_format
        calls = [replace(call, arguments={"marker": marker}) for call in reply.calls]
        text = self.text_of([*before, Message("assistant", "" if calls else marker, calls=calls), *after], variables)
        _, found, rest = text.rpartition(marker)
        if calls and call_format and call_format.closer:
            rest = rest.partition(call_format.closer)[2]
        elif calls and (turn_end := self._turn_end.search(rest)):
            rest = rest[turn_end.start() :]
        rest = rest.lstrip("\n")
        return rest if found and self._turn_end.match(rest) else None

    def _render(self, messages: list[Message], variables: Json, image_rules: ImageRules | None) -> str:
        capabilities, escape = self._capabilities, self._tokenizer.escape
        call_format, tools = capabilities.call_format, variables.get(capabilities.tools_variable)
        objects = message_objects(messages, call_format, capabilities.message_style, tools)
        objects, variables = map_strings([objects, variables], escape)
        for fields in objects:
            if image_rules and fields["role"] != "assistant":
                fields["content"] = content_with_images(fields["content"], image_rules)
        if capabilities.calls_in_content and call_format and call_format.write:
            answers = (message for message in messages if message.calls)
            for message, fields in zip(answers, [each for each in objects if "tool_calls" in each], strict=True):
                del fields["tool_calls"]
                calls = [Call(call.id, *map_strings([call.name, call.arguments], escape)) for call in message.calls]
                fields["content"] = "\n".join(filter(None, (fields["content"], call_format.write(calls))))
        return self._template.render(objects, **variables)
