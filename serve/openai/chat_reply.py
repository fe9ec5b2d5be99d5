"""Serializes a reply for OpenAI's Chat Completions API."""

from collections.abc import Sequence

from luce.serve.chat.conversation import Json
from luce.serve.http.dialect import logprob_object
from luce.serve.openai.completion_reply import Choice, CompletionWriter
from luce.serve.output.events import Closed, Delta, End, Event, Kind, Opened, Part, TokenLogprob
from luce.serve.parsing.reasoning import ReasoningFormat


class ChatWriter(CompletionWriter):
    ID_PREFIX = "chatcmpl-"
    WHOLE, CHUNK = "chat.completion", "chat.completion.chunk"
    ALIGNS_LOGPROBS = False

    # If set, the reasoning stays in the content, between these tags.
    inline_reasoning: ReasoningFormat | None = None

    def first_frames(self, prompt_tokens: int) -> bytes:
        choices = (Choice(index, echo) for index, echo in enumerate(self._echoes))
        return b"".join(self._chunk(choice, {"delta": {"role": "assistant", "content": ""}}) for choice in choices)

    def _delta(self, choice: Choice, event: Event) -> Json | None:
        match event:
            case Opened(Part(kind=Kind.CALL) as call):
                choice.calls += 1
                return {"delta": {"tool_calls": [{"index": choice.calls - 1, **_call_object(call)}]}}
            case Delta(Part(kind=Kind.CALL), text):
                return {"delta": {"tool_calls": [{"index": choice.calls - 1, "function": {"arguments": text}}]}}
            case Opened(Part(kind=Kind.REASONING)) if self.inline_reasoning:
                return self._text_delta(choice, self.inline_reasoning.opening)
            case Closed(Part(kind=Kind.REASONING)) if self.inline_reasoning:
                return self._text_delta(choice, self.inline_reasoning.closing)
            case Delta(part, text):
                is_content = part.kind is Kind.TEXT or self.inline_reasoning
                return self._text_delta(choice, text) if is_content else {"delta": {"reasoning_content": text}}
        return None

    def _text_delta(self, choice: Choice, text: str) -> Json:
        return {"delta": {"content": text}}

    def _empty_delta(self) -> Json:
        return {"delta": {}}

    def _logprobs(self, logprobs: Sequence[tuple[TokenLogprob, int]]) -> Json:
        return {"content": [logprob_object(entry) for entry, _ in logprobs], "refusal": None}

    def _content(self, end: End, echoed: str) -> Json:
        message: Json = {"role": "assistant", "content": echoed + end.joined(Kind.TEXT), "refusal": None}
        if (reasoning := end.joined(Kind.REASONING)) and (tags := self.inline_reasoning):
            message["content"] = tags.opening + reasoning + tags.closing + message["content"]
        elif reasoning:
            message["reasoning_content"] = reasoning
        if end.calls:
            message |= {"content": message["content"] or None, "tool_calls": list(map(_call_object, end.calls))}
        return {"message": message}


def _call_object(call: Part) -> Json:
    return {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.text}}
