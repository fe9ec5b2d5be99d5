"""Detokenizes a reply for the parser, which must see the tags that are control tokens and tell them from text."""

import re

from luce.models.text.tokenizer import ESCAPE_MARKER, Tokenizer
from luce.serve.chat.prompts import Prompt


class ReplyDetokenizer:
    """A model that writes about its own format spells control tags in ordinary tokens.

    Such a spelling gets ESCAPE_MARKER before its last character, which needs no lookahead. The cursor removes it again.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, *, shows_control_tokens: bool) -> None:
        self._decoder, self._tag_tokens = tokenizer.decoder(control=shows_control_tokens), prompt.tag_tokens
        self._strips_space = prompt.has_dummy_prefix
        tags = prompt.control_tags
        self._spelled_tag = re.compile("|".join(map(re.escape, tags))) if tags else None
        self._tail, self._tail_length = "", max(map(len, tags), default=0)

    def push(self, token: int) -> str:
        if tag := self._tag_tokens.get(token):
            self._tail, self._strips_space = "", False
            return self._decoder.flush() + tag
        text = self._decoder.push(token)
        if text and self._strips_space:
            text, self._strips_space = text.removeprefix(" "), False
        if not self._spelled_tag:
            return text
        escaped = self._spelled_tag.sub(lambda tag: tag[0][:-1] + ESCAPE_MARKER + tag[0][-1], self._tail + text)
        text, self._tail = escaped[len(self._tail) :], escaped[-self._tail_length :]
        return text

    def flush(self) -> str:
        return self._decoder.flush()
