"""Builds fill-in-the-middle (FIM) prompts, in the order prefix, suffix, middle.

The code is tokenized as plain text, so a file that spells a control token cannot end the prompt.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

from luce.models.text.fim import FimTokens
from luce.serve.chat.conversation import ResponseFormat
from luce.serve.chat.prompts import Prompt
from luce.serve.http.errors import unsupported
from luce.serve.model import Model

# llama.cpp fits the code around the cursor into one batch, which has this size by default.
WINDOW_TOKENS = 2048
# Other files leave this much of the context to the reply.
_REPLY_TOKENS = 256
# Text that lies further from the cursor than this is outside the window, so it is not tokenized.
_WINDOW_CHARACTERS = 2**16
# Real text averages fewer characters for each token.
_CHARACTERS_PER_TOKEN = 6
# llama.cpp writes these placeholders, and this separator for a vocabulary that has no token for one.
_REPOSITORY, _CURRENT_FILE, _SEPARATOR = "myproject", "filename", "\n\n--- snippet ---\n\n"


def suffix_prompt(model: Model, prefix: str, suffix: str, response_format: ResponseFormat | None) -> Prompt:
    """Returns the prompt for OpenAI's and Ollama's `suffix`. Nothing is truncated."""
    fim, tokenizer = _fim_tokens(model, "suffix"), model.tokenizer
    before = [*tokenizer.encode_prompt(""), fim.prefix, *tokenizer.encode(prefix, control=False)]
    tokens = [*before, fim.suffix, *tokenizer.encode(suffix, control=False), fim.middle]
    return _prompt(model, fim, tokens, [_line_start(model, before)], response_format)


def infill_prompt(
    model: Model,
    *,
    prefix: str,
    line: str,
    suffix: str,
    files: Sequence[tuple[str, str]],
    response_format: ResponseFormat | None = None,
) -> tuple[Prompt, bool]:
    """Returns llama.cpp's repository-level prompt, and whether any of the input was truncated.

    `line` is the text between the prefix and the cursor. `files` has the name and the text of each other file.
    """
    fim, tokenizer = _fim_tokens(model, "input_suffix"), model.tokenizer
    context = model.context or sys.maxsize
    window = min(WINDOW_TOKENS, context // 2)
    prefix_tokens = tokenizer.encode(prefix[-_WINDOW_CHARACTERS:], control=False)
    suffix_tokens = tokenizer.encode(suffix[:_WINDOW_CHARACTERS], control=False)
    line_tokens = tokenizer.encode(line)
    kept_prefix = _last(prefix_tokens, 3 * (window // 4))
    kept_suffix = suffix_tokens[: max(0, window // 4 - 2 - len(line_tokens))]
    before = [*tokenizer.encode_prompt(""), fim.prefix, *kept_prefix]
    local = [*before, *line_tokens, fim.suffix, *kept_suffix, fim.middle]

    # llama.cpp's budget is the first of these, and can leave no room for a reply.
    budget = max(0, min(context - window + 2, context - len(local) - _REPLY_TOKENS))
    repository = _repository_tokens(model, fim, files, budget)
    kept = _last(repository, budget)
    is_truncated = (kept, kept_prefix, kept_suffix) != (repository, prefix_tokens, suffix_tokens)
    snapshots = [len(kept), len(kept) + _line_start(model, before)]
    return _prompt(model, fim, kept + local, snapshots, response_format), is_truncated


def _fim_tokens(model: Model, param: str) -> FimTokens:
    if model.tokenizer.fim is None:
        raise unsupported(param, f"{model.name} has no fill-in-the-middle tokens; use a model such as Qwen2.5-Coder")
    return model.tokenizer.fim


def _repository_tokens(model: Model, fim: FimTokens, files: Sequence[tuple[str, str]], budget: int) -> list[int]:
    """Tokenizes the files from the last to the first, and stops once they exceed the budget."""

    def encode(text: str) -> list[int]:
        return model.tokenizer.encode(text[-_CHARACTERS_PER_TOKEN * (budget + 1) :], control=False)

    def heading(token: int | None, name: str, otherwise: str = "") -> list[int]:
        return encode(otherwise) if token is None else [token, *encode(f"{name}\n")]

    sections = [heading(fim.file_separator, _CURRENT_FILE)]
    count = len(sections[0])
    for name, text in reversed(files):
        if count > budget:
            break
        sections.append(heading(fim.file_separator, name, _SEPARATOR) + encode(text))
        count += len(sections[-1])
    sections.append(heading(fim.repository, _REPOSITORY))
    return [token for section in reversed(sections) for token in section]


def _prompt(
    model: Model, fim: FimTokens, tokens: list[int], snapshots: list[int], response_format: ResponseFormat | None
) -> Prompt:
    """While the user types, the next prompt diverges at the cursor's line, so a recurrent state is cached there."""
    prompt = model.raw_prompt(tokens, response_format)
    return replace(prompt, snapshots=tuple(sorted(set(filter(None, snapshots)))), stop_tokens=fim.stop_tokens)


def _line_start(model: Model, tokens: list[int]) -> int:
    """Returns the number of tokens up to the last line end."""
    ends = (length for length in range(len(tokens), 0, -1) if b"\n" in model.tokenizer.piece(tokens[length - 1]))
    return next(ends, 0)


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(0, len(tokens) - count) :]
