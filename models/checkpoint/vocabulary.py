"""A checkpoint's tokenizer files, as GGUF's tokenizer keys."""

from pathlib import Path
from typing import Any

from gguf import SpecialVocab, TokenType

from luce.errors import LuceError
from luce.models.checkpoint.config import read_json
from luce.models.splitters import DIGIT, GPT2_WORDS, SPLITTERS


def vocabulary_metadata(folder: Path, vocab: int) -> dict[str, Any]:
    """`vocab` is the number of embeddings, which may exceed the number of tokens."""
    tokenizer = read_json(folder / "tokenizer.json")
    splitter = _splitter_name(tokenizer)
    entries = {token: (spelling, TokenType.NORMAL) for spelling, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        # Qwen leaves some of its <|marks|> unflagged.
        control = added["special"] or (added["content"].startswith("<|") and added["content"].endswith("|>"))
        entries[added["id"]] = (added["content"], TokenType.CONTROL if control else TokenType.USER_DEFINED)
    if max(entries) >= vocab:
        raise ValueError(f"its tokenizer has {max(entries) + 1} tokens for {vocab} embeddings")
    table = [entries.get(token) or (f"[PAD{token}]", TokenType.UNUSED) for token in range(vocab)]

    special = SpecialVocab(folder, load_merges=True, special_token_types=("bos", "eos"), n_vocab=vocab)
    settings = {
        "model": "gpt2",
        "pre": splitter,
        "tokens": [spelling for spelling, _ in table],
        "token_type": [int(kind) for _, kind in table],
        "merges": special.merges,
        "normalizer.nfc": bool(_steps(tokenizer["normalizer"], "normalizers")),
        "add_bos_token": special.add_special_token.get("bos", False),
        **{f"{role}_token_id": token for role, token in special.special_token_ids.items()},
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    template: Any = special.chat_template
    if isinstance(template, list):
        template = {choice["name"]: choice["template"] for choice in template}.get("default")
    return metadata | ({"tokenizer.chat_template": template} if template else {})


def _splitter_name(tokenizer: dict[str, Any]) -> str:
    steps = _steps(tokenizer["pre_tokenizer"], "pretokenizers")
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    byte_level_bpe = tokenizer["model"].get("type", "BPE") == "BPE" and steps and steps[-1]["type"] == "ByteLevel"
    if byte_level_bpe and all(step["type"] == "NFC" for step in _steps(tokenizer["normalizer"], "normalizers")):
        for name, splitter in SPLITTERS.items():
            if splitter.patterns == patterns:
                return name
    raise LuceError(f"the checkpoint's tokenizer is of an unknown kind; use a model with one of {', '.join(SPLITTERS)}")


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return list(stage.get(key, [stage])) if stage else []


def _patterns(step: dict[str, Any]) -> list[str | None]:
    """The regular expressions that do what the step does; None where there is none."""
    match step:
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return [pattern]
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2_WORDS] if step.get("use_regex", True) else []
    return [None]
