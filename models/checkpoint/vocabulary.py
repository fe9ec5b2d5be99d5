"""Converts a Hugging Face checkpoint's tokenizer files to GGUF's tokenizer keys."""

import re
from pathlib import Path
from typing import Any

from gguf import SpecialVocab, TokenType

from luce.errors import LuceError
from luce.models.checkpoint.config import read_json
from luce.models.text.pretokenizers import CONTRACTION, DIGIT, GPT2_WORDS, LINE_ENDS, PRE_TOKENIZERS, SPACE
from luce.models.text.special_tokens import END_OF_TURN_TOKENS
from luce.models.text.tokenizer import BYTE_TOKEN, RSTRIP_TOKENS_KEY

TEMPLATE = "chat_template.jinja"
# Gemma flags these tokens as special, but they are part of a reply's text.
NON_CONTROL_TOKENS = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)
# Control tokens are written between bars. DeepSeek's bars are the full-width U+FF5C.
_CONTROL_TOKEN = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>")
# These normalizers are how transformers writes SentencePiece's escaping of spaces, and its dummy prefix.
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_DUMMY_PREFIX = {"type": "Prepend", "prepend": SPACE}
# tiktoken spells some alternatives differently, with the same matches. LFM2.5's tokenizer.json has these.
_RESPELLINGS = {
    "'(?i:[sdmt]|ll|ve|re)|": f"{CONTRACTION}|",
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
}


def vocabulary_metadata(folder: Path, vocab: int) -> dict[str, Any]:
    """`vocab` is the number of embeddings, which may exceed the number of tokens."""
    tokenizer = read_json(folder / "tokenizer.json")
    special = SpecialVocab(folder, load_merges=True, special_token_types=("bos", "eos"), n_vocab=vocab)
    adds_bos = special.add_special_token.get("bos", False)
    pre_tokenizer_keys = _pre_tokenizer_keys(tokenizer, adds_bos=adds_bos)
    byte_fallback = tokenizer["model"].get("byte_fallback")
    entries = {
        token: (text, TokenType.BYTE if byte_fallback and BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL)
        for text, token in tokenizer["model"]["vocab"].items()
    }
    # Gemma 3 also lists its runs of SPACE as added tokens, but only merges can reach those from real spaces.
    added_tokens = [added for added in tokenizer["added_tokens"] if not (byte_fallback and _is_spaces(added))]
    # Gemma 3 1B's tokenizer has an image token for which the model has no embedding.
    added_tokens = [added for added in added_tokens if added["id"] < vocab or not added["special"]]
    entries |= {added["id"]: (added["content"], _type_of(added)) for added in added_tokens}
    if max(entries) >= vocab:
        raise ValueError(f"its tokenizer has {max(entries) + 1} tokens for {vocab} embeddings")
    table = [entries.get(token) or (f"[PAD{token}]", TokenType.UNUSED) for token in range(vocab)]

    settings = {
        "tokens": [text for text, _ in table],
        "token_type": [int(token_type) for _, token_type in table],
        "merges": special.merges,
        "add_bos_token": adds_bos,
        **{f"{role}_token_id": token for role, token in special.special_token_ids.items()},
        **pre_tokenizer_keys,
    }
    if settings["model"] == "llama":
        settings["scores"] = _scores(settings["tokens"], special.merges)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    if rstrip_tokens := [added["id"] for added in added_tokens if added.get("rstrip")]:
        metadata[RSTRIP_TOKENS_KEY] = rstrip_tokens
    template = _template(folder, special.chat_template)
    return metadata | ({"tokenizer.chat_template": template} if template else {})


def _is_spaces(added: dict[str, Any]) -> bool:
    return set(added["content"]) == {SPACE}


def _scores(tokens: list[str], merges: list[str]) -> list[float]:
    """llama.cpp merges SentencePiece tokens by score, so each token gets the negated rank of its first merge."""
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(text, len(merges))) for text in tokens]


def _type_of(added: dict[str, Any]) -> TokenType:
    """The `special` flag is not enough: Qwen, DeepSeek and Laguna each leave some control tokens unflagged."""
    text = added["content"]
    control = added["special"] or text in END_OF_TURN_TOKENS or _CONTROL_TOKEN.fullmatch(text)
    return TokenType.CONTROL if control and text not in NON_CONTROL_TOKENS else TokenType.USER_DEFINED


def _template(folder: Path, configured: Any) -> Any:
    """The template file takes precedence, as in transformers. Laguna's tokenizer_config.json only includes the file."""
    if (folder / TEMPLATE).is_file():
        return (folder / TEMPLATE).read_text(encoding="utf-8")
    if isinstance(configured, list):
        return {choice["name"]: choice["template"] for choice in configured}.get("default")
    return configured


def _pre_tokenizer_keys(tokenizer: dict[str, Any], *, adds_bos: bool) -> dict[str, Any]:
    """Returns the GGUF keys that say how text is normalized and split before BPE."""
    model, normalizers = tokenizer["model"], _steps(tokenizer["normalizer"], "normalizers")
    steps = _steps(tokenizer["pre_tokenizer"], "pretokenizers")
    keys = None
    if model.get("type", "BPE") == "BPE":
        is_byte_level = bool(steps) and steps[-1]["type"] == "ByteLevel"
        if not is_byte_level:
            keys = _sentencepiece_keys(normalizers, steps)
        elif all(step["type"] == "NFC" for step in normalizers):
            keys = _byte_level_keys(tokenizer, steps, adds_bos=adds_bos, nfc=bool(normalizers))
    if keys is None:
        supported = ", ".join([*PRE_TOKENIZERS, "gemma4", "SentencePiece's BPE"])
        raise LuceError(f"the checkpoint's tokenizer is of an unknown kind; use a model with one of {supported}")
    return keys


def _sentencepiece_keys(normalizers: list[dict[str, Any]], steps: list[dict[str, Any]]) -> dict[str, Any] | None:
    # Gemma's normalizer replaces every space, so its pre-tokenizer, which splits at spaces, has no effect.
    if normalizers == [_ESCAPE_SPACES] and all(step.get("pattern") == {"String": " "} for step in steps):
        return {"model": "gemma4", "add_bos_token": True, "add_space_prefix": False}
    keys = {"model": "llama", "pre": "default"}
    if normalizers == [_DUMMY_PREFIX, _ESCAPE_SPACES] and not steps:
        return keys | {"add_space_prefix": True}
    match steps:
        case [{"type": "Metaspace", "replacement": replacement, "prepend_scheme": scheme, "split": False}]:
            if replacement == SPACE and not normalizers:
                return keys | {"add_space_prefix": scheme != "never", "metaspace.prepend_scheme": scheme}
    return None


def _byte_level_keys(
    tokenizer: dict[str, Any], steps: list[dict[str, Any]], *, adds_bos: bool, nfc: bool
) -> dict[str, Any] | None:
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    # Some of Mistral's tokenizer.json files have Llama 3's regex by mistake. transformers calls it `fix_mistral_regex`.
    is_mistral = any(added["content"] == "[TOOL_CALLS]" for added in tokenizer["added_tokens"])
    if is_mistral and patterns == PRE_TOKENIZERS["llama-bpe"].patterns:
        patterns = PRE_TOKENIZERS["tekken"].patterns
    ignore_merges = tokenizer["model"].get("ignore_merges", False)
    # Several names share a regex, and differ in `ignore_merges` or only in the BOS.
    differences = {
        name: (known.ignore_merges != ignore_merges, known.adds_bos != adds_bos)
        for name, known in PRE_TOKENIZERS.items()
        if known.patterns == patterns
    }
    if not differences:
        return None
    name = min(differences, key=differences.__getitem__)
    keys = {"model": "gpt2", "pre": name, "normalizer.nfc": nfc}
    return keys if PRE_TOKENIZERS[name].ignore_merges == ignore_merges else keys | {"ignore_merges": ignore_merges}


def _respelled(pattern: str) -> str:
    for theirs, ours in _RESPELLINGS.items():
        pattern = pattern.replace(theirs, ours)
    # After `\s+(?!\S)` has failed, only one white space character can be left.
    return f"{pattern}+" if pattern.endswith(r"|\s+(?!\S)|\s") else pattern


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return list(stage.get(key, [stage])) if stage else []


def _patterns(step: dict[str, Any]) -> list[str | None]:
    """Returns the regexes that are equivalent to a pre-tokenizer step, or [None] if the step has no equivalent."""
    match step:
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [_respelled(pattern)]  # a pattern for words leaves nothing between its matches
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}:
            expected = "MergedWithNext" if pattern == LINE_ENDS else "Isolated"
            return [_respelled(pattern) if behavior == expected else None]
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2_WORDS] if step.get("use_regex", True) else []
    return [None]
