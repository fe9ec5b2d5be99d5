"""Finds the tokens that end a reply, and matches the spellings of special tokens in text."""

import os
import re
from collections.abc import Container, Iterable, Sequence
from itertools import groupby

# A header names one EOS token, but models end a turn with any of these tokens.
END_OF_TURN_TOKENS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|eot|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "</assistant>",
)
# GLM has no end-of-turn token. It stops by sampling the next turn's role, which only its vocabulary spells this way.
_NEXT_ROLES = ("<|user|>", "<|observation|>")
# With these tokens a reply is a sequence of messages, as in gpt-oss and Muse Glimmer.
_MESSAGE_FRAME = ("<|start|>", "<|message|>")
_MESSAGE_ENDS = ("<|end|>", "<|eom|>")
_MESSAGE_HEADER = ("<|channel|>", "<|constrain|>")
# Only DeepSeek's vocabularies have this token. It is the namespace of each tag of a tool call.
DSML = "\uff5cDSML\uff5c"
# It stands for an image in the vocabularies of DeepSeek's models that read images.
DEEPSEEK_IMAGE = "<\uff5cdeepseek_image\uff5c>"
# Python compiles a regex recursively, and the vocabulary is untrusted.
_MAX_TRIE_DEPTH = 12


def end_of_turn_tokens(vocabulary: Container[str]) -> list[str]:
    next_roles = _NEXT_ROLES if all(text in vocabulary for text in _NEXT_ROLES) else ()
    return [text for text in (*END_OF_TURN_TOKENS, *next_roles) if text in vocabulary]


def message_tokens(vocabulary: Container[str]) -> list[str]:
    """Returns the tokens that frame the messages within one reply. None of them ends the reply."""
    if not all(text in vocabulary for text in _MESSAGE_FRAME):
        return []
    return [text for text in (*_MESSAGE_FRAME, *_MESSAGE_ENDS, *_MESSAGE_HEADER) if text in vocabulary]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a regex that captures the longest of the texts that starts at a position.

    The regex is a trie. A flat alternation would try each of Gemma 3's 6,400 special tokens at every space.
    """
    ordered = sorted(set(texts))
    return re.compile(f"({_trie(ordered, _MAX_TRIE_DEPTH) if ordered else '(?!)'})")


def _trie(ordered: Sequence[str], depth: int) -> str:
    if not depth or len(ordered) == 1:
        return f"(?:{'|'.join(map(re.escape, sorted(ordered, key=len, reverse=True)))})"
    prefix = os.path.commonprefix(ordered)  # noqa: RUF071 (these are not paths)
    groups = groupby((text[len(prefix) :] for text in ordered), key=lambda rest: rest[:1])
    branches = [_trie(list(rests), depth - 1) for _, rests in groups]
    # An empty rest sorts first, and must be tried last.
    return f"{re.escape(prefix)}(?:{'|'.join(reversed(branches))})"
