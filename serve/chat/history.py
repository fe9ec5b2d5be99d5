"""Rewrites a client's messages into the order and structure that chat templates accept.

Each rule depends only on earlier messages, so appending a message never changes how the earlier ones are rendered.
That keeps one turn's prompt a prefix of the next turn's, which the prefix cache needs.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from luce.serve.chat.conversation import Call, Message
from luce.serve.parsing.reasoning import THINK_TAGS

# Claude Code starts its system prompt with this line, and changes the line in every request.
_BILLING = re.compile(r"^x-anthropic-billing-header:(?:(?:[ \t]*[\w-]+=[^;\s]*;?)+|.*)\s*", re.MULTILINE)


def normalised(
    messages: Iterable[Message], *, system_in_place: bool, supports_reasoning: bool, parallel_calls: bool = True
) -> list[Message]:
    """The result starts with at most one system message, and always has a user message."""
    ordered = _results_in_call_order(messages)
    groups: list[list[Message]] = []  # each group is joined into one message
    for message in ordered if parallel_calls else _one_call_per_message(ordered):
        if message.role == "assistant" and supports_reasoning:
            message = _split_reasoning(message)
        if message.role != "system":
            groups.append([message])
        elif text := _BILLING.sub("", message.text):
            previous = groups[-1][0].role if groups else None
            if previous == "system" or (previous in ("user", "tool") and not system_in_place):
                groups[-1].append(Message("system", text))
            else:
                groups.append([Message("system" if system_in_place or not groups else "user", text)])
    result = [replace(group[0], text="\n\n".join(message.text for message in group)) for group in groups]
    if not any(map(_is_question, result)):
        result.insert(1 if result and result[0].role == "system" else 0, Message("user"))
    return result


def _is_question(message: Message) -> bool:
    """Qwen's templates take a user message in these tags for a tool result, and reject a history with no question."""
    return message.role == "user" and not message.text.lstrip().startswith("<tool_response>")


def _results_in_call_order(messages: Iterable[Message]) -> list[Message]:
    """Templates render no call ids, so the model pairs tool results with calls by their order."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results and ordered and ordered[-1].calls:
            ordered[-1] = _with_distinct_ids(calling := ordered[-1])
            run = _paired(run, calling.calls, ordered[-1].calls)
        ordered += run
    return ordered


def _with_distinct_ids(message: Message) -> Message:
    """Gemma's template names a result after the call that has its id, and some clients send empty or equal ids."""
    if len({call.id for call in message.calls}) == len(message.calls):
        return message
    return replace(message, calls=[replace(call, id=f"call{index}") for index, call in enumerate(message.calls)])


def _paired(results: list[Message], sent: Sequence[Call], rendered: Sequence[Call]) -> list[Message]:
    """Sorts the results by their calls, and gives each its call's name and rendered id.

    A result answers the first open call that has its id, or else its name. One with no name may answer any.
    """
    answers: dict[int, Message] = {}
    for attribute, call_keys in (
        ("call_id", [call.id or None for call in sent]),
        ("name", [call.name for call in sent]),
        ("name", [""] * len(sent)),
    ):
        open_calls: dict[str | None, deque[int]] = defaultdict(deque)
        for position, key in enumerate(call_keys):
            if position not in answers:
                open_calls[key].append(position)
        candidates, results = results, []
        for result in candidates:
            if positions := open_calls[getattr(result, attribute)]:
                call = rendered[position := positions.popleft()]
                answers[position] = replace(result, call_id=call.id, name=call.name)
            else:
                results.append(result)
    # Gemma's template fails on a result that has neither a call nor a name.
    unpaired = (replace(result, name=result.name or "unknown") for result in results)
    return [*(answers[position] for position in sorted(answers)), *unpaired]


def _one_call_per_message(messages: Iterable[Message]) -> list[Message]:
    """Turns parallel calls into alternating calls and results, because Llama 3's template rejects parallel calls."""
    result: list[Message] = []
    waiting: list[Message] = []  # the calls that have not been placed yet
    for message in messages:
        if message.role == "tool":
            result += [message, *waiting[:1]]
            waiting = waiting[1:]
        else:
            result += [*waiting, replace(message, calls=message.calls[:1])]
            waiting = [Message("assistant", calls=[call]) for call in message.calls[1:]]
    return result + waiting


def _split_reasoning(message: Message) -> Message:
    """Moves reasoning out of the content, where some clients send it back."""
    block, closed, answer = message.text.partition(THINK_TAGS.closer)
    if not closed or not block.lstrip().startswith(THINK_TAGS.opener):
        return message
    reasoning = message.reasoning or block.strip().removeprefix(THINK_TAGS.opener).strip()
    return replace(message, reasoning=reasoning, text=answer.lstrip("\n"))
