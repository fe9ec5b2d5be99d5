"""Turns a conversation into prompt tokens, and into the rules for parsing and constraining the reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

from luce.conf.schema.model import ThinkingConfig
from luce.engine.images.inputs import Image
from luce.models.text.chat import ChatTemplate
from luce.models.text.tokenizer import Tokenizer
from luce.models.vision.processor import ImageProcessor
from luce.serve.chat.capabilities import CLEAR_THINKING, RESPONSE_FORMAT, THINK_FLAG, probe_capabilities
from luce.serve.chat.conversation import Conversation, Json, Message
from luce.serve.chat.effort import EFFORT_VARIABLE, EFFORTS, budget_of, template_effort
from luce.serve.chat.flat_schemas import flattened
from luce.serve.chat.grammars import grammar_for
from luce.serve.chat.history import normalised
from luce.serve.chat.images import PlaceholderExpander, markers_in, with_images_in_user_turns, without_markers
from luce.serve.chat.message_objects import tool_object
from luce.serve.chat.rendering import HistoryRenderer
from luce.serve.chat.replay import ReplayCache, ReplyRecorder, digest_of, extend_digest, hash_reasoning
from luce.serve.chat.snapshots import SnapshotFinder
from luce.serve.chat.turns import fit_turns
from luce.serve.http.errors import ApiError, unsupported
from luce.serve.parsing.calls import FORBIDDEN_IN_NAMES, CallFormat
from luce.serve.parsing.messages import START
from luce.serve.parsing.parser import OutputSyntax


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    syntax: OutputSyntax = field(default_factory=OutputSyntax)
    # The maximum number of reasoning tokens. 0 turns reasoning off, and None leaves only `max_tokens` as the limit.
    reasoning_budget: int | None = None
    # The start of a call that `tool_choice` requires. It ends the prompt, or else is inserted after the reasoning.
    forced_call: str = ""
    one_call: bool = False
    # This grammar constrains the whole answer.
    grammar: str | None = None
    # This lazy grammar starts when the model opens a call. It is needed if a tool is strict or not allowed.
    call_grammar: str | None = None
    # The lengths at which later prompts are likely to diverge from this prompt.
    snapshots: tuple[int, ...] = ()
    banned_tokens: frozenset[int] = frozenset()
    # The tags that are single tokens. Some files make them control tokens, which would decode to nothing.
    tag_tokens: Mapping[int, str] = field(default_factory=dict)
    # Stores the reply in the replay cache, with all the tokens before its stop token.
    record_reply: Callable[[Message, list[int]], None] | None = None
    # The conversation or text that was tokenized. This is None if the client sent token ids.
    source: Conversation | str | None = None
    # The end of the user's last message, which PFlash and KVFlash score the prompt against.
    question: str = ""
    # The number of leading tokens that hold the system message and the tools.
    pinned: int = 0
    # The number of tokens that PFlash removed, and the time that it took.
    dropped: int = 0
    compress_ms: float = 0.0
    # These end the reply besides the model's own stop tokens.
    stop_tokens: frozenset[int] = frozenset()
    # The tags that are markup only as control tokens, and not when ordinary tokens spell them.
    control_tags: tuple[str, ...] = ()
    # Whether a space at the start of the reply is SentencePiece's dummy prefix.
    has_dummy_prefix: bool = False
    # The encoder's inputs. As a worker returns them they have no pixels, which the server's ImageLease holds.
    images: tuple[Image, ...] = ()


class PromptBuilder:
    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        thinking: ThinkingConfig,
        replays: ReplayCache,
        image_processor: ImageProcessor | None = None,
    ):
        self._tokenizer, self._thinking, self._replays = tokenizer, thinking, replays
        self.capabilities = probe_capabilities(template)
        placeholder = image_processor.placeholder if image_processor else ""
        self._renderer = HistoryRenderer(template, tokenizer, self.capabilities, placeholder)
        self._expander = image_processor and PlaceholderExpander(image_processor, tokenizer)
        self._snapshots = SnapshotFinder(tokenizer, self.capabilities)
        self._reads_clear_thinking = CLEAR_THINKING in (template.source or "")
        self._reads_response_format = RESPONSE_FORMAT in (template.source or "")
        # Saved replays outlive a change of `model.chat_template`, and must not be used after it.
        self._template_digest = digest_of(template.source)
        reasoning, calls = self.capabilities.reasoning_format, self.capabilities.call_format
        call_tags = (calls.opener, calls.closer) if calls and not calls.is_bare else ()
        control_tags = (*reasoning.control_tags, *(calls.control_tags if calls else ()))
        tags = (reasoning.opener, reasoning.closer, *call_tags, *control_tags)
        self._tag_tokens = {token: tag for tag in tags if (token := self._single_token(tag)) is not None}
        self._control_tokens = {
            tag: token for token, tag in self._tag_tokens.items() if tag in control_tags and not tokenizer.piece(token)
        }
        # Banning this token prevents calls. After an answer's header, a reply of messages can call only in a new one.
        ban = START if reasoning.messages else call_tags[0] if call_tags else None
        self._call_ban = frozenset(token for token, tag in self._tag_tokens.items() if tag == ban)
        self._optional_token = self._single_token(calls.optional_token) if calls else None

    def prompt(self, conversation: Conversation) -> Prompt:
        capabilities, choice = self.capabilities, conversation.tool_choice
        self._check_tools(conversation)
        schemas = {tool.name: tool.parameters for tool in conversation.callable_tools}
        call_format = capabilities.call_format if schemas else None
        only_tool = next(iter(schemas)) if len(schemas) == 1 else None
        is_forced = choice.mode == "required"
        forced_call = call_format.padding + call_format.opening(only_tool) if call_format and is_forced else ""
        one_call = not choice.parallel or choice.name is not None or not capabilities.parallel_calls
        grammar, call_grammar = self._grammars(conversation, call_format, one_call=one_call)

        messages = normalised(
            conversation.messages,
            system_in_place=capabilities.system_in_place,
            supports_reasoning=capabilities.supports_reasoning,
            parallel_calls=capabilities.parallel_calls,
        )
        budget = self._reasoning_budget(conversation, messages)
        messages, question = self._fitted(messages, has_images=bool(conversation.images))
        variables = self._template_variables(conversation, enable_thinking=budget != 0)
        digests = list(accumulate(messages, extend_digest, initial=digest_of(variables, self._template_digest)))
        replayed, reasoning_hashes, text = self._render(messages, digests, variables)

        reasoning = capabilities.reasoning_format
        if reasoning.is_closed_by(text):  # a flag in the system message may have overridden `enable_thinking`
            budget = 0
        syntax = OutputSyntax(
            may_reason=capabilities.supports_reasoning and not conversation.prefix,
            in_reasoning=capabilities.supports_reasoning and reasoning.is_opened_by(text),
            call_format=call_format,
            schemas=schemas,
            reasoning_format=reasoning,
        )
        start, syntax = self._start_of_reply(conversation, syntax, thinks=budget != 0, has_grammar=bool(grammar))
        text += start + ("" if syntax.in_reasoning else forced_call)
        bans_calls = syntax.in_answer if reasoning.messages else not call_format

        record_reply = ReplyRecorder(self._replays, digests[-1], reasoning_hashes | hash_reasoning(messages))
        tokenizer = self._tokenizer
        tokens = replayed + tokenizer.encode(text, as_prompt=True) if replayed else tokenizer.encode_prompt(text)
        images: tuple[Image, ...] = ()
        if self._expander and conversation.images:
            unexpanded, shown = tokens, [conversation.images[marker] for marker in markers_in(messages)]
            tokens, images = self._expander.expand(unexpanded, shown)
            record_reply = replace(record_reply, unexpanded=(unexpanded, len(tokens)))
        snapshots = self._snapshots.lengths(tokens, messages)
        # The ids that the model samples are not those that its calls' results will be rendered with.
        writes_ids = capabilities.call_format is not None and capabilities.call_format.writes_ids
        has_preamble = bool(conversation.tools) or messages[0].role == "system"
        return Prompt(
            tokens,
            syntax,
            reasoning_budget=budget,
            forced_call=forced_call,
            one_call=one_call,
            grammar=grammar,
            call_grammar=call_grammar,
            snapshots=snapshots,
            banned_tokens=self._call_ban if conversation.tools and bans_calls else frozenset(),
            tag_tokens=self._tag_tokens,
            record_reply=None if conversation.prefix or conversation.reasoning_prefix or writes_ids else record_reply,
            source=conversation,
            question=question,
            pinned=snapshots[0] if has_preamble and snapshots else 0,
            control_tags=tuple(self._control_tokens),
            has_dummy_prefix=tokenizer.adds_dummy_prefix and not conversation.prefix,
            images=images,
        )

    def _fitted(self, messages: list[Message], *, has_images: bool) -> tuple[list[Message], str]:
        """Returns turns that the template renders whole, and the user's question, which is no turn of moved images."""
        turn_rules, image_rules = self.capabilities.turns, self._renderer.image_rules
        fitted = fit_turns(messages, turn_rules)
        question = question_in(next((each.text for each in reversed(fitted) if each.role == "user"), ""))
        if has_images and image_rules:
            # Without tool calls in the template, a tool result becomes a user message anyway.
            is_dropped = turn_rules.tool_calls and not image_rules.in_tool_results
            fitted = fit_turns(list(with_images_in_user_turns(messages, from_tool_results=is_dropped)), turn_rules)
        return fitted, question

    def _start_of_reply(
        self, conversation: Conversation, syntax: OutputSyntax, *, thinks: bool, has_grammar: bool
    ) -> tuple[str, OutputSyntax]:
        """Returns the text that luce writes after the template's generation prompt, and the syntax after that text."""
        text, reasoning, in_reasoning = "", syntax.reasoning_format, syntax.in_reasoning
        if in_reasoning and not thinks:  # the template ignores `enable_thinking`, as QwQ's does
            text, in_reasoning = reasoning.closing, False
        elif has_grammar and thinks and not in_reasoning:  # otherwise the model might answer with no grammar
            text, in_reasoning = reasoning.opening, True
        if (begun := conversation.reasoning_prefix) and thinks:
            text += ("" if in_reasoning else reasoning.opening) + self._tokenizer.escape(begun.text)
            text, in_reasoning = text + ("" if begun.is_open else reasoning.closing), begun.is_open
        can_only_answer = bool(conversation.prefix) or not (thinks or syntax.call_format)
        in_answer = bool(reasoning.messages) and can_only_answer and not has_grammar and not in_reasoning
        if in_answer:
            text += reasoning.answer_header
        elif reasoning.is_always_on and not (thinks or has_grammar or text):
            text = reasoning.opening + reasoning.closing
        text += self._tokenizer.escape(conversation.prefix)
        return text, replace(syntax, in_reasoning=in_reasoning, in_answer=in_answer)

    def _single_token(self, text: str) -> int | None:
        tokens = self._tokenizer.encode(text)
        return tokens[0] if len(tokens) == 1 else None

    def _template_variables(self, conversation: Conversation, *, enable_thinking: bool) -> Json:
        capabilities = self.capabilities
        variables = {"preserve_thinking": not conversation.variables.get(CLEAR_THINKING), **conversation.variables}
        if self._reads_clear_thinking:
            variables.setdefault(CLEAR_THINKING, not variables["preserve_thinking"])
        variables |= {"enable_thinking": enable_thinking, "add_generation_prompt": True}
        requested = conversation.thinking
        given = variables.get(capabilities.effort_variable, variables.get(EFFORT_VARIABLE))
        if given is None or given in EFFORTS:  # any other value is particular to the template
            requested = replace(requested, effort=given or requested.effort)
            effort = template_effort(requested, capabilities.efforts, self._thinking.effort)
            if effort and (enable_thinking or given or not capabilities.supports_reasoning):
                variables[capabilities.effort_variable] = effort
            elif capabilities.efforts and capabilities.reasoning_format.is_always_on and not enable_thinking:
                variables[capabilities.effort_variable] = capabilities.efforts[0]
        if self._reads_response_format and (answer := conversation.response_format) and answer.lark is None:
            variables[RESPONSE_FORMAT] = answer.schema
        # Without tools the variable stays undefined. Even an empty list makes Llama 3's template demand a call.
        variables.pop("tools", None)
        # With `tool_choice: none` the tools stay in the prompt for the prefix cache, and the opening tag is banned.
        # If no token opens a call, the tools are left out instead.
        if capabilities.call_format and (conversation.tools if self._call_ban else conversation.callable_tools):
            tools = conversation.tools
            if not capabilities.shows_whole_schemas:
                tools = [replace(tool, parameters=flattened(tool.parameters)) for tool in tools]
            variables[capabilities.tools_variable] = list(map(tool_object, tools))
        return variables

    def _render(
        self, messages: list[Message], digests: list[bytes], variables: Json
    ) -> tuple[list[int], frozenset[int], str]:
        """Returns the replayed tokens that start the prompt, the hashes of their reasoning, and the remaining text."""
        replies = [index for index, message in enumerate(messages) if message.role == "assistant"][::-1]
        found = self._replays.first_of([digests[index + 1] for index in replies])
        index, replay = (replies[found[0]], found[1]) if found else (0, None)
        if replay and self._expander and markers_in(messages):
            # A model may have sampled a placeholder, which must not be taken for a later image.
            is_sound = len(self._expander.starts(replay.tokens)) == len(markers_in(messages[:index]))
            replay = replay if is_sound else None
        if replay and hash_reasoning(messages[: index + 1]) <= replay.reasoning_hashes:
            capabilities = self.capabilities
            keeps_for_tools = capabilities.keeps_reasoning_with_tools and capabilities.tools_variable in variables
            keeps_reasoning = (capabilities.keeps_reasoning or keeps_for_tools) and variables["preserve_thinking"]
            has_new_question = any(message.role == "user" for message in messages[index:])
            if keeps_reasoning or not has_new_question or not replay.reasoning_hashes:
                rest = self._renderer.text_after(messages[index], messages[:index], messages[index + 1 :], variables)
                if rest is not None:
                    return list(replay.tokens), replay.reasoning_hashes, rest
        return [], frozenset(), self._renderer.text_of(messages, variables)

    def _reasoning_budget(self, conversation: Conversation, messages: list[Message]) -> int | None:
        requested, config = conversation.thinking, self._thinking
        enabled = requested.enabled
        if conversation.reasoning_prefix and enabled is not False and self.capabilities.supports_reasoning:
            return budget_of(requested, config.effort)
        if enabled is None:
            has_flag = messages[0].role == "system" and THINK_FLAG in messages[0].text
            by_default = config.default == "always" or (config.default == "with_tools" and bool(conversation.tools))
            enabled = by_default or (has_flag and self.capabilities.obeys_think_flag)
        if not enabled or not self.capabilities.supports_reasoning or conversation.prefix:
            return 0
        return budget_of(requested, config.effort)

    def _grammars(
        self, conversation: Conversation, call_format: CallFormat | None, *, one_call: bool
    ) -> tuple[str | None, str | None]:
        """Returns `Prompt.grammar` and `Prompt.call_grammar`."""
        response_format, tools = conversation.response_format, conversation.callable_tools
        if response_format and conversation.prefix:
            why = "a partial answer cannot be continued under a schema; leave one of the two out"
            raise unsupported(response_format.param, why)
        reasoning = self.capabilities.reasoning_format
        build = partial(grammar_for, one_call=one_call, reasoning_format=reasoning, control_tokens=self._control_tokens)
        if conversation.tool_choice.mode == "required":
            return build(None, call_format, [replace(tool, strict=True) for tool in tools]), None
        optional = self._optional_token if call_format else None
        if response_format:
            return build(response_format, call_format, tools, optional_token=optional), None
        if len(tools) == len(conversation.tools) and not any(tool.strict for tool in tools):
            return None, None
        # Where no tag can trigger a lazy grammar, the grammar covers the whole answer.
        if reasoning.messages:
            return None if conversation.prefix else build(None, call_format, tools, allows_text=True), None
        if call_format and call_format.is_bare:
            return build(None, call_format, tools, allows_text=True, optional_token=optional), None
        return None, build(None, call_format, tools) if call_format else None

    def _check_tools(self, conversation: Conversation) -> None:
        names, choice = [tool.name for tool in conversation.tools], conversation.tool_choice
        call_format = self.capabilities.call_format
        if call_format is None and names:
            lack = (
                "has no tool calls in a format that luce can parse"
                if self.capabilities.lists_tools
                else "takes no tools"
            )
            remedy = "leave them out, use another model, or set model.chat_template"
            raise unsupported("tools", f"this model's chat template {lack}; {remedy}")
        forbidden = {*FORBIDDEN_IN_NAMES, *(call_format.name_delimiters if call_format else "")}
        if invalid := [name for name in names if set(name) & forbidden]:
            raise ApiError(f"tools: a model cannot write the name {invalid[0][:80]!r}; rename the tool", param="tools")
        is_forced = choice.mode == "required"
        if (is_forced and not conversation.callable_tools) or set(choice.allowed or ()) - set(names):
            raise ApiError("tool_choice: it asks for a tool that is not in `tools`", param="tool_choice")
        if is_forced and conversation.prefix:
            raise unsupported("tool_choice", "a call cannot be forced into a partial answer; use auto")


def question_in(text: str) -> str:
    """Returns the end of a message. 2,000 characters are more than a scorer uses."""
    return without_markers(text).rstrip()[-2000:]
