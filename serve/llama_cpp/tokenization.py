"""The jobs behind /tokenize and /detokenize. They take llama.cpp's fields and vLLM's, and answer with both.

They run in a worker and return serialized JSON, so that a long list of tokens never holds up the event loop.
"""

from pydantic import AliasChoices, BaseModel, Field, StrictInt
from pydantic_core import to_json

from luce.models.text.tokenizer import Tokenizer
from luce.serve.http.errors import ApiError
from luce.serve.http.fields import Items
from luce.serve.http.preparation import WorkerModel, prompt_tokens
from luce.serve.http.transport import parse_body
from luce.serve.openai.chat_request import ChatBody


class TokenizeBody(BaseModel):
    content: str | Items[StrictInt | str] | None = None  # llama.cpp's
    prompt: str | None = None  # vLLM's, as is the next
    messages: object = None
    adds_bos: bool | None = Field(None, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False

    def tokens(self, tokenizer: Tokenizer) -> list[int]:
        """llama.cpp adds no BOS unless it is asked to, and vLLM adds one unless it is asked not to."""
        given = self.prompt if self.content is None else self.content
        if given is None:
            raise ApiError("content: it is missing; give `content`, `prompt` or `messages`", param="content")
        tokens: list[int] = []
        for part in [given] if isinstance(given, str) else given:
            if isinstance(part, str):
                tokens += tokenizer.encode(part, control=self.parse_special, as_prompt=True)
            else:
                tokens.append(part)
        adds_bos = self.content is None if self.adds_bos is None else self.adds_bos
        bos = tokenizer.encode_prompt("") if adds_bos else []
        return tokens if tokens[:1] == bos else bos + tokens


class DetokenizeBody(BaseModel):
    tokens: Items[StrictInt]


def tokenize(model: WorkerModel, *, data: bytes) -> bytes:
    model.context = None
    body = parse_body(data, TokenizeBody)
    tokens = prompt_tokens(model, data=data, schema=ChatBody) if body.messages else body.tokens(model.tokenizer)
    model.check_token_ids(tokens, "content")
    if body.with_pieces:
        pieces = [{"id": token, "piece": _piece(model.tokenizer, token)} for token in tokens]
        return to_json({"tokens": pieces, "count": len(tokens)})
    return to_json({"tokens": tokens, "count": len(tokens)})


def detokenize(model: WorkerModel, *, data: bytes) -> bytes:
    tokens = parse_body(data, DetokenizeBody).tokens
    model.check_token_ids(tokens, "tokens")
    text = model.tokenizer.decode(tokens, control=True)
    return to_json({"content": text, "prompt": text})


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    """A token that is not whole UTF-8 is given as its bytes."""
    piece = tokenizer.piece(token, control=True)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
