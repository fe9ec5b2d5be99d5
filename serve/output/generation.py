"""Turns the engine's tokens into the events of one reply. The events do not depend on how the tokens are batched."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from luce.conf.schema.model import ThinkingConfig
from luce.engine.scheduling.requests import Finish, Grammar, Logprobs, Pause, Request, Update
from luce.engine.scheduling.scheduler import Scheduler
from luce.models.text.tokenizer import Tokenizer
from luce.progress import notice
from luce.serve.chat.conversation import Call, Message
from luce.serve.chat.json_text import arguments_of
from luce.serve.chat.prompts import Prompt
from luce.serve.http.errors import ApiError
from luce.serve.output.detokenizer import ReplyDetokenizer
from luce.serve.output.events import End, Event, FinishReason, Kind, LogprobsDelta, Timings, TokenLogprob, Usage
from luce.serve.output.transcript import Transcript
from luce.serve.parsing.parser import OutputParser

# An empty reasoning block has fewer tokens than this.
_EMPTY_REASONING_TOKENS = 16


class Generation:
    """Holds the state of one reply. `request` is the engine request that should be running for it.

    To insert forced tokens or to start a grammar, `feed` replaces `request` with a continuation.
    The caller then submits the continuation in place of the old request, and it resumes from the prefix cache.

    `requested_tokens` is the client's `max_tokens`, which may exceed the room in the context.
    With 0, the prompt is only prefilled.
    """

    def __init__(
        self,
        prompt: Prompt,
        request: Request,
        requested_tokens: int,
        transcript: Transcript,
        tokenizer: Tokenizer,
        thinking: ThinkingConfig,
        *,
        shows_control_tokens: bool = False,
        stop_token_logprob: bool = False,
    ) -> None:
        self._shows_control_tokens, self._stop_token_logprob = shows_control_tokens, stop_token_logprob
        self._prompt, self._transcript, self._tokenizer = prompt, transcript, tokenizer
        self._parser = OutputParser(prompt.syntax, transcript)
        self._detokenizer = ReplyDetokenizer(tokenizer, prompt, shows_control_tokens=shows_control_tokens)
        # The last token's text, after as much of the text before it as could be the start of a call's opener.
        self._recent_text = ""
        self._min_tokens = request.min_tokens
        self._reasoning_format, self._call_format = prompt.syntax.reasoning_format, prompt.syntax.call_format
        self._max_tokens, self._requested_tokens = request.max_tokens, requested_tokens
        self._tokens: list[int] = []  # both sampled and forced tokens
        self._logprobs: list[TokenLogprob] = []
        self._reasoning_tokens = 0
        self._reasoning_cut = False
        self._sampled = 0  # counts only the current request's tokens
        self._earlier_timings = Timings(dropped_n=prompt.dropped, compress_ms=prompt.compress_ms)
        self.timings = Timings()

        # The answer's grammar is deferred until the reasoning ends.
        self._grammar_is_deferred = bool(prompt.grammar) and prompt.syntax.in_reasoning
        self._grammar = self._grammar_after(prompt.grammar, prompt.forced_call) if prompt.grammar else None
        if not self._grammar_is_deferred:
            self._parser.feed(prompt.forced_call)
        self._forced_closing, self._reasoning_budget = self._plan_reasoning(thinking)
        self.request = self._continuation(replace(request, snapshots=prompt.snapshots))

    def run(self, scheduler: Scheduler) -> Generator[list[Event], None, None]:
        """Yields the events of each step of an engine in this process. The caller closes it after the End event."""
        while True:
            request = self.request
            with closing(scheduler.generate(request)) as updates:
                while self.request is request:
                    yield self.feed(next(updates))

    def feed(self, update: Update) -> list[Event]:
        """Raises ApiError if the engine could not enforce the grammar."""
        if update.finish is Finish.BROKEN:
            raise ApiError("the schema proved too complex to enforce, as the server's log says; simplify it")
        reported = len(self._logprobs)
        if self.request.prompt_logprobs is not None and not self._logprobs:
            self._logprobs.append(TokenLogprob(self._tokenizer.piece(self._prompt.tokens[0], control=True), None))
            scored = len(self.request.prompt) - 1
            self._logprobs += map(self._token_logprob, update.logprobs[:scored])
            update = update._replace(logprobs=update.logprobs[scored:])
        if not self._requested_tokens:
            self._sampled = len(update.tokens)
            self._update_timings(update)
            echoed = None if self.request.logprobs is None else tuple(self._logprobs)
            prefilled = End(FinishReason.LENGTH, (), self._usage(), self.timings, logprobs=echoed)
            return [LogprobsDelta(echoed), prefilled] if echoed else [prefilled]

        finish, forced = self._accept_tokens(update)
        self._update_timings(update)
        if forced is not None and not self._transcript.is_finished:
            finish = self._force(forced)
        end = [self._end(finish)] if finish or self._transcript.is_finished else []
        logprobs = [LogprobsDelta(tuple(self._logprobs[reported:]))] if len(self._logprobs) > reported else []
        return [*logprobs, *self._transcript.take_events(), *end]

    def _accept_tokens(self, update: Update) -> tuple[Finish | None, str | None]:
        """Parses tokens until the reply ends or text must be forced. Returns the finish and the text to force."""
        for index, token in enumerate(update.tokens):
            self._sampled += 1
            finish = update.finish if index == len(update.tokens) - 1 else None
            if finish is Finish.STOP and self._grammar_is_deferred:  # the model stopped inside its reasoning
                return None, self._reasoning_format.closing + self._prompt.forced_call
            has_text = finish is not Finish.STOP or self._transcript.includes_stop
            was_in_header = self._parser.in_header
            self._append(token, has_text=has_text)
            is_answer = self._reasoning_tokens < len(self._tokens) and not (was_in_header or self._parser.in_header)
            if update.logprobs and is_answer:
                is_in_text = has_text and bool(self._tokenizer.piece(token, control=self._shows_control_tokens))
                if is_in_text or finish is not Finish.STOP or self._stop_token_logprob:
                    self._logprobs.append(self._token_logprob(update.logprobs[index], is_in_text=is_in_text))
            if finish is Finish.PAUSED:
                return None, self._text_to_force() or ""
            forced = None if finish else self._text_to_force()
            if finish or forced is not None or self._transcript.is_finished:
                return finish, forced
        return None, None

    def _continuation(self, request: Request) -> Request:
        """Returns the request for the rest of the reply. It pauses wherever `_text_to_force` may intervene."""
        done, prompt, closer = len(self._tokens), self._prompt, self._reasoning_format.closer
        pauses_at = {closer: self._grammar_is_deferred}
        if self._call_format:
            pauses_at[self._call_format.trigger] = bool(prompt.call_grammar) and not self._grammar
            pauses_at[self._call_format.closer] = prompt.one_call
        pause = Pause(frozenset(token for token, tag in prompt.tag_tokens.items() if pauses_at.get(tag)))
        may_open_reasoning = not done and prompt.syntax.may_reason and prompt.reasoning_budget != 0
        if self._parser.in_reasoning or may_open_reasoning:
            closer_token = next((token for token, tag in prompt.tag_tokens.items() if tag == closer), None)
            pause = replace(pause, after=max(1, self._reasoning_budget - done), unless=closer_token)
        return replace(
            request,
            prompt=prompt.tokens + self._tokens,
            max_tokens=self._max_tokens - done,
            grammar=None if self._grammar_is_deferred else self._grammar,
            pause=pause,
            continues=done,
            prompt_logprobs=None if done else request.prompt_logprobs,
        )

    def _grammar_after(self, lark: str, written: str) -> Grammar:
        return Grammar(lark, written, has_control_tokens=bool(self._prompt.control_tags))

    def _update_timings(self, update: Update) -> None:
        earlier = self._earlier_timings
        # A continuation resumes from this reply's own tokens, which does not count as a cache hit.
        cached = 0 if self.request.continues else update.cached
        self.timings = replace(
            earlier,
            prompt_n=earlier.prompt_n + len(self.request.prompt) - update.cached,
            prompt_ms=earlier.prompt_ms + update.prompt_ms,
            predicted_n=earlier.predicted_n + self._sampled,
            predicted_ms=earlier.predicted_ms + update.predicted_ms,
            cache_n=earlier.cache_n + cached,
            draft_n=earlier.draft_n + update.drafted,
            draft_n_accepted=earlier.draft_n_accepted + update.accepted,
        )

    def _usage(self) -> Usage:
        return Usage(len(self._prompt.tokens), self.timings.cache_n, len(self._tokens), self._reasoning_tokens)

    def _token_logprob(self, logprobs: Logprobs, *, is_in_text: bool = True) -> TokenLogprob:
        def piece(token: int) -> bytes:
            return self._tokenizer.piece(token, control=True)

        top = tuple(TokenLogprob(piece(token), logprob) for token, logprob in logprobs.likeliest)
        return TokenLogprob(piece(logprobs.token), logprobs.logprob, top, is_in_text)

    def _plan_reasoning(self, thinking: ThinkingConfig) -> tuple[str, int]:
        """Returns the text that forces the reasoning to close, and the token count at which it is inserted."""
        if not self._prompt.syntax.may_reason:
            return "", self._max_tokens
        encode = self._tokenizer.encode
        room = self._max_tokens - min(thinking.reserve, self._max_tokens // 2)
        closing = f"\n\n{thinking.wrap_up}{self._reasoning_format.closing}"
        if not thinking.wrap_up or 2 * len(encode(closing)) > room:
            closing = self._reasoning_format.closing
        inserted = closing + (self._prompt.forced_call or self._reasoning_format.answer_header)
        budget, requested = room - len(encode(inserted)), self._prompt.reasoning_budget
        return closing, budget if requested is None else min(budget, requested)

    def _append(self, token: int, *, has_text: bool = True) -> None:
        self._tokens.append(token)
        was_reasoning = self._parser.in_reasoning
        if has_text:
            self._transcript.obeys_stops = len(self._tokens) > self._min_tokens
            self._parser.feed(text := self._detokenizer.push(token))
            if self._call_format and self._prompt.call_grammar:
                self._recent_text = self._recent_text[1 - len(self._call_format.opener) :] + text
            if not (text or was_reasoning or self._tokenizer.piece(token)):
                self._transcript.control_token(self._tokenizer.decode([token], control=True))
        if was_reasoning or self._parser.in_reasoning:
            self._reasoning_tokens = len(self._tokens)

    def _text_to_force(self) -> str | None:
        """Returns the text that must come next, or None. An empty string still needs a continuation request."""
        prompt, call_format = self._prompt, self._call_format
        if self._parser.in_reasoning:
            count = len(self._tokens)
            # With thinking off, Gemma still writes an empty reasoning block after a tool result.
            may_stay_empty = prompt.reasoning_budget == 0 and not self._parser.has_reasoned
            if count < (_EMPTY_REASONING_TOKENS if may_stay_empty else self._reasoning_budget):
                return None
            notice(f"A reply's reasoning was closed after {count} tokens, at its budget or near max_tokens.")
            # In a reply of messages the model chooses the next one. That may be a call, but not reasoning for ever.
            header = "" if call_format and not self._reasoning_cut else self._reasoning_format.answer_header
            self._reasoning_cut = True
            return self._forced_closing + (prompt.forced_call if self._grammar_is_deferred else header)
        if self._grammar_is_deferred:
            self._grammar_is_deferred = False
            return self._reasoning_format.gap + prompt.forced_call
        if prompt.call_grammar and not self._grammar and call_format:
            # Where the opener is no token of its own, the token that ends it may go on into the call.
            written = "".join(self._recent_text.partition(call_format.opener)[1:])
            if written and call_format.opening(None).startswith(written):
                self._grammar = self._grammar_after(prompt.call_grammar, written)
                return ""
        return None

    def _force(self, text: str) -> Finish | None:
        if text:
            self._grammar_is_deferred = False
        for token in self._tokenizer.encode(text)[: self._max_tokens - len(self._tokens)]:
            self._append(token)
        if len(self._tokens) == self._max_tokens:
            return Finish.LENGTH
        self._earlier_timings, self._sampled = self.timings, 0
        self.request = self._continuation(self.request)
        return None

    def _end(self, finish: Finish | None) -> End:
        transcript = self._transcript
        self._parser.feed(self._detokenizer.flush())
        self._parser.end(at_token_limit=finish is Finish.LENGTH)
        calls = [part for part in transcript.parts if part.kind is Kind.CALL]
        if transcript.stop_string is not None:
            reason = FinishReason.STOP_STRING
        elif finish is Finish.LENGTH or transcript.reached_line_limit or any(call.is_truncated for call in calls):
            reason = FinishReason.LENGTH
        else:
            reason = FinishReason.CALLS if calls else FinishReason.TURN

        reached_context = len(self._tokens) == self._max_tokens < self._requested_tokens
        end = End(
            reason,
            tuple(transcript.parts),
            self._usage(),
            self.timings,
            stop_string=transcript.stop_string,
            reasoning_cut=self._reasoning_cut,
            logprobs=None if self.request.logprobs is None else tuple(self._logprobs),
            filled_context=reason is FinishReason.LENGTH and reached_context,
        )
        has_answer = self._reasoning_tokens < len(self._tokens)
        is_complete = reason in (FinishReason.TURN, FinishReason.CALLS) and not transcript.has_dropped_calls
        if self._prompt.record_reply and has_answer and is_complete:
            before_stop = self._tokens[:-1] if finish is Finish.STOP else self._tokens
            self._prompt.record_reply(as_message(end), self._prompt.tokens + before_stop)
        return end


def as_message(end: End) -> Message:
    """Returns the reply as a client would send it back in the next request's history."""
    calls = [Call(part.call_id, part.name, arguments_of(part.text)) for part in end.calls]
    return Message("assistant", end.joined(Kind.TEXT), end.joined(Kind.REASONING), calls)
