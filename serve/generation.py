"""One reply in the making: the engine's tokens become events, the same however they are grouped."""

from dataclasses import replace

from luce.conf.model_schema import ThinkingConfig
from luce.engine.requests import Finish, Request, Update
from luce.models.tokenizer import Tokenizer
from luce.progress import notice
from luce.serve.conversation import Call, Message
from luce.serve.errors import ApiError
from luce.serve.events import End, Ending, Event, Kind, Timings, Usage
from luce.serve.parsing.calls import arguments_of
from luce.serve.parsing.reader import Reader
from luce.serve.prompts import CLOSING, Prompt
from luce.serve.transcript import Transcript


class Generation:
    """`request` is what the engine should be running.

    To put words in the model's mouth, `feed` replaces it with one whose prompt ends in them. The caller then cancels
    the old request, and submits the new.
    """

    def __init__(
        self, prompt: Prompt, request: Request, transcript: Transcript, tokenizer: Tokenizer, thinking: ThinkingConfig
    ) -> None:
        self.request = request
        self._prompt, self._transcript, self._tokenizer = prompt, transcript, tokenizer
        self._reader, self._decoder = Reader(prompt.syntax, transcript), tokenizer.decoder()
        self._cap = request.max_tokens
        self._tokens: list[int] = []  # drawn and forced
        self._reasoning_tokens = 0
        self._reasoning_cut = False
        self._drawn = 0  # by the current request
        self._earlier = Timings()  # of the requests before it
        self.timings = Timings()

        self._call_is_due = bool(prompt.forced_call) and prompt.syntax.in_reasoning
        if prompt.forced_call and not self._call_is_due:
            self._reader.feed(prompt.forced_call)
        self._closing, self._budget = self._plan_reasoning(thinking)

    def feed(self, update: Update) -> list[Event]:
        """Raises ApiError if the model would not make a call that was forced."""
        finish, forced = None, ""
        for number, token in enumerate(update.tokens, 1):
            self._drawn += 1
            finish = update.finish if number == len(update.tokens) else None
            if finish is Finish.STOP and self._call_is_due:
                finish, forced = None, CLOSING + self._prompt.forced_call
            else:
                self._read(token, is_shown=finish is not Finish.STOP)
                forced = "" if finish else self._steer()
            if forced or self._transcript.is_full:
                break
        current = Timings(len(self.request.prompt), update.prompt_ms, self._drawn, update.predicted_ms)
        self.timings = _sum(self._earlier, current)
        if forced:
            finish = self._force(forced)
        if finish or self._transcript.is_full:
            end = self._end(finish)
            return [*self._transcript.take_events(), end]
        return self._transcript.take_events()

    def _plan_reasoning(self, thinking: ThinkingConfig) -> tuple[str, int]:
        """The text that closes the reasoning by force, and the count of tokens at which it does."""
        if not self._prompt.syntax.may_reason:
            return "", self._cap
        encode, room = self._tokenizer.encode, self._cap - min(thinking.reserve, self._cap // 2)
        closing = f"\n\n{thinking.wrap_up}{CLOSING}"
        if not thinking.wrap_up or 2 * len(encode(closing)) > room:
            closing = CLOSING
        budget = room - len(encode(closing + self._prompt.forced_call))
        return closing, budget if self._prompt.budget is None else min(budget, self._prompt.budget)

    def _read(self, token: int, *, is_shown: bool = True) -> None:
        self._tokens.append(token)
        was_reasoning = self._reader.in_reasoning
        if is_shown:
            mark = self._prompt.marks.get(token)
            self._reader.feed(self._decoder.flush() + mark if mark else self._decoder.push(token))
        if was_reasoning or self._reader.in_reasoning:
            self._reasoning_tokens = len(self._tokens)

    def _steer(self) -> str:
        """The text that must come next, if any."""
        if not self._reader.in_reasoning:
            return "\n\n" + self._prompt.forced_call if self._call_is_due else ""
        if len(self._tokens) < self._budget:
            return ""
        notice(f"A reply's reasoning was closed after {len(self._tokens)} tokens, to keep to its budget or its cap.")
        self._reasoning_cut = True
        return self._closing + (self._prompt.forced_call if self._call_is_due else "")

    def _force(self, text: str) -> Finish | None:
        self._call_is_due = False
        tokens = self._tokenizer.encode(text)
        for token in tokens[: self._cap - len(self._tokens)]:
            self._read(token)
        if len(self._tokens) == self._cap:
            return Finish.LENGTH
        self._earlier, self._drawn = self.timings, 0
        room = self._cap - len(self._tokens)
        self.request = replace(self.request, prompt=self._prompt.tokens + self._tokens, max_tokens=room)
        return None

    def _end(self, finish: Finish | None) -> End:
        transcript = self._transcript
        self._reader.feed(self._decoder.flush())
        self._reader.end()
        calls = [part for part in transcript.parts if part.kind is Kind.CALL]
        if transcript.stop_string is not None:
            ending = Ending.STOP_STRING
        elif finish is Finish.LENGTH or any(call.cut_off for call in calls):
            ending = Ending.LENGTH
        else:
            ending = Ending.CALLS if calls else Ending.TURN
        is_declared = bool(calls) and calls[0].name in self._prompt.syntax.schemas
        if self._prompt.forced_call and ending is not Ending.LENGTH and not is_declared:
            message = "tool_choice: the model went on to call none of the tools; try again, or name one"
            raise ApiError(message, status=500, param="tool_choice", code="tool_call_failed")

        usage = Usage(len(self._prompt.tokens), self.timings.cache_n, len(self._tokens), self._reasoning_tokens)
        end = End(ending, tuple(transcript.parts), usage, self.timings, transcript.stop_string, self._reasoning_cut)
        has_left_reasoning = self._reasoning_tokens < len(self._tokens)
        if (
            self._prompt.remember
            and ending in (Ending.TURN, Ending.CALLS)
            and has_left_reasoning
            and not transcript.has_dropped_calls
        ):
            drawn = self._tokens[:-1] if finish is Finish.STOP else self._tokens
            self._prompt.remember(as_message(end), self._prompt.tokens + drawn)
        return end


def as_message(end: End) -> Message:
    """The reply as a client would send it back."""
    calls = [Call(part.call_id, part.name, arguments_of(part.text)) for part in end.calls]
    return Message("assistant", end.joined(Kind.TEXT), end.joined(Kind.REASONING), calls)


def _sum(first: Timings, second: Timings) -> Timings:
    return Timings(**{name: value + getattr(second, name) for name, value in vars(first).items()})
