"""Rewrites the turns that a chat template would reject or silently drop, so that every history renders."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from luce.serve.chat.conversation import Message
from luce.serve.parsing.json_calls import hermes_text


@dataclass(frozen=True)
class TurnRules:
    """Each field says whether the template renders that kind of history."""

    system_message: bool = True
    tool_calls: bool = True
    # A tool result that follows no call, as when a client has trimmed its history.
    result_without_call: bool = True
    assistant_first: bool = True
    # Mistral Nemo's template puts the system message into the last message, and only if that is the user's.
    assistant_last: bool = True
    # The roles of which two messages may follow each other.
    repeats: frozenset[str] = frozenset({"user", "assistant"})
    # Mistral's templates leave calls and results out of their count, and require the rest to alternate.
    question_after_result: bool = True
    # A call that ends the history, with no result.
    call_last: bool = True


def fit_turns(messages: list[Message], rules: TurnRules) -> list[Message]:
    """`messages` are normalised, so only the first can be a system message that the template does not render."""
    system = messages[:1] if messages[0].role == "system" else []
    turns = list(_with_tools_as_text(messages[len(system) :], rules))
    if system and not rules.system_message:
        is_joined = turns[0].role == "user"
        question = _joined([*system, *turns[:is_joined]])
        system, turns = [], [replace(question, role="user"), *turns[is_joined:]]
    if turns[0].role != "user" and not rules.assistant_first:
        turns.insert(0, Message("user"))
    is_lost = bool(turns[-1].calls) and not rules.call_last
    if is_lost or (system and turns[-1].role == "assistant" and not rules.assistant_last):
        turns.append(Message("user"))
    groups: list[list[Message]] = []
    for turn in turns:
        is_repeat = bool(groups) and groups[-1][-1].role == turn.role and not groups[-1][-1].calls
        if is_repeat and turn.role in {"user", "assistant"} - rules.repeats:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    turns = [group[0] if len(group) == 1 else _joined(group) for group in groups]
    return system + (turns if rules.question_after_result else list(_alternating(turns)))


def _alternating(messages: Iterable[Message]) -> Iterator[Message]:
    """Puts an empty message of the other role between two of one role that only calls and results separate."""
    previous = None
    for message in messages:
        if message.role in ("user", "assistant") and not message.calls:
            if message.role == previous:
                yield Message("user" if previous == "assistant" else "assistant")
            previous = message.role
        yield message


def _with_tools_as_text(messages: Iterable[Message], rules: TurnRules) -> Iterator[Message]:
    follows_call = False
    for message in messages:
        if message.calls and not rules.tool_calls:
            yield replace(message, text="\n".join(filter(None, (message.text, hermes_text(message.calls)))), calls=())
        elif message.role == "tool" and not (rules.tool_calls and (follows_call or rules.result_without_call)):
            yield Message("user", f"The result of {message.name or 'a tool'}:\n{message.text}")
        else:
            yield message
        follows_call = bool(message.calls) or (follows_call and message.role == "tool")


def _joined(messages: list[Message]) -> Message:
    return replace(
        messages[-1],
        text="\n\n".join(message.text for message in messages if message.text),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
    )
