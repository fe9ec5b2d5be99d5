"""The replies that are a sequence of messages, each with a header that says what it is. gpt-oss's Harmony is one:

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>

Muse Glimmer's headers have only a recipient:

     to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.<|eot|>

The prompt ends with the first message's `<|start|>assistant`.
"""

import re
from dataclasses import dataclass

from luce.serve.parsing.cursor import Cursor, Parse

START, MESSAGE, CHANNEL, CONSTRAIN = "<|start|>", "<|message|>", "<|channel|>", "<|constrain|>"
NEXT_MESSAGE = f"{START}assistant"
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_FIELDS = re.compile(r"(?:\s*(?:<\|(?:start|channel|constrain)\|>\w*|to=[^\s<]+))*\s*")


@dataclass(frozen=True)
class MessageFormat:
    # A header that contains this starts a message of reasoning.
    reasoning_field: str
    answer_header: str
    # The header of text that a call may follow.
    preamble_header: str


def parse_header(cursor: Cursor, message_end: str) -> Parse[tuple[str, str]]:
    """Returns the header at the cursor without its MESSAGE, and any text that ran into a header that lacks MESSAGE.

    A message with no header has an empty one.
    """
    yield from cursor.skip_space()
    if not (yield from cursor.peek(START, CHANNEL, CONSTRAIN, MESSAGE, "to=")):
        return "", ""
    pieces: list[str] = []
    yield from cursor.until((MESSAGE, message_end), pieces.append)
    header = "".join(pieces)
    if (yield from cursor.take(MESSAGE)):
        return header, ""
    text = _HEADER_FIELDS.sub("", header, count=1)
    return header.removesuffix(text), text


def recipient_of(header: str) -> str:
    return found[1] if (found := _RECIPIENT.search(header)) else ""
