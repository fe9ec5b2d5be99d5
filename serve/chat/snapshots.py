"""Finds the lengths at which later prompts are likely to diverge from a prompt, where the prefix cache keeps state."""

from collections.abc import Sequence
from itertools import dropwhile, groupby

from luce.models.text.tokenizer import Tokenizer
from luce.serve.chat.capabilities import TemplateCapabilities
from luce.serve.chat.conversation import Message


class SnapshotFinder:
    """Finds the end of the system message and the tools, and the end of the last turn.

    A template that drops old reasoning will render the turns after the user's last message differently next time.
    For such a template, the end of that message is included too.
    """

    def __init__(self, tokenizer: Tokenizer, capabilities: TemplateCapabilities) -> None:
        self._drops_reasoning = capabilities.supports_reasoning and not capabilities.keeps_reasoning
        header, footer = (_from_first_control_token(tokenizer, text) for text in capabilities.around_question)
        # A last token that is text may merge with the user's own.
        self._user_header = header[:-1] if header and tokenizer.piece(header[-1]) else header
        # Most templates end every turn with a stop token. Mistral's, GLM's and gpt-oss's do not.
        self._has_own_end = bool(header and footer) and tokenizer.stop_tokens.isdisjoint(footer)
        self._turn_ends = tokenizer.stop_tokens.union(footer[:1] if self._has_own_end else ())

    def lengths(self, tokens: list[int], messages: Sequence[Message]) -> tuple[int, ...]:
        # Some models' BOS is a stop token.
        turn_ends = [length for length, token in enumerate(tokens, 1) if token in self._turn_ends and length > 1]
        questions = self._question_starts(tokens)
        if self._has_own_end and questions:
            first = [start for start in questions[:1] if start]
            question_end = [end for end in turn_ends if end > questions[-1] + len(self._user_header)][:1]
        else:
            # The tools may have a turn of their own. A header may start with the end of the turn before it.
            first = [end for end in turn_ends if questions and end <= questions[0] + 1][-1:] or turn_ends[:1]
            roles_backwards = [role for role, _ in groupby(message.role for message in reversed(messages))]
            since_question = roles_backwards.index("user") if self._drops_reasoning else 0
            question_end = turn_ends[-1 - since_question :][:1]
        return tuple(sorted({*first, *question_end, *turn_ends[-1:]}))

    def _question_starts(self, tokens: list[int]) -> list[int]:
        header = self._user_header
        candidates = (start for start, token in enumerate(tokens) if token == header[0]) if header else ()
        return [start for start in candidates if tokens[start : start + len(header)] == header]


def _from_first_control_token(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(dropwhile(tokenizer.piece, tokenizer.encode(text)))
