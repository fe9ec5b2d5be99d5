"""SentencePiece vocabularies, against llama.cpp, the `sentencepiece` library and the `tokenizers` library."""

import json
from dataclasses import replace
from functools import cache

import pytest
import tokenizers
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from luce.errors import LuceError
from luce.models.checkpoint.vocabulary import vocabulary_metadata
from luce.models.gguf.file import ModelFile
from luce.models.gguf.writing import write_gguf
from luce.models.text.pretokenizers import SPACE
from luce.models.text.tokenizer import MAX_CHARACTERS, Tokenizer
from support.oracles import llama_tokenize
from support.oracles_tokenizers import TEXT, llama_vocabulary_cases, vocabulary_file, write_tokenizer
from support.tiny import tiny_header

PIECES = [" ", "   ", " " * 17, "\n", "\n\n", "\t", "the", " the", "fox", "oooo", "1234", "é", "世界", "🦙", "> </"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=12).map("".join)
CORPUS = f"{TEXT}def f():\n    if x:\n        return  other      foxes  oooooo\n" * 3


@cache
def header_of(name):
    return ModelFile(vocabulary_file(name)).header


@cache
def tokenizer_of(name):
    return Tokenizer(header_of(name))


def changed(header, **changes):
    metadata = header.metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return replace(header, metadata={key: value for key, value in metadata.items() if value is not None})


@pytest.mark.parametrize("name", ["llama-spm", "phi-3"])
def test_llama_cpps_own_test_cases_tokenize_and_detokenize(name):
    (texts, expected), tokenizer = llama_vocabulary_cases(name), tokenizer_of(name)
    assert len(texts) > 40
    assert [tokenizer.encode(text, control=False, as_prompt=True) for text in texts] == expected
    assert [tokenizer.decode(tokens).removeprefix(" ") for tokens in expected] == texts


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "baichuan"])
def test_special_tokens_and_white_space_are_tokenized_as_in_llama_cpp(name):
    texts = ["<s>[INST] Hi [/INST] Yes </s><s>\n x", "<|user|>\n Hi<|end|>\n<|assistant|>\n", CORPUS, "".join(PIECES)]
    texts += [f"a{' ' * count}b" for count in range(70)]
    ours = [tokenizer_of(name).encode(text, as_prompt=True) for text in texts]
    assert ours == llama_tokenize(vocabulary_file(name), texts)


@pytest.mark.slow
def test_gemma_3s_layout_is_tokenized_as_in_llama_cpp(tmp_path):
    """Gemma 3 has nearly the tokens of Gemma 4, with scores, and its runs of white space as user-defined tokens."""
    header = header_of("gemma-4")
    tokens, types = (list(header.metadata[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    for token, text in enumerate(tokens):
        if text != SPACE and set(text) in ({SPACE}, {"\n"}, {"\t"}):
            tokens[token], types[token] = text.replace(SPACE, " "), int(TokenType.USER_DEFINED)
    scores = [-float(token) for token in range(len(tokens))]
    header = changed(header, model="llama", tokens=tokens, token_type=types, scores=scores, merges=None)
    write_gguf(header, tmp_path / "vocab.gguf", lambda _: ())
    texts, tokenizer = [*llama_vocabulary_cases("gemma-4")[0], CORPUS, "<b> </b>" + " " * 70], Tokenizer(header)
    expected = llama_tokenize(tmp_path / "vocab.gguf", texts)
    assert [tokenizer.encode(text, as_prompt=True) for text in texts] == expected
    assert list(map(tokenizer.decode, expected)) == texts


@given(TEXTS.filter(lambda text: SPACE not in text))
def test_text_that_continues_other_tokens_has_no_dummy_prefix_and_streams_back(text):
    tokenizer = tokenizer_of("llama-spm")
    decoder = tokenizer.decoder()
    assert "".join(map(decoder.push, tokenizer.encode(text, control=False))) == text


def test_a_prompt_gets_a_bos_and_the_dummy_prefix_unless_the_file_says_otherwise():
    assert tokenizer_of("llama-spm").encode_prompt("Hello") == [1, 15043]
    assert Tokenizer(changed(header_of("llama-spm"), add_space_prefix=False)).encode_prompt("Hello") == [1, 10994]
    assert tokenizer_of("llama-spm").stop_tokens == {2} and tokenizer_of("phi-3").stop_tokens == {32000, 32007}


def small(tokens, types, **keys):
    scores = [-float(token) for token in range(len(tokens))]
    header = replace(tiny_header("llama"), metadata={})
    return Tokenizer(
        changed(header, **{"model": "llama", "tokens": tokens, "token_type": types, "scores": scores} | keys)
    )


@pytest.mark.parametrize("merges", [None, ["< s", "<s >"]])
def test_no_merge_leads_to_a_control_token(merges):
    tokenizer = small(["<s>", "<s", "<", "s", ">"], [3, 1, 1, 1, 1], merges=merges)
    assert tokenizer.encode("<s>") == [0] and tokenizer.encode(tokenizer.escape("<s>")) == [1, 4]


def test_a_character_with_no_token_and_no_bytes_is_unknown():
    assert small(["<unk>", "a"], [2, 1]).encode("aéa") == [1, 0, 1]


def test_placeholder_scores_rank_the_tokens_by_id():
    assert small(["bc", "ab", "a", "b", "c"], [1] * 5, scores=[-1000.0] * 5).encode("abc") == [2, 0]


@pytest.mark.parametrize(("scores", "cause"), [(None, "scores is missing"), ([0.0], "do not match their scores")])
def test_a_vocabulary_without_its_scores_is_refused(scores, cause):
    with pytest.raises(LuceError, match=cause):
        small(["a", "b"], [1, 1], scores=scores)


def test_a_token_of_a_million_characters_does_not_stall_loading():
    assert small(["a", "a" * 2**20, "aa"], [1] * 3).encode("aaa") == [2, 0]


@pytest.mark.slow
def test_the_longest_word_encodes():
    tokenizer = tokenizer_of("llama-spm")
    assert len(tokenizer.decode(tokenizer.encode("ab" * (MAX_CHARACTERS // 2)))) == MAX_CHARACTERS


ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
LEGACY = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE}, ESCAPE_SPACES]}
METASPACE = {"type": "Metaspace", "replacement": SPACE, "split": False}
LAYOUTS = {
    "legacy": {"normalizer": LEGACY, "pre_tokenizer": None},
    **{scheme: {"pre_tokenizer": METASPACE | {"prepend_scheme": scheme}} for scheme in ("first", "always", "never")},
}


def imported(folder, changes):
    saved = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(saved | changes(saved)))
    header = replace(tiny_header("llama"), metadata=vocabulary_metadata(folder, 608))
    return header, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_tokenizes_as_the_tokenizers_library_does(tmp_path, layout):
    write_tokenizer(tmp_path, "llama2", 608, CORPUS)
    header, theirs = imported(tmp_path, lambda _: LAYOUTS[layout])
    ours = Tokenizer(header)

    @settings(max_examples=60)
    @given(TEXTS, TEXTS)
    def check(before, after):
        assert ours.encode_prompt(text := f"{before}</s>{after}") == theirs.encode(text).ids

    check()


@pytest.mark.slow
def test_the_scores_of_an_imported_checkpoint_tokenize_as_sentencepiece_does(tmp_path):
    from sentencepiece import SentencePieceProcessor

    write_tokenizer(tmp_path, "llama2", 608, CORPUS)
    header, _ = imported(tmp_path, lambda _: LAYOUTS["legacy"])
    ours, theirs = Tokenizer(changed(header, merges=None)), SentencePieceProcessor(str(tmp_path / "tokenizer.model"))

    @given(TEXTS)
    def check(text):
        assert ours.encode(text, control=False, as_prompt=True) == theirs.encode(text)

    check()


@pytest.mark.slow
def test_gemma_3s_added_runs_of_spaces_are_reached_from_spaces_and_decode_to_spaces(tmp_path):
    def with_added_spaces(saved):
        token = saved["added_tokens"][0] | {"content": SPACE * 2, "special": False}
        return {"added_tokens": [*saved["added_tokens"], token | {"id": saved["model"]["vocab"][SPACE * 2]}]}

    write_tokenizer(tmp_path, "gemma3", 608, CORPUS)
    header, theirs = imported(tmp_path, with_added_spaces)
    ours, text = Tokenizer(header), f"{CORPUS}a   b<end_of_turn>"
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids
    assert ours.decode(ours.encode(text), control=True) == text
    assert ours.decode(sorted(ours.stop_tokens), control=True) == "<eos><end_of_turn>"
