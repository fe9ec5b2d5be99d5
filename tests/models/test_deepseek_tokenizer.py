"""DeepSeek V4's real vocabulary, against its tokenizer.json and against llama.cpp."""

from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from luce.models.gguf.writing import write_gguf
from luce.models.text.tokenizer import Tokenizer
from support.chat_formats import DSML, deepseek_token
from support.deepseek_text import ds4_header, imported_metadata, tokenizer_json
from support.oracles import llama_tokenize

pytestmark = pytest.mark.slow

USER = deepseek_token("User")
MARKUP = [USER, DSML, DSML[1:], "<think>", "</think>", deepseek_token("end of sentence")]
FRAGMENTS = [*"\n\t ._(<é", "\r\n", "  ", "12345", "the", "'ll", "e\u0301", "世界", "ひらカタ", "한글", "🦙", "½"]


@pytest.fixture(scope="module")
def ours():
    return Tokenizer(ds4_header("deepseek4"))


def texts(fragments):
    return st.lists(st.sampled_from(fragments) | st.text(max_size=4), max_size=12).map("".join)


def test_a_ds4_file_tokenizes_as_the_tokenizer_json_does(ours):
    theirs = tokenizers.Tokenizer.from_str(tokenizer_json("deepseek4"))

    @settings(max_examples=300)
    @given(texts([*FRAGMENTS, *MARKUP]))
    def check(text):
        assert ours.encode(text) == theirs.encode(text).ids
        assert ours.decode(ours.encode(text), control=True) == text

    check()


def test_a_checkpoint_is_imported_under_a_name_that_llama_cpp_splits_alike(ours, tmp_path):
    assert imported_metadata()["tokenizer.ggml.pre"] == "joyai-llm"
    write_gguf(replace(ds4_header("llama"), metadata=imported_metadata()), tmp_path / "vocab.gguf", lambda _: ())
    cases = ["".join(FRAGMENTS), " ".join(MARKUP), "self._x.y(1234567);\r\n\r\n\treturn  'a',b"]
    assert list(map(ours.encode, cases)) == llama_tokenize(tmp_path / "vocab.gguf", cases)


@given(texts(MARKUP))
def test_no_spelling_in_a_message_becomes_an_added_token(ours, text):
    """DSML's spelling overlaps itself, so escaping one occurrence must not leave another."""
    tokens = ours.encode(ours.escape(text))
    assert all(2 < token < 128_000 for token in tokens) and ours.decode(tokens) == text


def test_a_completion_shows_the_reasoning_tags_and_hides_the_roles(ours):
    assert ours.decode(ours.encode(f"{USER}<think>a</think>")) == "<think>a</think>" and ours.stop_tokens == {1}
