"""The text side of the served model: it tokenizes prompts, and turns a client's options into an engine request."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from luce.conf.schema import Config
from luce.engine.runtime.library import MAX_TREE_TOKENS
from luce.engine.runtime.sampling import BANNED, Sampling
from luce.engine.scheduling.requests import Request
from luce.models.gguf.header import Header
from luce.models.sources.synthetic import is_synthetic
from luce.models.text.chat import ChatTemplate
from luce.models.text.tokenizer import Tokenizer
from luce.models.vision.processor import ImageProcessor
from luce.optimizations.pflash.compressor import Compressor
from luce.serve.chat.capabilities import TemplateCapabilities
from luce.serve.chat.conversation import Conversation, ResponseFormat
from luce.serve.chat.grammars import grammar_for
from luce.serve.chat.prompts import Prompt, PromptBuilder, question_in
from luce.serve.chat.replay import ReplayCache
from luce.serve.http.errors import ApiError, ContextOverflow
from luce.serve.images.loading import ImageLoader, ImageStore, RequestedImage
from luce.serve.images.processed import ProcessedImage
from luce.serve.output.generation import Generation
from luce.serve.output.line_limits import LineLimits
from luce.serve.output.transcript import Transcript

# Logits are divided by the temperature, so a lower temperature could overflow them. It selects greedy sampling instead.
_MIN_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class Options:
    """A request's sampling options, in any dialect. An option that is left out comes from the config."""

    max_tokens: int | None = None  # 0 only prefills the prompt, to warm the prefix cache
    sampler: Mapping[str, float] = field(default_factory=dict)  # the keys are SamplerConfig's fields
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stops: Sequence[str] = ()
    ignore_stop_tokens: bool = False
    # If set, the reply has logprobs, with this many top alternatives for each token.
    logprobs: int | None = None
    # Whether the logprobs start with the prompt's tokens, and whether they end with the stop token.
    prompt_logprobs: bool = False
    stop_token_logprob: bool = False
    # Each token of a text gets the text's bias.
    text_bias: Mapping[str, float] = field(default_factory=dict)
    allowed_tokens: Sequence[int] = ()  # if empty, all are allowed
    stop_tokens: Sequence[int] = ()  # they end the reply besides the model's own
    min_tokens: int = 0
    repetition_window: int | None = None
    # Whether the text keeps the stop string or stop token that ended it, and whether it spells control tokens.
    includes_stop: bool = False
    shows_control_tokens: bool = False
    hides_reasoning: bool = False
    # The number of replies to each prompt, and which of them this is. Each has a seed of its own.
    choices: int = 1
    choice: int = 0
    # The model's idle timeout after this request, in seconds. If it is negative, the model stays loaded.
    keep_alive: float | None = None
    line_limits: LineLimits | None = None


def image_token_texts(processor: ImageProcessor | None) -> Sequence[str]:
    """Some files type these tokens as text, which would let a message's text stand for an image."""
    return (processor.placeholder, processor.row_token) if processor else ()


class Model:
    """The constructor does not run the chat template, so that a server can leave the template to its workers."""

    def __init__(
        self,
        header: Header,
        config: Config,
        *,
        tokenizer: Tokenizer | None = None,
        replays: ReplayCache | None = None,
        template: ChatTemplate | None = None,
        image_processor: ImageProcessor | None = None,
        no_images: str = "",
    ) -> None:
        """`no_images` says why the model has no `image_processor`."""
        self.image_processor, self.no_images = image_processor, no_images
        self.image_store = ImageStore()
        self.header, self.config = header, config
        self.name = config.model.name
        self.synthetic = is_synthetic(header)
        self.tokenizer = tokenizer or Tokenizer(header, image_token_texts(image_processor))
        self.replays = replays or ReplayCache(config.serve.replay_mib * 2**20)
        self._thinking = config.model.thinking
        self._template = template or ChatTemplate(header, config.model.chat_template)
        self.part_separator = self._template.part_separator
        self._sampler = asdict(config.model.sampler)
        self._non_thinking_sampler = config.model.non_thinking_sampler.values
        self._defaults, self._pool = config.generate, config.kvflash.pool
        self.compressor = Compressor(config.pflash, self.tokenizer)
        # The context of the request that is being prepared. Only a worker sets it.
        self.context: int | None = None

    @cached_property
    def capabilities(self) -> TemplateCapabilities:
        return self._prompt_builder.capabilities

    @cached_property
    def _prompt_builder(self) -> PromptBuilder:
        return PromptBuilder(self._template, self.tokenizer, self._thinking, self.replays, self.image_processor)

    def chat_prompt(self, conversation: Conversation) -> Prompt:
        return self._prompt_builder.prompt(conversation)

    def load_images(self, requested: Sequence[RequestedImage]) -> list[ProcessedImage | str]:
        """An image that is not required, and cannot be loaded, gives the cause in its place."""
        if self.image_processor:
            loader = ImageLoader(self.image_processor, self.config.serve.images, self.image_store, self.context)
            return loader.load(requested)
        return ["this model reads only text"] * len(requested)

    @property
    def why_text_only(self) -> str | None:
        cause = self.no_images or "it has no projector; leave the images out, or set model.projector"
        return None if self.image_processor else f"the model reads only text: {cause}"

    def raw_prompt(self, prompt: str | list[int], response_format: ResponseFormat | None = None) -> Prompt:
        tokens = self.tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt
        self.check_token_ids(tokens, "prompt")
        grammar = grammar_for(response_format, None, (), one_call=False) if response_format else None
        source = prompt if isinstance(prompt, str) else None
        question = question_in(self.tokenizer.decode(tokens[-256:]) if source is None else source)
        return Prompt(tokens, grammar=grammar, snapshots=(len(tokens) - 1,), source=source, question=question)

    def generation(self, prompt: Prompt, options: Options, context: int) -> Generation:
        self.check_token_ids(options.stop_tokens, "stop_token_ids")
        bias = self._logit_bias(options) | dict.fromkeys(prompt.banned_tokens, BANNED)
        if prompt.reasoning_budget == 0:
            options = replace(options, sampler={**self._non_thinking_sampler, **options.sampler})
        if prompt.grammar or prompt.call_grammar:
            if not self.tokenizer.stop_tokens:
                raise ApiError("this model has no stop token, so a grammar could never end its reply")
            options = replace(options, ignore_stop_tokens=False)  # only a stop token may follow a complete grammar
        if not options.ignore_stop_tokens:
            options = replace(options, stop_tokens=[*options.stop_tokens, *prompt.stop_tokens])
        if 0 < self._pool < 2 * prompt.pinned:  # the pinned tokens would leave KVFlash too small a window
            context = min(context, self._pool - MAX_TREE_TOKENS)
        requested_tokens = self._defaults.max_tokens if options.max_tokens is None else options.max_tokens
        request = self._request(prompt.tokens, replace(options, logit_bias=bias), requested_tokens, context)
        request = replace(request, pinned=prompt.pinned, question=prompt.question, images=prompt.images)
        transcript = Transcript(
            options.stops,
            one_call=prompt.one_call,
            includes_stop=options.includes_stop,
            hides_reasoning=options.hides_reasoning,
            line_limits=options.line_limits,
        )
        return Generation(
            prompt,
            request,
            requested_tokens,
            transcript,
            self.tokenizer,
            self._thinking,
            shows_control_tokens=options.shows_control_tokens,
            stop_token_logprob=options.stop_token_logprob,
        )

    def _logit_bias(self, options: Options) -> dict[int, float]:
        self.check_token_ids(options.logit_bias, "logit_bias")
        self.check_token_ids(options.allowed_tokens, "allowed_token_ids")
        encode = self.tokenizer.encode
        bias = {token: value for text, value in options.text_bias.items() for token in encode(text, control=False)}
        bias |= options.logit_bias
        # Raising the allowed tokens bans the others, and needs no entry for each token of the vocabulary.
        return bias | {token: bias.get(token, 0.0) - BANNED for token in options.allowed_tokens}

    def _request(self, prompt: list[int], options: Options, max_tokens: int, context: int) -> Request:
        """Rejects only a prompt that fills the context by itself. `max_tokens` is clamped to the room that is left."""
        if not prompt:
            raise ApiError("the prompt is empty; give at least one token", param="prompt")
        if len(prompt) >= context:
            raise ContextOverflow(len(prompt), context)
        sampler: dict[str, Any] = self._sampler | dict(options.sampler)
        if sampler["temperature"] < _MIN_TEMPERATURE:
            sampler["temperature"] = 0.0
        if not 0 < sampler["top_k"] < self.tokenizer.vocab:
            sampler["top_k"] = 0
        seed = next(seed for seed in (options.seed, self._defaults.seed, secrets.randbits(64)) if seed is not None)
        stop_tokens = frozenset() if options.ignore_stop_tokens else self.tokenizer.stop_tokens
        sampler |= {"logit_bias": options.logit_bias, "repetition_window": options.repetition_window}
        return Request(
            prompt,
            max_tokens=min(max(max_tokens, 1), context - len(prompt)),  # prefill always samples one token
            sampling=Sampling(seed=seed + options.choice, **sampler),
            stop_tokens=stop_tokens.union(options.stop_tokens),
            logprobs=options.logprobs,
            min_tokens=options.min_tokens,
            prompt_logprobs=options.logprobs if options.prompt_logprobs else None,
        )

    def check_token_ids(self, tokens: Collection[int], param: str) -> None:
        vocab = self.tokenizer.vocab
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocab:
            raise ApiError(f"{param}: token ids run from 0 to {vocab - 1}", param=param)
