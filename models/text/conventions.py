"""What a family's own tokenizer does, but its GGUF files leave out or get wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gguf import TokenType

from luce.models.text.pretokenizers import GEMMA4, SENTENCEPIECE, PreTokenizer
from luce.models.text.special_tokens import DSML


@dataclass(frozen=True)
class Conventions:
    # Types that replace those in the file.
    token_types: Mapping[int, TokenType] = field(default_factory=dict)
    # Whether a message's text may hold no special token at all, not even <think>.
    escapes_user_defined: bool = False
    always_adds_bos: bool = False
    # If set, all special tokens but these absorb the white space after them, unless the file lists those that do.
    rstrip_all_but: tuple[str, ...] | None = None


def conventions_of(architecture: str, pre_tokenizer: PreTokenizer, vocabulary: Mapping[str, int]) -> Conventions:
    if pre_tokenizer.byte_level and DSML in vocabulary:
        return Conventions(token_types=_deepseek_token_types(vocabulary), escapes_user_defined=True)
    if pre_tokenizer is SENTENCEPIECE and architecture == "phi3":
        # llama.cpp assumes the same for its files of Phi-3.
        return Conventions(rstrip_all_but=("<unk>", "<s>", "<|endoftext|>"))
    return Conventions(always_adds_bos=pre_tokenizer is GEMMA4)


def _deepseek_token_types(vocabulary: Mapping[str, int]) -> dict[int, TokenType]:
    """DeepSeek's files give its added tokens as user-defined, or even as normal.

    Its control tokens have a full-width bar, a character that byte-level BPE spells differently in a normal token.
    """
    control = {token: TokenType.CONTROL for text, token in vocabulary.items() if DSML[0] in text}
    tags = {vocabulary[text]: TokenType.USER_DEFINED for text in ("<think>", "</think>") if text in vocabulary}
    return control | tags
