"""Finds a vocabulary's fill-in-the-middle (FIM) tokens."""

from collections.abc import Callable
from typing import NamedTuple

# Each token has its roles in the header's `tokenizer.ggml.ROLE_token_id`, and then its spellings.
# Most files name no FIM token, so the spellings decide: those of Qwen, StarCoder and Granite, DeepSeek, and GLM.
_TOKENS = (
    (
        ("fim_pre", "prefix"),
        ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<\uff5cfim\u2581begin\uff5c>", "<|code_prefix|>"),
    ),
    (
        ("fim_suf", "suffix"),
        ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<\uff5cfim\u2581hole\uff5c>", "<|code_suffix|>"),
    ),
    (
        ("fim_mid", "middle"),
        ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<\uff5cfim\u2581end\uff5c>", "<|code_middle|>"),
    ),
    (("fim_pad",), ("<|fim_pad|>", "<fim_pad>", "<fim-pad>")),
    (("fim_rep",), ("<|repo_name|>", "<|fim_repo|>", "<reponame>", "<fim-repo>")),
    (("fim_sep",), ("<|file_sep|>",)),
)


class FimTokens(NamedTuple):
    prefix: int
    suffix: int
    middle: int
    pad: int | None
    repository: int | None
    file_separator: int | None

    @property
    def stop_tokens(self) -> frozenset[int]:
        """A model that has finished the middle may go on to the next file, in place of sampling EOS."""
        return frozenset(token for token in (self.pad, self.repository, self.file_separator) if token is not None)


def fim_tokens(by_role: Callable[[str], int | None], by_text: Callable[[str], int | None]) -> FimTokens | None:
    """Returns None unless the vocabulary has the prefix, the suffix and the middle token."""
    prefix, suffix, middle, pad, repository, separator = (
        next((token for token in (*map(by_role, roles), *map(by_text, texts)) if token is not None), None)
        for roles, texts in _TOKENS
    )
    if prefix is None or suffix is None or middle is None:
        return None
    return FimTokens(prefix, suffix, middle, pad, repository, separator)
