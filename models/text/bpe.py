"""Builds the `tokenizers` library's BPE model from a GGUF vocabulary, which is byte-level BPE or SentencePiece."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import pre_tokenizers

from luce.errors import LuceError
from luce.models.modeling.reader import inconsistent
from luce.models.text.pretokenizers import GEMMA4, LINE_ENDS, PRE_TOKENIZERS, SENTENCEPIECE, SPACE, PreTokenizer

Merges = list[tuple[str, str]]
# SentencePiece trains no longer piece. The limit bounds the search for a token's merges, which is quadratic.
_MAX_PIECE_CHARACTERS = 512


def pre_tokenizer_of(metadata: Mapping[str, Any]) -> PreTokenizer:
    kind, name = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")
    if kind == "gemma4":
        return GEMMA4
    if kind == "llama":
        return SENTENCEPIECE
    if kind != "gpt2":
        supported = "byte-level BPE ('gpt2'), SentencePiece ('llama') or Gemma 4's"
        raise LuceError(f"the model's tokenizer is {reprlib.repr(kind)}; use a model with {supported}")
    if not isinstance(name, str) or name not in PRE_TOKENIZERS:
        known = ", ".join(PRE_TOKENIZERS)
        raise LuceError(f"unknown pre-tokenizer {reprlib.repr(name)}; use a model with one of {known}")
    ignore_merges = metadata.get("tokenizer.ggml.ignore_merges", PRE_TOKENIZERS[name].ignore_merges)
    return replace(PRE_TOKENIZERS[name], ignore_merges=bool(ignore_merges))


def tokenizer_array(metadata: Mapping[str, Any], name: str, kind: type) -> list[Any]:
    values = metadata.get(f"tokenizer.ggml.{name}")
    if not isinstance(values, list) or not values or type(values[0]) is not kind:  # a GGUF array has one element type
        raise inconsistent(f"tokenizer.ggml.{name} is missing or of the wrong type")
    return values


def bpe_model(
    metadata: Mapping[str, Any], texts: list[str], types: list[int], pre_tokenizer: PreTokenizer
) -> tokenizers.Tokenizer:
    vocabulary = {text: token for token, text in enumerate(texts)}
    stages: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Split(tokenizers.Regex(pattern), "merged_with_next" if pattern == LINE_ENDS else "isolated")
        for pattern in pre_tokenizer.patterns
    ]
    if pre_tokenizer.byte_level:
        encoder = _encoder(vocabulary, _listed_merges(metadata), ignore_merges=pre_tokenizer.ignore_merges)
        if metadata.get("tokenizer.ggml.normalizer.nfc"):
            encoder.normalizer = tokenizers.normalizers.NFC()
        stages.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    else:
        has_only_scores = pre_tokenizer is SENTENCEPIECE and "tokenizer.ggml.merges" not in metadata
        merges = _merges_by_score(metadata, texts, types) if has_only_scores else _listed_merges(metadata)
        # A merge that spells a control token would let a user's text produce that token.
        control = {text for text, kind in zip(texts, types, strict=True) if kind == TokenType.CONTROL}
        merges = [(left, right) for left, right in merges if left + right not in control]
        unknown = texts[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
        encoder = _encoder(vocabulary, merges, byte_fallback=True, unk_token=unknown)
        encoder.normalizer = tokenizers.normalizers.Replace(" ", SPACE)
        stages.append(pre_tokenizers.Split(tokenizers.Regex(_word_start(texts)), "merged_with_next"))
    encoder.pre_tokenizer = pre_tokenizers.Sequence(stages)
    return encoder


def _encoder(vocabulary: dict[str, int], merges: Merges, **options: Any) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, **options))
    except Exception as error:  # the library raises a bare Exception
        raise inconsistent("its tokenizer's merges name tokens that it lacks") from error


def _listed_merges(metadata: Mapping[str, Any]) -> Merges:
    return [merge.partition(" ")[::2] for merge in tokenizer_array(metadata, "merges", str)]


def _merges_by_score(metadata: Mapping[str, Any], texts: list[str], types: list[int]) -> Merges:
    """SentencePiece merges the adjacent pair that forms the token with the highest score, whatever the split.

    Among equal scores it takes the leftmost pair, which is the one whose left part has grown the longest.
    """
    scores = tokenizer_array(metadata, "scores", float)
    if len(scores) != len(texts):
        raise inconsistent(f"its {len(texts)} tokens do not match their scores")
    pieces = {text: score for text, kind, score in zip(texts, types, scores, strict=True) if kind == TokenType.NORMAL}
    if len(set(pieces.values())) == 1:  # llama.cpp's converter writes a placeholder if it has no tokenizer.model
        pieces = {text: -rank for rank, text in enumerate(pieces)}
    ranked = [
        (-score, -cut, -len(text), text[:cut], text[cut:])
        for text, score in pieces.items()
        if len(text) <= _MAX_PIECE_CHARACTERS
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    ]
    return [merge[3:] for merge in sorted(ranked)]


def _word_start(texts: list[str]) -> str:
    """Returns a regex for the spaces that no token joins to the text before them.

    Splitting there changes no result. It keeps BPE's priority queue to one word, and lets its cache of words work.
    """
    inner = (text for text in texts if SPACE in text[1:])
    before_space = {left for text in inner for left, right in pairwise(text) if right == SPACE}
    escaped = "".join(rf"\x{{{ord(character):x}}}" for character in sorted(before_space | {SPACE}))
    return f"(?<![{escaped}]){SPACE}"
