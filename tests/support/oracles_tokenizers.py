"""Tokenizers for the tiny oracle models: made-up vocabularies, saved in the form that each family publishes."""

import json

from support.oracles import llama_source

TEXT = "the quick brown fox jumps over the lazy dog;\r\n\r\nand then the other foxes jump over those 1234 dogs;\r\n"
TEMPLATE = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SINGLE_DIGITS, _THREE_DIGITS = (_WORDS.replace("NUMBER", number) for number in (r"\p{N}", r"\p{N}{1,3}"))
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+SUFFIX|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*SUFFIX"
    r"|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K = _CASED_WORDS.replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("NUMBER", r"\p{N}{1,3}")
_TEKKEN = _CASED_WORDS.replace("SUFFIX", "").replace("NUMBER", r"\p{N}")
_LFM2 = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s"
# The arguments of each Split step, by `tokenizer.ggml.pre`. With no step, ByteLevel applies GPT-2's regex.
SPLITS = {
    "gpt-2": [],
    "dbrx": [(_THREE_DIGITS, "removed", True)],
    "glm4": [(_THREE_DIGITS, "isolated")],
    "gpt-4o": [(_O200K, "isolated")],
    "llama4": [(_O200K, "isolated")],
    "lfm2": [(_LFM2, "isolated")],
    "pixtral": [(_TEKKEN, "isolated")],
    "tekken": [(_TEKKEN, "isolated")],
    "laguna": [(r"(?:\r?\n)+(?!\r?\n)", "merged_with_next"), (_SINGLE_DIGITS, "isolated")],
    "llama-bpe": [(_THREE_DIGITS, "isolated")],
    "qwen2": [(_SINGLE_DIGITS, "isolated")],
    "smaug-bpe": [(_THREE_DIGITS, "isolated")],
}
_WITH_BOS = ("llama-bpe", "lfm2", "pixtral", "tekken")
_IGNORING_MERGES = (*_WITH_BOS, "smaug-bpe", "glm4", "gpt-4o", "llama4")
# llama.cpp's converters look these tokens up.
_SPECIAL_TOKENS = {"glm4": ["[gMASK]", "<|user|>", "<|observation|>"], "llama4": ["<|eot|>"]}


def vocabulary_file(name):
    return llama_source() / "models" / f"ggml-vocab-{name}.gguf"


def llama_vocabulary_cases(name):
    """Returns llama.cpp's test texts for one of its vocabulary files, and their tokens."""
    path, between = vocabulary_file(name), "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(between).split(between)
    return texts, [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]


def write_tokenizer(folder, pre_tokenizer, vocab, text=TEXT):
    """`pre_tokenizer` is a key of SPLITS, "gemma4", or one of the SentencePiece kinds "gemma3" and "llama2"."""
    if pre_tokenizer in ("gemma3", "llama2"):
        tokenizer = _sentencepiece(folder, pre_tokenizer, vocab, text)
    else:
        tokenizer = _gemma4(vocab) if pre_tokenizer == "gemma4" else _byte_level(pre_tokenizer, text, vocab)
    tokenizer.chat_template = TEMPLATE
    if pre_tokenizer == "laguna":
        tokenizer.add_tokens(["</assistant>"])
    tokenizer.save_pretrained(folder)
    changes = {
        "laguna": {"chat_template": "{% include 'chat_template.jinja' %}"},
        "dbrx": {"tokenizer_class": "GPT2Tokenizer"},
        "gpt-4o": {"tokenizer_class": "GPT2Tokenizer"},
    }
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes.get(pre_tokenizer, {})))


def _byte_level(name, text, vocab):
    from tokenizers import ByteLevelBPETokenizer, Regex
    from tokenizers.normalizers import NFC
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    if SPLITS[name]:
        steps = [Split(Regex(pattern), *options) for pattern, *options in SPLITS[name]]
        trained.pre_tokenizer = Sequence([*steps, ByteLevel(add_prefix_space=False, use_regex=False)])
    if name == "qwen2":
        trained.normalizer = NFC()
    trained.train_from_iterator([text], vocab_size=300 if text == TEXT else vocab - 8, show_progress=False)
    trained.model.ignore_merges = name in _IGNORING_MERGES
    special = {"eos_token": "<|im_end|>"}
    if name in _WITH_BOS:
        bos = special["bos_token"] = "<|begin_of_text|>"
        trained.add_special_tokens([bos])
        trained.post_processor = TemplateProcessing(f"{bos} $A", special_tokens=[(bos, trained.token_to_id(bos))])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, **special)
    tokenizer.add_tokens(["<think>", "<|fim_pad|>", "<|endoftext|>", *_SPECIAL_TOKENS.get(name, [])])
    return tokenizer


def _sentencepiece(folder, name, vocab, text):
    """Trains a tokenizer.model, which llama.cpp's converter reads, and derives transformers' tokenizer from it."""
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
    from transformers import GemmaTokenizer, LlamaTokenizer
    from transformers.tokenization_utils_base import generate_merges

    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": vocab, "hard_vocab_limit": False}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    options |= {"allow_whitespace_only_pieces": True, "split_digits": True}
    turns = ["<start_of_turn>", "<end_of_turn>"]
    if name == "gemma3":
        options |= {"add_dummy_prefix": False, "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
        options |= {"eos_piece": "<eos>", "bos_piece": "<bos>", "control_symbols": ["<mask>", *turns]}
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(sentence_iterator=iter(text.splitlines()), model_writer=file, **options)
    model = SentencePieceProcessor(str(folder / "tokenizer.model"))
    numbered = {model.id_to_piece(token): token for token in range(model.vocab_size())}
    merges = generate_merges(numbered, {piece: model.get_score(token) for piece, token in numbered.items()})
    if name == "gemma3":
        return GemmaTokenizer(vocab=numbered, merges=merges, extra_special_tokens=turns)
    return LlamaTokenizer(vocab=numbered, merges=merges, add_bos_token=True)


def _gemma4(vocab):
    """The vocabulary has a token for every embedding, because the converter drops embeddings that have none."""
    from transformers import GemmaTokenizer

    special = ["<|turn>", "<turn|>", "<|channel>", "<|tool_response>", '<|"|>']
    merges = [("t", "h"), ("th", "e"), ("\u2581", "the"), ("o", "x"), ("\n", "\n")]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *special, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*sorted(set(TEXT.replace(" ", "\u2581"))), *map("".join, merges)]
    tokens += [f"<unused{index}>" for index in range(len(tokens), vocab)]
    numbered = {token: number for number, token in enumerate(tokens)}
    return GemmaTokenizer(vocab=numbered, merges=merges, extra_special_tokens=special)
