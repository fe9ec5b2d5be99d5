"""A dummy tokenizer and chat template for random weights: 256 bytes, ChatML's control tokens, then made-up words."""

from collections.abc import Sequence
from itertools import chain, count, islice, product
from string import ascii_lowercase
from typing import Any

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from luce.errors import LuceError

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MIN_VOCAB = 256 + len(CONTROL_TOKENS) + 1  # llama.cpp requires at least one merge

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def dummy_tokenizer_metadata(vocab: int, extra_controls: Sequence[str] = ()) -> dict[str, Any]:
    """Returns GGUF's tokenizer keys for a vocabulary of `vocab` tokens. A byte's token id is the byte's value.

    `extra_controls` are further control tokens, such as those of an image.
    """
    if vocab < (needed := MIN_VOCAB + len(extra_controls)):
        raise LuceError(f"{vocab} tokens are too few for a dummy tokenizer; use a model with {needed}")
    alphabet = bytes_to_unicode()
    fixed = [*(alphabet[byte] for byte in range(256)), *CONTROL_TOKENS, *extra_controls]
    letter_runs = chain.from_iterable(product(ascii_lowercase, repeat=length) for length in count(1))
    words = [alphabet[ord(" ")] + "".join(letters) for letters in islice(letter_runs, vocab - len(fixed))]
    types = [TokenType.NORMAL] * 256 + [TokenType.CONTROL] * (len(fixed) - 256) + [TokenType.NORMAL] * len(words)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": fixed + words,
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.bos_token_id": fixed.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": fixed.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
