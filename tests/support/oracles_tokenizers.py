"""Tokenizers for the small models: made-up vocabularies, saved by transformers as each family's are published."""

import json

TEXT = "the quick brown fox jumps over the lazy dog;\r\n\r\nand then the other foxes jump over those 1234 dogs;\r\n"
TEMPLATE = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# `tokenizer.ggml.pre` -> the arguments of each Split. With none, ByteLevel splits as GPT-2 does.
SPLITS = {
    "gpt-2": [],
    "dbrx": [(_WORDS.replace("NUMBER", r"\p{N}{1,3}"), "removed", True)],
    "laguna": [(r"(?:\r?\n)+(?!\r?\n)", "merged_with_next"), (_WORDS.replace("NUMBER", r"\p{N}"), "isolated")],
}


def write_tokenizer(folder, splitter, vocab):
    tokenizer = _gemma4(vocab) if splitter == "gemma4" else _byte_level(SPLITS[splitter])
    tokenizer.chat_template = TEMPLATE
    if splitter == "laguna":
        tokenizer.add_tokens(["</assistant>"])
    tokenizer.save_pretrained(folder)
    changes = {
        "laguna": {"chat_template": "{% include 'chat_template.jinja' %}"},
        "dbrx": {"tokenizer_class": "GPT2Tokenizer"},
    }
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes.get(splitter, {})))


def _byte_level(splits):
    from tokenizers import ByteLevelBPETokenizer, Regex
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    if splits:
        cuts = [Split(Regex(pattern), *options) for pattern, *options in splits]
        trained.pre_tokenizer = Sequence([*cuts, ByteLevel(add_prefix_space=False, use_regex=False)])
    trained.train_from_iterator([TEXT], vocab_size=300, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<think>", "<|fim_pad|>", "<|endoftext|>"])
    return tokenizer


def _gemma4(vocab):
    """It has a token for every embedding, since the converter drops spare ones."""
    from transformers import GemmaTokenizer

    marks = ["<|turn>", "<turn|>", "<|channel>", "<|tool_response>", '<|"|>']
    merges = [("t", "h"), ("th", "e"), ("\u2581", "the"), ("o", "x"), ("\n", "\n")]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *marks, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*sorted(set(TEXT.replace(" ", "\u2581"))), *map("".join, merges)]
    tokens += [f"<unused{index}>" for index in range(len(tokens), vocab)]
    numbered = {token: number for number, token in enumerate(tokens)}
    return GemmaTokenizer(vocab=numbered, merges=merges, extra_special_tokens=marks)
