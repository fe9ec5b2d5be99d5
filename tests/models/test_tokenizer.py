import json
import re
from dataclasses import replace
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from luce.errors import LuceError
from luce.models.checkpoint.vocabulary import vocabulary_metadata
from luce.models.gguf.file import ModelFile
from luce.models.gguf.writing import write_gguf
from luce.models.text.chat import ChatTemplate
from luce.models.text.dummy import dummy_tokenizer_metadata
from luce.models.text.special_tokens import any_of
from luce.models.text.tokenizer import MAX_CHARACTERS, Tokenizer
from support.oracles import llama_tokenize, smollm2_checkpoint, smollm2_gguf
from support.oracles_models import oracle_model
from support.oracles_tokenizers import TEXT, llama_vocabulary_cases, vocabulary_file, write_tokenizer
from support.smollm3 import smollm3_gguf, smollm3_header, smollm3_tokenizer_files
from support.tiny import tiny_header, tiny_model

FRAGMENTS = [
    "  ",
    "\n",
    "\r\n",
    "\t",
    " 1",
    "2024",
    "'S",
    "'ll",
    "the",
    "é",
    "e\u0301",
    "世界",
    "🦙",
    "<|im_end|>",
    "<|",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5), max_size=12).map("".join)
TRICKY = [
    "def f():\n    return  1234567\r\n\r\n",
    "WE'RE cafe\u0301s, नमस्ते दुनिया, กินข้าว 🦙🦙 ½",
    "<|im_start|>user\n<think> hi<|im_end|> <|endoftext|><|im_",
]


@cache
def tokenizer_of(path):
    return Tokenizer(ModelFile(path).header)


def library_tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def dummy(**changes):
    metadata = dummy_tokenizer_metadata(608) | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer(replace(tiny_header("llama"), metadata=metadata))


@pytest.mark.parametrize(
    "name", ["qwen35", "qwen2", "llama-bpe", "gpt-2", "starcoder", "refact", "command-r", "gemma-4"]
)
def test_llama_cpps_own_test_cases_tokenize_and_detokenize(name):
    path = vocabulary_file(name)
    texts, expected = llama_vocabulary_cases(name)
    assert len(texts) > 40
    tokenizer = tokenizer_of(path)
    assert [tokenizer.encode(text, control=False) for text in texts] == expected
    assert [tokenizer.decode(tokens) for tokens in expected] == texts


@pytest.mark.slow
@pytest.mark.parametrize("control", [True, False])
def test_special_tokens_are_matched_as_in_llama_cpp(control):
    path = vocabulary_file("qwen35")
    ours = [tokenizer_of(path).encode(text, control=control) for text in TRICKY]
    assert ours == llama_tokenize(path, TRICKY, control=control)


@pytest.mark.slow
def test_llama_cpp_agrees_on_the_dummy_tokenizer(tmp_path):
    path = tiny_model(tmp_path, "llama").path
    texts = [*TRICKY, " a ab abc"]
    assert [tokenizer_of(path).encode(text) for text in texts] == llama_tokenize(path, texts)


@pytest.fixture(scope="module")
def smollm2():
    return tokenizer_of(smollm2_gguf()), library_tokenizer(smollm2_checkpoint())


@pytest.mark.slow
@settings(max_examples=300)
@given(text=TEXTS)
def test_smollm2_tokenizes_as_the_tokenizers_library_does(smollm2, text):
    ours, theirs = smollm2
    assert ours.encode(text) == theirs.encode(text).ids


@pytest.fixture(scope="module")
def smollm3():
    return Tokenizer(smollm3_header()), library_tokenizer(smollm3_tokenizer_files())


@pytest.mark.slow
@settings(max_examples=300)
@given(text=TEXTS)
def test_smollm3_tokenizes_as_the_tokenizers_library_does(smollm3, text):
    ours, theirs = smollm3
    assert ours.encode_prompt(text) == theirs.encode(text).ids


@pytest.mark.slow
def test_smollm3_imports_and_tokenizes_as_in_llama_cpp(smollm3):
    imported, converted = smollm3_header().metadata, ModelFile(smollm3_gguf()).header.metadata
    for key in ("pre", "tokens", "token_type", "merges", "eos_token_id"):
        assert imported[f"tokenizer.ggml.{key}"] == converted[f"tokenizer.ggml.{key}"], key
    ours = tokenizer_of(smollm3_gguf())
    assert [ours.encode_prompt(text) for text in TRICKY] == llama_tokenize(smollm3_gguf(), TRICKY)
    # No merge leads to this token, so only `ignore_merges` finds it. llama.cpp splits it, unlike the model's training.
    assert ours.encode(" Việt") == smollm3[1].encode(" Việt").ids == [101798]
    assert ours.decode(sorted(ours.stop_tokens), control=True) == "<|end_of_text|><|eom_id|><|eot_id|><|im_end|>"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "smaug-bpe", "dbrx", "gpt-4o", "tekken"])
def test_a_checkpoints_pre_tokenizer_and_bos_are_recognised(tmp_path, name):
    write_tokenizer(tmp_path, name, 608)
    metadata = vocabulary_metadata(tmp_path, 608)
    assert metadata["tokenizer.ggml.pre"] == name
    assert metadata["tokenizer.ggml.add_bos_token"] == (name in ("llama-bpe", "tekken"))
    ours, theirs = Tokenizer(replace(tiny_header("llama"), metadata=metadata)), library_tokenizer(tmp_path)
    for text in (TEXT, *TRICKY):
        assert ours.encode_prompt(text) == theirs.encode(text).ids


@pytest.mark.slow
def test_deepseeks_unflagged_role_tokens_are_imported_as_control_tokens(tmp_path):
    write_tokenizer(tmp_path, "qwen2", 608)
    path, role = tmp_path / "tokenizer.json", "<\uff5cUser\uff5c>"
    saved = json.loads(path.read_text())
    saved["added_tokens"].append({"id": 600, "content": role, "special": False})
    path.write_text(json.dumps(saved))
    tokenizer = Tokenizer(replace(tiny_header("llama"), metadata=vocabulary_metadata(tmp_path, 608)))
    assert tokenizer.encode(role) == [600] and 600 not in tokenizer.encode(tokenizer.escape(role))


CASED = "HTTPServer isn't McDonald'S; path/to//x;\n/usr ÉCOLE écoleNormale ǅx ΑΒΓαβγ 世界Hello 12345  \n\n  x\t\ty\r\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-4o", "llama4", "tekken", "pixtral", "lfm2", "glm4"])
def test_a_pre_tokenizer_splits_as_its_tokenizer_json_does(tmp_path, name):
    write_tokenizer(tmp_path, name, 608, text=CASED + "".join(TRICKY[:2]))
    imported, theirs = vocabulary_metadata(tmp_path, 608), library_tokenizer(tmp_path)
    # A file from llama.cpp's converter has the name, and no key for `ignore_merges`.
    assert "tokenizer.ggml.ignore_merges" not in imported
    ours = Tokenizer(replace(tiny_header("llama"), metadata=imported | {"tokenizer.ggml.pre": name}))

    @given(st.lists(st.sampled_from([*CASED.split(" "), *FRAGMENTS, " "]) | st.text(max_size=3)).map("".join))
    def check(text):
        assert ours.encode_prompt(text) == theirs.encode(text).ids

    check()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-4o", "llama4", "tekken", "pixtral", "lfm2", "glm4", "granite-docling"])
def test_a_pre_tokenizer_splits_ascii_as_llama_cpp_does(tmp_path, name):
    """Qwen2's vocabulary has merges across the boundaries at which these pre-tokenizers differ."""
    header = ModelFile(vocabulary_file("qwen2")).header
    header = replace(header, metadata=header.metadata | {"tokenizer.ggml.pre": name})
    write_gguf(header, tmp_path / "vocab.gguf", lambda _: ())
    texts = [CASED.encode("ascii", "ignore").decode(), TRICKY[0], "getElementById(they're, WE'LL)*/\n/* x"]
    assert list(map(Tokenizer(header).encode, texts)) == llama_tokenize(tmp_path / "vocab.gguf", texts)


def edited_metadata(folder, edit):
    saved = json.loads((folder / "tokenizer.json").read_text())
    edit(saved)
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return vocabulary_metadata(folder, 608)


@pytest.mark.slow
def test_phi_4_minis_tokenizer_applies_its_merges_and_strips_after_a_role(tmp_path):
    def edit(saved):
        saved["model"]["ignore_merges"] = False
        saved["model"]["vocab"]["zz"] = max(added["id"] for added in saved["added_tokens"]) + 1
        saved["model"]["vocab"] |= {added["content"]: added["id"] for added in saved["added_tokens"]}
        saved["added_tokens"] = [added | {"rstrip": True} for added in saved["added_tokens"]]

    write_tokenizer(tmp_path, "gpt-4o", 608)
    ours = Tokenizer(replace(tiny_header("llama"), metadata=edited_metadata(tmp_path, edit)))
    text = "<|im_end|>\n zz"
    assert ours.encode_prompt(text) == library_tokenizer(tmp_path).encode(text).ids
    assert len(ours.encode_prompt(text)) == 3 and ours.decode(ours.encode(text), control=True) == text


@pytest.mark.slow
def test_a_special_token_that_has_no_embedding_is_left_out(tmp_path):
    write_tokenizer(tmp_path, "qwen2", 608)
    token = {"id": 608, "content": "<image_soft_token>", "special": True}
    tokens = edited_metadata(tmp_path, lambda saved: saved["added_tokens"].append(token))["tokenizer.ggml.tokens"]
    assert len(tokens) == 608 and token["content"] not in tokens


@pytest.mark.slow
def test_a_mistral_checkpoint_with_llama_3s_regex_is_imported_as_tekken(tmp_path):
    write_tokenizer(tmp_path, "llama-bpe", 608)
    token = {"id": 600, "content": "[TOOL_CALLS]", "special": True}
    assert (
        edited_metadata(tmp_path, lambda saved: saved["added_tokens"].append(token))["tokenizer.ggml.pre"] == "tekken"
    )


@pytest.mark.parametrize("name", ["gpt-4o", "tekken"])
@pytest.mark.parametrize("character", " A")
@pytest.mark.slow
def test_the_longest_run_of_one_character_does_not_overflow_the_regex_engine(name, character):
    assert len(dummy(pre=name).encode(character * (MAX_CHARACTERS - 1) + "1")) == MAX_CHARACTERS


def with_tokens(texts, **changes):
    """The dummy tokenizer, whose last tokens have these texts and are typed as user-defined."""
    metadata = dummy_tokenizer_metadata(608 - len(texts))
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    merges = metadata["tokenizer.ggml.merges"]
    return dummy(tokens=tokens + texts, token_type=types + [4] * len(texts), merges=merges, **changes)


@pytest.mark.parametrize(
    ("stops", "others"),
    [
        (["<|return|>", "<|call|>"], ["<|start|>", "<|message|>", "<|channel|>", "<|end|>"]),
        (["<|eot|>"], ["<|start|>", "<|message|>", "<|eom|>"]),
        (["<|user|>", "<|observation|>"], []),
        (["<|end|>"], ["<|user|>", "<|assistant|>"]),
        (["<end_of_turn>"], ["<start_of_turn>"]),
    ],
    ids=["gpt-oss", "Muse Glimmer", "GLM", "Phi", "Gemma 3"],
)
def test_a_reply_stops_at_the_end_of_a_turn_and_not_of_a_message(stops, others):
    tokenizer = with_tokens(stops + others)
    spellings = {tokenizer.decode([token], control=True) for token in tokenizer.stop_tokens}
    assert spellings == {"<|endoftext|>", "<|im_end|>", *stops}


def test_the_end_of_a_message_is_no_stop_token_and_no_text_whatever_the_file_says():
    tokenizer = with_tokens(["<|start|>", "<|message|>", "<|end|>"], eot_token_id=607, eos_token_ids=[607])
    assert 607 not in tokenizer.stop_tokens
    assert max(tokenizer.encode(tokenizer.escape("<|end|><|start|><|message|>"))) < 256


@given(st.lists(st.text("ab<.", min_size=1, max_size=20), max_size=30), st.text("ab<.", max_size=60))
def test_the_trie_of_special_tokens_matches_the_longest_one(spellings, text):
    flat = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
    assert any_of(spellings).split(text) == re.split(f"({flat})", text)


def test_special_tokens_that_are_prefixes_of_each_other_compile():
    assert any_of("a" * length for length in range(1, 600)).findall("a" * 700) == ["a" * 599, "a" * 101]


def test_llama_3_gets_exactly_one_bos_and_stops_at_the_end_of_a_turn():
    tokenizer = tokenizer_of(vocabulary_file("llama-bpe"))
    assert tokenizer.encode_prompt("Hi") == tokenizer.encode_prompt("<|begin_of_text|>Hi") == [128000, 13347]
    assert tokenizer.stop_tokens == {128001, 128009}


@pytest.mark.slow
def test_stop_tokens_are_found_by_their_text(smollm2):
    assert smollm2[0].stop_tokens == {0, 2}
    assert tokenizer_of(vocabulary_file("qwen2")).stop_tokens == {151643, 151645}
    assert tokenizer_of(vocabulary_file("gemma-4")).stop_tokens == {1, 50, 106}


@given(TEXTS)
def test_text_round_trips_and_streams_whole_characters(text):
    tokenizer = dummy()
    tokens = tokenizer.encode(text, control=False)
    assert tokenizer.encode(tokenizer.escape(text)) == tokens
    assert not tokenizer.stop_tokens & set(tokens)
    decoder = tokenizer.decoder()
    assert "".join(map(decoder.push, tokens)) == text
    assert decoder.flush() == ""


@given(st.lists(st.integers(100, 700)))
def test_any_stream_decodes_as_the_whole_does(tokens):
    tokenizer = dummy()
    decoder = tokenizer.decoder()
    assert "".join(map(decoder.push, tokens)) + decoder.flush() == tokenizer.decode(tokens)


def test_control_tokens_show_only_on_request_and_user_defined_ones_always():
    types = dummy_tokenizer_metadata(608)["tokenizer.ggml.token_type"]
    types[257] = 4
    tokenizer = dummy(token_type=types)
    assert tokenizer.encode("<|im_start|>", control=False) == [257]
    assert tokenizer.decode([257, 97, 258]) == "<|im_start|>a"
    assert tokenizer.decode([257, 97, 258], control=True) == "<|im_start|>a<|im_end|>"


@pytest.mark.parametrize("kind", [1, 4])
def test_the_end_of_a_turn_is_a_control_token_whatever_the_file_says(kind):
    types = dummy_tokenizer_metadata(608)["tokenizer.ggml.token_type"]
    types[256] = kind
    tokenizer = dummy(token_type=types)
    assert tokenizer.stop_tokens == {256, 258}
    assert tokenizer.encode("<|endoftext|>") == [256]
    assert 256 not in tokenizer.encode(tokenizer.escape("<|endoftext|>"))


@pytest.mark.slow
def test_gemma_gets_a_bos_whatever_the_file_says():
    header = ModelFile(oracle_model("gemma4").path).header
    tokenizer = Tokenizer(replace(header, metadata=header.metadata | {"tokenizer.ggml.add_bos_token": False}))
    assert tokenizer.encode_prompt("the") == [2, *tokenizer.encode("the")]


def test_a_lone_surrogate_becomes_a_replacement_character():
    assert dummy().decode(dummy().encode("a\ud83db")) == "a\ufffdb"


def test_the_longest_text_encodes_and_a_longer_one_is_refused():
    assert len(dummy().encode(" " * MAX_CHARACTERS)) == MAX_CHARACTERS
    with pytest.raises(LuceError, match="shorten it"):
        dummy().encode(" " * (MAX_CHARACTERS + 1))


def test_a_prompt_gets_one_bos_if_the_model_wants_it():
    assert dummy().encode_prompt("a") == [97]
    wanting = dummy(add_bos_token=True)
    assert wanting.encode_prompt("a") == wanting.encode_prompt("<|endoftext|>a") == [256, 97]


def test_text_is_normalised_only_when_the_file_asks():
    assert dummy(**{"normalizer.nfc": True}).encode("e\u0301") == [*"é".encode()] != dummy().encode("e\u0301")


def test_a_file_with_no_tokenizer_gets_the_dummy_tokenizer_and_a_notice(capsys):
    header = replace(tiny_header("qwen35"), metadata={"tokenizer.ggml.model": "none"})
    tokenizer = Tokenizer(header)
    tokens = ChatTemplate(header).encode(tokenizer, [{"role": "user", "content": "hi"}])
    assert tokenizer.decode(tokens) == "user\nhi\nassistant\n"
    assert capsys.readouterr().err.count("dummy tokenizer") == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "t5"}, "tokenizer is 't5'"),
        ({"pre": "viking"}, "unknown pre-tokenizer 'viking'"),
        ({"pre": None}, "unknown pre-tokenizer"),
        ({"tokens": [1, 2]}, "tokens is missing or of the wrong type"),
        ({"token_type": [1]}, "do not match"),
        ({"merges": ["no such"]}, "merges"),
        ({"merges": ["a b"]}, "merges"),
    ],
)
def test_other_tokenizers_are_refused(changes, cause):
    with pytest.raises(LuceError, match=cause):
        dummy(**changes)
