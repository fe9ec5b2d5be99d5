"""Grammar-constrained decoding through llguidance. Each output of a pass gets a bitmask of the allowed tokens."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from luce.codegen.plan import ceil_div
from luce.engine.scheduling.requests import Grammar
from luce.models.gguf.header import Header
from luce.models.text.tokenizer import Tokenizer

Masks = NDArray[np.uint32]

_COMPILER_THREADS = 4
# llguidance recurses through a schema, and a stack overflow would end the process.
# The server has compiled each grammar in a worker first, on a stack of this size.
CHECKED_STACK_BYTES = 8 * 2**20


class Constraint:
    """One reply's state in its grammar. Once the grammar is complete, only a stop token may follow."""

    def __init__(self, matcher: LLMatcher, vocab: int) -> None:
        self._matcher, self._words = matcher, ceil_div(vocab, 32)

    @property
    def error(self) -> str:
        """The error is empty unless the grammar has proved too complex to follow."""
        return self._matcher.get_error()

    def advance(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)

    def masks(self, tokens: Sequence[int] = (0,), parents: Sequence[int] = (-1,)) -> Masks:
        """Returns a mask for each node of a tree whose root is the reply's last token.

        A node that the grammar forbids can never be accepted, so it gets the root's mask, to no effect.
        """
        matcher, masks = self._matcher, [self._mask()] * len(tokens)
        children: list[list[int]] = [[] for _ in tokens]
        for node in range(1, len(tokens)):
            children[parents[node]].append(node)

        def visit(parent: int) -> None:
            for node in () if matcher.is_stopped() else children[parent]:
                if masks[parent][tokens[node] // 32] >> tokens[node] % 32 & 1:
                    matcher.consume_token(tokens[node])
                    masks[node] = self._mask()
                    visit(node)
                    matcher.rollback(1)

        visit(0)
        return np.stack(masks)

    def _mask(self) -> Masks:
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint32, self._words)


class Grammars:
    """Compiles grammars. The first one also indexes the vocabulary, which takes a second or two."""

    def __init__(self, header: Header, vocab: int) -> None:
        self._header, self._vocab = header, vocab
        self._threads = ThreadPoolExecutor(_COMPILER_THREADS, "grammar")
        self._indexing = threading.Lock()

    def compile_in_background(self, grammar: Grammar) -> Future[Constraint]:
        """llguidance releases the GIL while it compiles, so other requests go on decoding."""
        default_size = threading.stack_size(8 * CHECKED_STACK_BYTES)
        try:
            return self._threads.submit(self.constraint, grammar)
        finally:
            threading.stack_size(default_size)

    def constraint(self, grammar: Grammar) -> Constraint:
        with self._indexing:
            tokenizer, indexed = self._tokenizers
        matcher = LLMatcher(indexed, LLMatcher.grammar_from_lark(grammar.lark), log_level=0)
        constraint = Constraint(matcher, self._vocab)
        constraint.advance(tokenizer.encode(grammar.written, control=grammar.has_control_tokens))
        return constraint

    @cached_property
    def _tokenizers(self) -> tuple[Tokenizer, LLTokenizer]:
        tokenizer = Tokenizer(self._header)
        vocabulary = _Vocabulary(tokenizer, self._vocab)
        return tokenizer, LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)


class _Vocabulary:
    """The tokenizer, in the form that llguidance asks for. A grammar allows a token with no text only by its id."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self.ends = tokenizer, sorted(tokenizer.stop_tokens)
        self.eos_token_id = self.ends[0]
        pieces = [b"" if token in tokenizer.stop_tokens else tokenizer.piece(token) for token in range(size)]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(pieces)]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, control=False)
