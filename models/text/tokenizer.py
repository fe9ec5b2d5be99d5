"""Tokenizes and detokenizes text with the vocabulary in a GGUF header."""

import codecs
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.modeling.reader import inconsistent
from luce.models.text.bpe import bpe_model, pre_tokenizer_of, tokenizer_array
from luce.models.text.conventions import conventions_of
from luce.models.text.dummy import dummy_tokenizer_metadata
from luce.models.text.fim import fim_tokens
from luce.models.text.pretokenizers import SENTENCEPIECE, SPACE
from luce.models.text.special_tokens import any_of, end_of_turn_tokens, message_tokens
from luce.progress import notice_once

# This key lists further end tokens. Ollama writes it too.
EOS_TOKENS_KEY = "tokenizer.ggml.eos_token_ids"
# This key lists the special tokens that absorb the white space after them in a prompt. It is luce's own.
RSTRIP_TOKENS_KEY = "tokenizer.ggml.rstrip_token_ids"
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

    A user-defined token that has one of the `control_texts` becomes a control token.
    """

    def __init__(self, header: Header, control_texts: Iterable[str] = ()) -> None:
        metadata = tokenizer_metadata(header)
        pre_tokenizer = pre_tokenizer_of(metadata)
        self._byte_of = BYTES if pre_tokenizer.byte_level else {SPACE: b" "}
        self._token_texts: list[str] = tokenizer_array(metadata, "tokens", str)
        self._types: list[int] = list(tokenizer_array(metadata, "token_type", int))
        self.vocab = len(self._token_texts)
        embedding = header.tensors.get("token_embd.weight")
        if len(self._types) != self.vocab or (embedding and embedding.shape[0] < self.vocab):
            raise inconsistent(f"its {self.vocab} tokens do not match their types or the embedding table")
        vocabulary = {text: token for token, text in enumerate(self._token_texts)}

        conventions = conventions_of(header.architecture, pre_tokenizer, vocabulary)
        for number, kind in conventions.token_types.items():
            self._types[number] = kind
        turn_ends = {vocabulary[text] for text in end_of_turn_tokens(vocabulary)}
        within_reply = {vocabulary[text] for text in message_tokens(vocabulary)}
        named = {token for role in ("eos", "eot", "eom") if (token := token_id(metadata, role)) is not None}
        self.stop_tokens = frozenset(turn_ends | named | self._listed(metadata, EOS_TOKENS_KEY)) - within_reply
        # Some files type these tokens as text, which would let a user's message end its own turn.
        for token in turn_ends | within_reply:
            self._types[token] = TokenType.CONTROL
        self.fim = fim_tokens(partial(token_id, metadata), vocabulary.get)
        for token in (*(self.fim or ()), *map(vocabulary.get, control_texts)):
            # Early files of Qwen2.5-Coder and DeepSeek type these as text too, which llama.cpp also corrects.
            if token is not None and self._types[token] == TokenType.USER_DEFINED:
                self._types[token] = TokenType.CONTROL
        self._bpe = bpe_model(metadata, self._token_texts, self._types, pre_tokenizer)

        control, user_defined = self._of_type(TokenType.CONTROL), self._of_type(TokenType.USER_DEFINED)
        self._special = control | user_defined
        self._any_special, self._any_user_defined = any_of(self._special), any_of(user_defined)
        self._any_escaped = self._any_special if conventions.escapes_user_defined else any_of(control)

        adds_bos = conventions.always_adds_bos or metadata.get("tokenizer.ggml.add_bos_token", pre_tokenizer.adds_bos)
        self._bos = token_id(metadata, "bos") if adds_bos else None
        is_sentencepiece = pre_tokenizer is SENTENCEPIECE
        # SentencePiece's dummy prefix is a space before the text, which makes its first word look like any other.
        self.adds_dummy_prefix = is_sentencepiece and bool(metadata.get("tokenizer.ggml.add_space_prefix", True))
        self._metaspace_scheme = metadata.get("tokenizer.ggml.metaspace.prepend_scheme")
        self._rstrip_tokens = self._listed(metadata, RSTRIP_TOKENS_KEY)
        if (kept := conventions.rstrip_all_but) and not self._rstrip_tokens:
            self._rstrip_tokens = {token for text, token in self._special.items() if text not in kept}

    def encode(self, text: str, *, control: bool = True, as_prompt: bool = False) -> list[int]:
        """With `control=False`, a control token's text is tokenized as ordinary text.

        The tokens decode to the same text, so they can continue other tokens.
        `as_prompt` applies the model's own rules for white space instead: the dummy prefix, and `rstrip`.
        """
        _check_length(text)
        # `split` puts the matches at the odd indices.
        pieces = (self._any_special if control else self._any_user_defined).split(text)
        special = [self._special[piece] for piece in pieces[1::2]]
        plain = [SURROGATES.sub("\ufffd", piece.replace(ESCAPE_MARKER, "")) for piece in pieces[::2]]
        if as_prompt:
            plain = list(map(self._spaced_for_prompt, [None, *special], plain))
        # The batch call releases the GIL and computes no offsets.
        distinct = list(dict.fromkeys(plain))
        encoded = {piece: each.ids for piece, each in zip(distinct, self._bpe.encode_batch_fast(distinct), strict=True)}
        tokens = list(encoded[plain[0]])
        for token, piece in zip(special, plain[1:], strict=True):
            tokens += (token, *encoded[piece])
        return tokens

    def special_token(self, text: str) -> int | None:
        """Returns the control token or user-defined token that has this text."""
        return self._special.get(text)

    def encode_with_starts(self, text: str) -> tuple[list[int], list[int]]:
        """Returns the tokens and the character offset at which each token starts. No special token is matched."""
        _check_length(text)
        [encoding] = self._bpe.encode_batch([SURROGATES.sub("\ufffd", text)])
        return encoding.ids, [start for start, _ in encoding.offsets]

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes the text, and prepends a BOS if the model needs one and the text does not start with one."""
        tokens = self.encode(text, as_prompt=True)
        return tokens if self._bos is None or tokens[:1] == [self._bos] else [self._bos, *tokens]

    def escape(self, text: str) -> str:
        """Marks the text so that `encode` finds no control token in it, even after a template has embedded it."""
        pieces, done = [], 0
        # Two spellings may overlap, as DSML's does with itself, so each search resumes inside the last match.
        while match := self._any_escaped.search(text, done):
            pieces.append(text[done : match.start() + 1])
            done = match.start() + 1
        return ESCAPE_MARKER.join([*pieces, text[done:]])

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

    def _spaced_for_prompt(self, previous: int | None, text: str) -> str:
        """`previous` is the special token before the text."""
        if previous in self._rstrip_tokens:
            text = text.lstrip()
        # transformers' Metaspace never doubles a space, and its scheme `first` adds none after a special token.
        scheme = self._metaspace_scheme
        is_exempt = scheme is not None and (
            text.startswith((" ", SPACE)) or (scheme == "first" and previous is not None)
        )
        return f" {text}" if text and self.adds_dummy_prefix and not is_exempt else text

    def _listed(self, metadata: Mapping[str, Any], key: str) -> set[int]:
        listed = metadata.get(key)
        tokens = listed if isinstance(listed, list) else ()
        return {token for token in tokens if type(token) is int and 0 <= token < self.vocab}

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
