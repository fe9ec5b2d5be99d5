"""How each byte-level BPE vocabulary cuts text into words, by its `tokenizer.ggml.pre` name."""

from dataclasses import dataclass

DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class Splitter:
    """Each pattern cuts the pieces that the one before it left."""

    patterns: tuple[str, ...]
    # A word that is in the vocabulary is one token, whether or not merges lead to it.
    whole_words: bool = False
    # For files with no `add_bos_token` key.
    adds_bos: bool = False


def _words(*, letter: str = r"\p{L}", word: str = r"\p{L}+", number: str = DIGIT) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}|{number}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_DIGITS_THEN_WORDS = Splitter((DIGIT, GPT2_WORDS))
_QWEN2 = Splitter((_words(),))
_LLAMA3 = Splitter((_words(number=r"\p{N}{1,3}"),), whole_words=True, adds_bos=True)

SPLITTERS = {
    "gpt-2": Splitter((GPT2_WORDS,)),
    "smollm": _DIGITS_THEN_WORDS,
    "starcoder": _DIGITS_THEN_WORDS,
    "refact": _DIGITS_THEN_WORDS,
    "command-r": _DIGITS_THEN_WORDS,
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": Splitter((_words(letter=r"\p{L}\p{M}", word=r"[\p{L}\p{M}]+"),)),
}
