"""The jobs that turn a request's body into a prompt. They run in a worker process, because their input is untrusted.

What a job returns is pickled. So a prompt, its options and its writer hold plain data, and never the model.
"""

import pickle
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher
from PIL import Image

from luce.conf.schema import Config
from luce.models.gguf.header import Header
from luce.models.text.tokenizer import Tokenizer
from luce.models.vision.processor import ImageProcessor
from luce.serve.chat.capabilities import TemplateCapabilities
from luce.serve.chat.compression import prompt_with_texts
from luce.serve.chat.conversation import Conversation
from luce.serve.chat.grammars import SCHEMA_STAGE
from luce.serve.chat.prompts import Prompt
from luce.serve.chat.replay import Replay, ReplayCache
from luce.serve.http.dialect import DialectBody, Writer
from luce.serve.http.errors import ApiError, ContextOverflow
from luce.serve.http.transport import parse_body
from luce.serve.images.cache import ServerImages
from luce.serve.model import Model, Options, image_token_texts
from luce.serve.workers.templates import TEMPLATE_ACTIVITY
from luce.serve.workers.worker import ask_server, stage

# A longer text is first counted in slices of this size, so that an overflow is found without tokenizing all of it.
_SLICE_CHARACTERS = 2**16
# Real text averages fewer characters for each token, so a prompt that fits is seldom tokenized twice.
_CHARACTERS_PER_TOKEN = 6
# The server unpickles the parts of a request that its reply needs, and no stream advances meanwhile.
_MAX_KEPT_MIB = 4
_TEMPLATE_STAGE = (TEMPLATE_ACTIVITY, "shorten the conversation, or set model.chat_template")


@dataclass(frozen=True)
class PreparedRequest:
    # An overflow is returned and not raised, because the writer may have to report it in a stream.
    prompt: Prompt | ContextOverflow
    options: Options
    writer: Writer
    stream: bool
    further_prompts: Sequence[Prompt] = ()


class WorkerModel(Model):
    """The model as a worker holds it. While `context` is set, a prompt that cannot fit is refused early."""

    def __init__(
        self, header: Header, config: Config, image_processor: ImageProcessor | None = None, no_images: str = ""
    ) -> None:
        super().__init__(
            header,
            config,
            tokenizer=_BoundedTokenizer(header, self, image_token_texts(image_processor)),
            replays=_ServerReplays(0),
            image_processor=image_processor,
            no_images=no_images,
        )
        self.image_store = ServerImages()
        if image_processor:
            Image.init()  # the fork server imports Pillow's plug-ins once for all its workers

    def chat_prompt(self, conversation: Conversation) -> Prompt:
        self.check_fits(len(conversation.messages))  # a message takes a token at least
        with stage(*_TEMPLATE_STAGE):
            return super().chat_prompt(conversation)

    def overflows(self, tokens: int) -> bool:
        """Returns whether so many tokens would fill the context even after PFlash."""
        return self.context is not None and tokens * self.compressor.keep(tokens) >= self.context

    def check_fits(self, tokens: int) -> None:
        if self.context is not None and self.overflows(tokens):
            raise ContextOverflow(tokens, self.context)


class _BoundedTokenizer(Tokenizer):
    def __init__(self, header: Header, model: WorkerModel, control_texts: Sequence[str]) -> None:
        super().__init__(header, control_texts)
        self._model = weakref.proxy(model)  # the fork server collects no cycles

    def encode(self, text: str, *, control: bool = True, as_prompt: bool = False) -> list[int]:
        if len(text) <= _SLICE_CHARACTERS:
            return super().encode(text, control=control, as_prompt=as_prompt)
        with stage("tokenizing the prompt", "shorten it"):
            if self._model.overflows(len(text) // _CHARACTERS_PER_TOKEN):
                self._refuse_overflow(text)
            return super().encode(text, control=control, as_prompt=as_prompt)

    def _refuse_overflow(self, text: str) -> None:
        """The error's count is extrapolated. A cut changes the count by a few tokens, which the margin covers."""
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            end = start + _SLICE_CHARACTERS
            count += len(super().encode(text[start:end]))
            if end < len(text) and self._model.overflows(count * 9 // 10):
                self._model.check_fits(count * len(text) // end)


class _ServerReplays(ReplayCache):
    """Looks replays up in the server's cache."""

    def first_of(self, digests: Sequence[bytes]) -> tuple[int, Replay] | None:
        found: tuple[int, Replay] | None = ask_server(digests) if digests else None
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        """A prompt's ReplyRecorder refers to this object. The server puts its own cache in this one's place."""
        return ReplayCache, (0,)


def prepare_request(model: WorkerModel, *, data: bytes, schema: type[DialectBody], context: int) -> PreparedRequest:
    model.context = context
    body = _parsed(data, schema)
    prompt: Prompt | ContextOverflow
    further: list[Prompt] = []
    try:
        prompt, *further = (_for_server(model, each) for each in body.prompts(model))
    except ContextOverflow as error:
        prompt = error.with_traceback(None)
    options, writer = body.options(), body.writer(model)
    syntax = prompt.syntax if isinstance(prompt, Prompt) else None
    if len(pickle.dumps((options, writer, syntax))) > _MAX_KEPT_MIB * 2**20:
        message = f"the tools, the options and the fields that the reply echoes are over {_MAX_KEPT_MIB} MiB together"
        raise ApiError(message, status=413, code="request_too_large")
    return PreparedRequest(prompt, options, writer, bool(body.stream), further)


def prompt_tokens(model: WorkerModel, *, data: bytes, schema: type[DialectBody]) -> list[int]:
    model.context = None
    return _parsed(data, schema).prompt(model).tokens


def count_tokens(model: WorkerModel, *, data: bytes, schema: type[DialectBody]) -> int:
    return len(prompt_tokens(model, data=data, schema=schema))


def rebuild_prompt(model: WorkerModel, *, original: Prompt, texts: list[str]) -> Prompt:
    """Renders a prompt again, with the texts that PFlash has shortened."""
    model.context = None
    return replace(prompt_with_texts(model, original, texts), source=None)


def probe_template(model: WorkerModel) -> TemplateCapabilities:
    with stage(TEMPLATE_ACTIVITY, "set model.chat_template to a template that works"):
        return model.capabilities


def _parsed(data: bytes, schema: type[DialectBody]) -> DialectBody:
    with stage("reading the request's body", "send fewer or smaller fields"):
        body = parse_body(data, schema)
        body.refuse_unsupported()
        return body


def _for_server(model: WorkerModel, prompt: Prompt) -> Prompt:
    """The server needs a prompt's source only to compress it."""
    model.check_fits(len(prompt.tokens))
    for lark in filter(None, (prompt.grammar, prompt.call_grammar)):
        _compile_on_trial(lark)
    return prompt if model.compressor.keep(len(prompt.tokens)) < 1 else replace(prompt, source=None)


@lru_cache(maxsize=8)
@stage(*SCHEMA_STAGE)
def _compile_on_trial(lark: str) -> None:
    """The engine cannot interrupt its compiler, so a whole grammar must first compile within a worker's limits."""
    LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))
