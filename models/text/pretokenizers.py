"""The pre-tokenizers that split text into words before BPE, by their `tokenizer.ggml.pre` names."""

from dataclasses import dataclass

SPACE = "\u2581"
LINES = r"[^\n]+|\n+"
# Laguna's published pattern. llama.cpp uses LINES in its place, which separates a carriage return from its line feed.
LINE_ENDS = r"(?:\r?\n)+(?!\r?\n)"
DIGIT = r"\p{N}"
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class PreTokenizer:
    """Each regex splits the pieces that the previous regex produced.

    A match becomes a piece of its own, except that a match of LINE_ENDS is joined to the text after it.
    """

    patterns: tuple[str, ...]
    # A word that is in the vocabulary is one token, whether or not merges lead to it.
    ignore_merges: bool = False
    # The default for a file that has no `add_bos_token` key.
    adds_bos: bool = False
    # True for GPT-2's byte-level BPE. False for SentencePiece's convention: SPACE for a space, and byte fallback.
    byte_level: bool = True


def _words(*, letter: str = r"\p{L}", word: str = r"\p{L}+", number: str = DIGIT) -> str:
    return (
        rf"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?{word}|{number}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_words(*, contraction: str, number: str) -> str:
    """Returns o200k's pattern, in which a word also ends where lower case turns to upper case."""
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return (
        rf"{lead}{upper}*{lower}+{contraction}|{lead}{upper}+{lower}*{contraction}|{number}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_DIGITS_THEN_WORDS = PreTokenizer((DIGIT, GPT2_WORDS))
_QWEN2 = PreTokenizer((_words(),))
_LLAMA3 = PreTokenizer((_words(number=r"\p{N}{1,3}"),), ignore_merges=True, adds_bos=True)
_LLAMA3_WITHOUT_BOS = PreTokenizer(_LLAMA3.patterns, ignore_merges=True)
# These vocabularies come from tiktoken, which ignores merges. llama.cpp applies them.
_O200K = PreTokenizer((_cased_words(contraction=f"{CONTRACTION}?", number=r"\p{N}{1,3}"),), ignore_merges=True)
_TEKKEN = PreTokenizer((_cased_words(contraction="", number=DIGIT),), ignore_merges=True, adds_bos=True)
# This splits off numbers, then runs of Chinese and Japanese, then words. One ASCII punctuation mark may start a word.
_DEEPSEEK3 = PreTokenizer(
    (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    )
)
GEMMA4 = PreTokenizer((LINES,), byte_level=False)
SENTENCEPIECE = PreTokenizer((), adds_bos=True, byte_level=False)

# Of the names that have one definition, a checkpoint is imported under the first.
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((GPT2_WORDS,)),
    "granite-docling": PreTokenizer((GPT2_WORDS,)),
    "smollm": _DIGITS_THEN_WORDS,
    "starcoder": _DIGITS_THEN_WORDS,
    "refact": _DIGITS_THEN_WORDS,
    "command-r": _DIGITS_THEN_WORDS,
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "lfm2": _LLAMA3,
    "dbrx": PreTokenizer(_LLAMA3.patterns),
    # This is SmolLM3's. Its tokenizer.json sets `ignore_merges`, although llama.cpp does not apply that here.
    "smaug-bpe": _LLAMA3_WITHOUT_BOS,
    "glm4": _LLAMA3_WITHOUT_BOS,
    "gpt-4o": _O200K,
    "llama4": _O200K,
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "joyai-llm": _DEEPSEEK3,
    "deepseek-v3": _DEEPSEEK3,
    "laguna": PreTokenizer((LINE_ENDS, _words())),
    "qwen35": PreTokenizer((_words(letter=r"\p{L}\p{M}", word=r"[\p{L}\p{M}]+"),)),
}
