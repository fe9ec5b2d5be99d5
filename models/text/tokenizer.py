"""Tokenizes and detokenizes text with the BPE vocabulary in a GGUF header."""

import codecs
import re
import reprlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import tokenizers
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from tokenizers import pre_tokenizers

from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.modeling.reader import inconsistent
from luce.models.text.dummy import dummy_tokenizer_metadata
from luce.models.text.fim import fim_tokens
from luce.models.text.pretokenizers import GEMMA4, LINE_ENDS, PRE_TOKENIZERS, SPACE, PreTokenizer
from luce.progress import notice_once

# A header names one EOS token, but models end a turn with any of these tokens.
END_OF_TURN_TOKENS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "</assistant>",
)
# This key lists further end tokens. Ollama writes it too.
EOS_TOKENS_KEY = "tokenizer.ggml.eos_token_ids"
# This is about a million tokens. The pre-tokenizers' regex engine aborts on ten million spaces in a row.
MAX_CHARACTERS = 2**22
# `escape` inserts this character into a control token's text. It is a lone surrogate, so no valid text contains it.
ESCAPE_MARKER = "\udbff"
SURROGATES = re.compile("[\ud800-\udfff]")
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
BYTES = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}


def tokenizer_metadata(header: Header) -> Mapping[str, Any]:
    """Returns the header's metadata, or the dummy tokenizer's if the file declares that it has no tokenizer."""
    if header.metadata.get("tokenizer.ggml.model") != "none" or "token_embd.weight" not in header.tensors:
        return header.metadata
    notice_once("This file has no tokenizer, so a dummy tokenizer is used: the generated text means nothing.")
    return dummy_tokenizer_metadata(header.tensors["token_embd.weight"].shape[0])


def token_id(metadata: Mapping[str, Any], role: str) -> int | None:
    """Returns the token that the header names for a role such as `bos` or `eos`."""
    token = metadata.get(f"tokenizer.ggml.{role}_token_id")
    tokens = metadata.get("tokenizer.ggml.tokens")
    return token if type(token) is int and isinstance(tokens, list) and 0 <= token < len(tokens) else None


class Tokenizer:
    """GGUF has two types of special token.

    Control tokens, such as <|im_end|>, delimit the turns of a conversation and decode to nothing by default.
    User-defined tokens, such as <think>, are part of the text.
    """

    def __init__(self, header: Header) -> None:
        metadata = tokenizer_metadata(header)
        pre_tokenizer = _pre_tokenizer(metadata)
        self._byte_of = BYTES if pre_tokenizer.byte_level else {SPACE: b" "}
        self._token_texts: list[str] = _array(metadata, "tokens", str)
        self._types: list[int] = _array(metadata, "token_type", int)
        self.vocab = len(self._token_texts)
        embedding = header.tensors.get("token_embd.weight")
        if len(self._types) != self.vocab or (embedding and embedding.shape[0] < self.vocab):
            raise inconsistent(f"its {self.vocab} tokens do not match their types or the embedding table")
        self._bpe = _bpe_model(metadata, self._token_texts, pre_tokenizer)

        # Some files type an end-of-turn token as text, which would let a user's message end its own turn.
        self._types = list(self._types)
        for text in END_OF_TURN_TOKENS:
            if (token := self._bpe.token_to_id(text)) is not None:
                self._types[token] = TokenType.CONTROL
        self.fim = fim_tokens(partial(token_id, metadata), self._bpe.token_to_id)
        for token in self.fim or ():
            # Early files of Qwen2.5-Coder and DeepSeek type these as text too, which llama.cpp also corrects.
            if token is not None and self._types[token] == TokenType.USER_DEFINED:
                self._types[token] = TokenType.CONTROL
        control, user_defined = self._of_type(TokenType.CONTROL), self._of_type(TokenType.USER_DEFINED)
        self._special = control | user_defined
        self._any_control, self._any_user_defined = _any_of(control), _any_of(user_defined)
        self._any_special = _any_of(self._special)

        stops = [token_id(metadata, role) for role in ("eos", "eot", "eom")]
        stops += [self._special.get(text) for text in END_OF_TURN_TOKENS]
        if isinstance(listed := metadata.get(EOS_TOKENS_KEY), list):
            stops += [token for token in listed if type(token) is int and 0 <= token < self.vocab]
        self.stop_tokens = frozenset(token for token in stops if token is not None)
        # Gemma needs a BOS, whatever its file says.
        adds_bos = pre_tokenizer is GEMMA4 or metadata.get("tokenizer.ggml.add_bos_token", pre_tokenizer.adds_bos)
        self._bos = token_id(metadata, "bos") if adds_bos else None

    def encode(self, text: str, *, control: bool = True) -> list[int]:
        """With `control=False`, a control token's text is tokenized as ordinary text."""
        _check_length(text)
        tokens: list[int] = []
        special = self._any_special if control else self._any_user_defined
        for index, piece in enumerate(special.split(text)):
            if index % 2:  # `split` puts the matches at the odd indices
                tokens.append(self._special[piece])
            elif piece:
                plain = SURROGATES.sub("\ufffd", piece.replace(ESCAPE_MARKER, ""))
                # The batch call releases the GIL and computes no offsets.
                [encoding] = self._bpe.encode_batch_fast([plain])
                tokens += encoding.ids
        return tokens

    def encode_with_starts(self, text: str) -> tuple[list[int], list[int]]:
        """Returns the tokens and the character offset at which each token starts. No special token is matched."""
        _check_length(text)
        [encoding] = self._bpe.encode_batch([SURROGATES.sub("\ufffd", text)])
        return encoding.ids, [start for start, _ in encoding.offsets]

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes the text, and prepends a BOS if the model needs one and the text does not start with one."""
        tokens = self.encode(text)
        return tokens if self._bos is None or tokens[:1] == [self._bos] else [self._bos, *tokens]

    def escape(self, text: str) -> str:
        """Marks the text so that `encode` finds no control token in it, even after a template has embedded it."""
        return self._any_control.sub(lambda match: match[0][:1] + ESCAPE_MARKER + match[0][1:], text)

    def piece(self, token: int, *, control: bool = False) -> bytes:
        """Returns a token's bytes, which may be part of a character. A control token is empty unless `control`."""
        kind = self._types[token] if 0 <= token < self.vocab else TokenType.UNUSED  # embeddings may be padded
        if kind == TokenType.NORMAL:
            return b"".join(self._byte_of.get(letter) or letter.encode() for letter in self._token_texts[token])
        if kind == TokenType.BYTE and (byte := BYTE_TOKEN.fullmatch(self._token_texts[token])):
            return bytes.fromhex(byte[1])
        is_visible = kind == TokenType.USER_DEFINED or (control and kind == TokenType.CONTROL)
        return self._token_texts[token].encode() if is_visible else b""

    def decode(self, tokens: Iterable[int], *, control: bool = False) -> str:
        return b"".join(self.piece(token, control=control) for token in tokens).decode(errors="replace")

    def decoder(self, *, control: bool = False) -> "StreamDecoder":
        return StreamDecoder(self, control=control)

    def _of_type(self, wanted: TokenType) -> dict[str, int]:
        pairs = enumerate(zip(self._token_texts, self._types, strict=True))
        return {text: token for token, (text, kind) in pairs if kind == wanted and text}


class StreamDecoder:
    """Detokenizes incrementally. A UTF-8 character is buffered until its last byte arrives."""

    def __init__(self, tokenizer: Tokenizer, *, control: bool = False) -> None:
        self._tokenizer = tokenizer
        self._control = control
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.piece(token, control=self._control))

    def flush(self) -> str:
        """Ends the stream: an unfinished character becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)


def _check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise LuceError(f"the text has {len(text):,} characters; shorten it to {MAX_CHARACTERS:,}")


def _pre_tokenizer(metadata: Mapping[str, Any]) -> PreTokenizer:
    kind, name = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")
    if kind == "gemma4":
        return GEMMA4
    if kind != "gpt2":
        raise LuceError(
            f"the model's tokenizer is {reprlib.repr(kind)}; use a model with byte-level BPE ('gpt2') or Gemma 4's"
        )
    if not isinstance(name, str) or name not in PRE_TOKENIZERS:
        known = ", ".join(PRE_TOKENIZERS)
        raise LuceError(f"unknown pre-tokenizer {reprlib.repr(name)}; use a model with one of {known}")
    return PRE_TOKENIZERS[name]


def _array(metadata: Mapping[str, Any], name: str, kind: type) -> list[Any]:
    values = metadata.get(f"tokenizer.ggml.{name}")
    if not isinstance(values, list) or not values or type(values[0]) is not kind:  # a GGUF array has one element type
        raise inconsistent(f"tokenizer.ggml.{name} is missing or of the wrong type")
    return values


def _bpe_model(metadata: Mapping[str, Any], texts: list[str], pre_tokenizer: PreTokenizer) -> tokenizers.Tokenizer:
    vocabulary = {text: token for token, text in enumerate(texts)}
    merges = [merge.partition(" ")[::2] for merge in _array(metadata, "merges", str)]
    ignore_merges, byte_fallback = pre_tokenizer.ignore_merges, not pre_tokenizer.byte_level
    try:
        model = tokenizers.models.BPE(vocabulary, merges, ignore_merges=ignore_merges, byte_fallback=byte_fallback)
    except Exception as error:  # the library raises a bare Exception
        raise inconsistent("its tokenizer's merges name tokens that it lacks") from error
    encoder = tokenizers.Tokenizer(model)
    if metadata.get("tokenizer.ggml.normalizer.nfc"):
        encoder.normalizer = tokenizers.normalizers.NFC()
    stages: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Split(tokenizers.Regex(pattern), "merged_with_next" if pattern == LINE_ENDS else "isolated")
        for pattern in pre_tokenizer.patterns
    ]
    if pre_tokenizer.byte_level:
        stages.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    else:
        encoder.normalizer = tokenizers.normalizers.Replace(" ", SPACE)
    encoder.pre_tokenizer = pre_tokenizers.Sequence(stages)
    return encoder


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a regex that captures the longest of the texts that starts at a position."""
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")
