"""The `context` of /api/generate: an opaque list of integers, with which a client continues a conversation.

Ollama puts token ids there. luce puts the UTF-8 bytes of the messages, after a version number.
The chat template then renders the whole conversation, and a context also works with another model.
"""

from collections.abc import Sequence
from typing import Literal

from pydantic import TypeAdapter

from luce.serve.chat.conversation import Message
from luce.serve.http.errors import ApiError

_VERSION = 1
Turn = tuple[Literal["system", "user", "assistant"], str]
_TURNS = TypeAdapter(list[Turn])


def encode_context(turns: Sequence[Turn]) -> list[int]:
    return [_VERSION, *_TURNS.dump_json(list(turns))]


def decode_context(context: Sequence[int]) -> list[Turn]:
    if not context:
        return []
    try:
        if context[0] != _VERSION:
            raise ValueError
        return _TURNS.validate_json(bytes(context[1:]))
    except ValueError:
        message = "context: this is not the `context` of one of luce's replies; leave it out, or use /api/chat"
        raise ApiError(message, param="context") from None


def messages_of(turns: Sequence[Turn]) -> list[Message]:
    return [Message(role, text) for role, text in turns]
