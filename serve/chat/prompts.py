"""Turns a conversation into prompt tokens, and into the rules for parsing and constraining the reply."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby

from luce.conf.schema.model import ThinkingConfig
from luce.models.text.chat import ChatTemplate
from luce.models.text.tokenizer import Tokenizer
from luce.serve.chat.capabilities import THINK_FLAG, probe_capabilities
from luce.serve.chat.conversation import Call, Conversation, Json, Message
from luce.serve.chat.effort import EFFORT_VARIABLE, EFFORTS, budget_of, template_effort
from luce.serve.chat.flat_schemas import flattened
from luce.serve.chat.grammars import grammar_for
from luce.serve.chat.history import message_object, normalised, tool_object
from luce.serve.chat.replay import ReplayCache, ReplyRecorder, digest_of, extend_digest, hash_reasoning
from luce.serve.chat.turns import fit_turns
from luce.serve.http.errors import ApiError, unsupported
from luce.serve.parsing.calls import FORBIDDEN_IN_NAMES, CallFormat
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


class PromptBuilder:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, thinking: ThinkingConfig, replays: ReplayCache):
        self._template, self._tokenizer, self._thinking, self._replays = template, tokenizer, thinking, replays
        self.capabilities = probe_capabilities(template)
        # Saved replays outlive a change of `model.chat_template`, and must not be used after it.
        self._template_digest = digest_of(template.source)
        reasoning, calls = self.capabilities.reasoning_format, self.capabilities.call_format
        call_tags = (calls.opener, calls.closer) if calls and not calls.is_bare else ()
        tokens = {tag: self._single_token(tag) for tag in (reasoning.opener, reasoning.closer, *call_tags)}
        self._tag_tokens = {token: tag for tag, token in tokens.items() if token is not None}
        self._call_openers = frozenset(token for token, tag in self._tag_tokens.items() if tag in call_tags[:1])
        self._optional_token = self._single_token(calls.optional_token) if calls else None

    def prompt(self, conversation: Conversation) -> Prompt:
        capabilities, choice = self.capabilities, conversation.tool_choice
        self._check_tools(conversation)
        schemas = {tool.name: tool.parameters for tool in conversation.callable_tools}
        call_format = capabilities.call_format if schemas else None
        only_tool = next(iter(schemas)) if len(schemas) == 1 else None
        forced_call = call_format.opening(only_tool) if call_format and choice.mode == "required" else ""
        one_call = not choice.parallel or choice.name is not None or not capabilities.parallel_calls
        grammar, call_grammar = self._grammars(conversation, call_format, one_call=one_call)

        messages = normalised(
            conversation.messages,
            system_in_place=capabilities.system_in_place,
            supports_reasoning=capabilities.supports_reasoning,
            parallel_calls=capabilities.parallel_calls,
        )
        budget = self._reasoning_budget(conversation, messages)
        messages = fit_turns(messages, capabilities.turns)
        variables = self._template_variables(conversation, enable_thinking=budget != 0)
        digests = list(accumulate(messages, extend_digest, initial=digest_of(variables, self._template_digest)))
        replayed, reasoning_hashes, text = self._render(messages, digests, variables)

        reasoning = capabilities.reasoning_format
        if reasoning.is_closed_by(text):  # a flag in the system message may have overridden `enable_thinking`
            budget = 0
        in_reasoning = capabilities.supports_reasoning and reasoning.is_opened_by(text)
        if in_reasoning and budget == 0:  # the template ignores `enable_thinking`, as QwQ's does
            text, in_reasoning = text + reasoning.closing, False
        elif grammar and budget != 0 and not in_reasoning:  # otherwise the model might answer with no grammar
            text, in_reasoning = text + reasoning.opening, True
        if (begun := conversation.reasoning_prefix) and budget != 0:
            text += ("" if in_reasoning else reasoning.opening) + self._tokenizer.escape(begun.text)
            text, in_reasoning = text + ("" if begun.is_open else reasoning.closing), begun.is_open
        text += self._tokenizer.escape(conversation.prefix) + ("" if in_reasoning else forced_call)

        record_reply = ReplyRecorder(self._replays, digests[-1], reasoning_hashes | hash_reasoning(messages))
        tokenizer = self._tokenizer
        tokens = replayed + tokenizer.encode(text, as_prompt=True) if replayed else tokenizer.encode_prompt(text)
        snapshots = self._snapshots(tokens, messages)
        has_preamble = bool(conversation.tools) or messages[0].role == "system"
        return Prompt(
            tokens,
            OutputSyntax(
                may_reason=capabilities.supports_reasoning and not conversation.prefix,
                in_reasoning=in_reasoning,
                call_format=call_format,
                schemas=schemas,
                reasoning_format=reasoning,
            ),
            reasoning_budget=budget,
            forced_call=forced_call,
            one_call=one_call,
            grammar=grammar,
            call_grammar=call_grammar,
            snapshots=snapshots,
            banned_tokens=self._call_openers if conversation.tools and not call_format else frozenset(),
            tag_tokens=self._tag_tokens,
            record_reply=None if conversation.prefix or begun else record_reply,
            source=conversation,
            question=question_in(next((each.text for each in reversed(messages) if each.role == "user"), "")),
            pinned=snapshots[0] if has_preamble and snapshots else 0,
        )

    def _single_token(self, text: str) -> int | None:
        tokens = self._tokenizer.encode(text)
        return tokens[0] if len(tokens) == 1 else None

    def _template_variables(self, conversation: Conversation, *, enable_thinking: bool) -> Json:
        variables = {"preserve_thinking": True, **conversation.variables}
        variables |= {"enable_thinking": enable_thinking, "add_generation_prompt": True}
        requested, given = conversation.thinking, variables.get(EFFORT_VARIABLE)
        if given is None or given in EFFORTS:  # any other value is particular to the template
            requested = replace(requested, effort=given or requested.effort)
            effort = template_effort(requested, self.capabilities.efforts, self._thinking.effort)
            if effort and (enable_thinking or given or not self.capabilities.supports_reasoning):
                variables[EFFORT_VARIABLE] = effort
        # Without tools the variable stays undefined. Even an empty list makes Llama 3's template demand a call.
        variables.pop("tools", None)
        # With `tool_choice: none` the tools stay in the prompt for the prefix cache, and the opening tag is banned.
        # A bare call has no tag to ban, so its tools are left out instead.
        call_format = self.capabilities.call_format
        if call_format and (conversation.callable_tools if call_format.is_bare else conversation.tools):
            tools = conversation.tools
            if not self.capabilities.shows_whole_schemas:
                tools = [replace(tool, parameters=flattened(tool.parameters)) for tool in tools]
            variables[self.capabilities.tools_variable] = list(map(tool_object, tools))
        return variables

    def _snapshots(self, tokens: list[int], messages: list[Message]) -> tuple[int, ...]:
        """Returns the end of the first turn, which has the system message and the tools, and the end of the last.

        A template that drops old reasoning will render the turns after the user's last message differently next time.
        For such a template, the end of that message is included too.
        """
        turn_ends = [length for length, token in enumerate(tokens, 1) if token in self._tokenizer.stop_tokens]
        roles_backwards = [role for role, _ in groupby(message.role for message in reversed(messages))]
        drops_reasoning = self.capabilities.supports_reasoning and not self.capabilities.keeps_reasoning
        since_question = roles_backwards.index("user") if drops_reasoning else 0
        return tuple(sorted({*turn_ends[:1], *turn_ends[-1 - since_question :][:1], *turn_ends[-1:]}))

    def _render(
        self, messages: list[Message], digests: list[bytes], variables: Json
    ) -> tuple[list[int], frozenset[int], str]:
        """Returns the replayed tokens that start the prompt, the hashes of their reasoning, and the remaining text."""
        replies = [index for index, message in enumerate(messages) if message.role == "assistant"][::-1]
        found = self._replays.first_of([digests[index + 1] for index in replies])
        index, replay = (replies[found[0]], found[1]) if found else (0, None)
        if replay and hash_reasoning(messages[: index + 1]) <= replay.reasoning_hashes:
            keeps_reasoning = self.capabilities.keeps_reasoning and variables["preserve_thinking"]
            has_new_question = any(message.role == "user" for message in messages[index:])
            if keeps_reasoning or not has_new_question or not replay.reasoning_hashes:
                rest = self._text_after(messages[index], messages[:index], messages[index + 1 :], variables)
                stop_texts = (self._tokenizer.decode([token], control=True) for token in self._tokenizer.stop_tokens)
                if rest.startswith(tuple(stop_texts)):
                    return list(replay.tokens), replay.reasoning_hashes, rest
        return [], frozenset(), self._text_of(messages, variables)

    def _text_after(self, reply: Message, before: list[Message], after: list[Message], variables: Json) -> str:
        """Returns the text that follows the reply, found by rendering a placeholder with a unique marker in its place.

        Some templates render a tool result only beside its call, so the placeholder keeps the reply's calls.
        """
        marker, call_format = uuid.uuid4().hex, self.capabilities.call_format
        calls = [replace(call, arguments={"marker": marker}) for call in reply.calls]
        text = self._text_of([*before, Message("assistant", "" if calls else marker, calls=calls), *after], variables)
        rest = text.rpartition(marker)[2]
        if calls and call_format:
            rest = rest.lstrip('"}') if call_format.is_bare else rest.partition(call_format.closer)[2]
        return rest.lstrip("\n")

    def _text_of(self, messages: list[Message], variables: Json) -> str:
        """Gemma's template puts the text beside a call after the results, and then wrongly ends the model's turn.

        That text is rendered where the model wrote it, before the calls. A placeholder call marks the place.
        """
        call_format, marker = self.capabilities.call_format, uuid.uuid4().hex
        texts, objects = [], []
        for message in messages:
            if self.capabilities.text_after_results and message.calls and message.text:
                texts.append(message.text)
                message = replace(message, text="", calls=[Call(marker, marker, {}), *message.calls])
            objects.append(self._message_object(message))
        rendered = self._template.render_escaped(self._tokenizer, objects, **variables)
        if not (texts and call_format):
            return rendered
        first, *parts = rendered.split(call_format.opening(marker))
        rests = (part.partition(call_format.closer)[2] for part in parts)
        return first + "".join(self._tokenizer.escape(text) + rest for text, rest in zip(texts, rests, strict=False))

    def _message_object(self, message: Message) -> Json:
        capabilities = self.capabilities
        return message_object(message, capabilities.call_format, calls_in_content=capabilities.calls_in_content)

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
        if conversation.tool_choice.mode == "required":
            strict_tools = [replace(tool, strict=True) for tool in tools]
            return grammar_for(None, call_format, strict_tools, one_call=one_call), None
        optional = self._optional_token if call_format else None
        if response_format:
            return grammar_for(response_format, call_format, tools, one_call=one_call, optional_token=optional), None
        needs_grammar = len(tools) < len(conversation.tools) or any(tool.strict for tool in tools)
        if not call_format or not needs_grammar:
            return None, None
        if call_format.is_bare:  # no tag can trigger a lazy grammar, so the grammar covers the whole answer
            grammar = grammar_for(
                None, call_format, tools, one_call=one_call, allows_text=True, optional_token=optional
            )
            return grammar, None
        return None, grammar_for(None, call_format, tools, one_call=one_call)

    def _check_tools(self, conversation: Conversation) -> None:
        names, choice = [tool.name for tool in conversation.tools], conversation.tool_choice
        if self.capabilities.call_format is None and names:
            why = "this model's chat template has no tool calls in a format that luce can parse"
            raise unsupported("tools", f"{why}; use another model, or set model.chat_template")
        if invalid := [name for name in names if set(name) & set(FORBIDDEN_IN_NAMES)]:
            raise ApiError(f"tools: a model cannot write the name {invalid[0][:80]!r}; rename the tool", param="tools")
        is_forced = choice.mode == "required"
        if (is_forced and not conversation.callable_tools) or set(choice.allowed or ()) - set(names):
            raise ApiError("tool_choice: it asks for a tool that is not in `tools`", param="tool_choice")
        if is_forced and conversation.prefix:
            raise unsupported("tool_choice", "a call cannot be forced into a partial answer; use auto")


def question_in(text: str) -> str:
    """Returns the end of a message. 2,000 characters are more than a scorer uses."""
    return text.rstrip()[-2000:]
