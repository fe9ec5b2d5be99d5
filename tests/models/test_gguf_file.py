import struct

import numpy as np
import pytest
from gguf import GGUFEndian, GGUFReader, GGUFWriter
from hypothesis import given, settings
from hypothesis import strategies as st

from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.text.chat import ChatTemplate
from luce.models.text.tokenizer import Tokenizer
from support.tiny import ALL_TYPES, tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("a b=[é]~"), "qwen35", types=ALL_TYPES, vocab=272)


def write(path, tensors=3, add=lambda writer: None, **options):
    writer = GGUFWriter(path, "llama", **options)
    add(writer)
    for index in range(tensors):
        writer.add_tensor(f"t{index}", np.full((2, 3), index, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(file for file in path.parent.iterdir() if file.name.startswith(path.stem))


def refusal(path):
    with pytest.raises(LuceError) as caught:
        ModelFile(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_it_reads_what_the_stock_reader_reads(model):
    stock = GGUFReader(model.path)
    assert model.header.metadata == {k: f.contents() for k, f in stock.fields.items() if not k.startswith("GGUF.")}
    assert list(model.header.tensors) == [tensor.name for tensor in stock.tensors]
    for tensor in stock.tensors:
        assert model.data(tensor.name).tobytes() == tensor.data.tobytes()
        assert model.data(tensor.name).shape == (model.header.tensors[tensor.name].nbytes,)


def test_a_written_file_names_its_quantization_version(model):
    assert model.header.metadata["general.quantization_version"] == 2


def aligning(alignment):
    def add(writer):  # the writer's own method takes only powers of two
        writer.data_alignment = alignment
        writer.add_uint32("general.alignment", alignment)

    return add


@pytest.mark.parametrize("alignment", [8, 40, 256])
def test_a_file_may_choose_its_alignment(tmp_path, alignment):
    file = ModelFile(*write(tmp_path / "m.gguf", add=aligning(alignment)))
    assert file.data("t2").view(np.float32).tolist() == [2] * 6


def test_arrays_may_nest(tmp_path):
    file = ModelFile(*write(tmp_path / "m.gguf", add=lambda writer: writer.add_array("a.b", [[1, 2], ["c"]])))
    assert file.header.metadata["a.b"] == [[1, 2], ["c"]]


@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (aligning(4), "no multiple of 8"),
        (lambda writer: writer.add_array("a.b", [[[[[[[[[1]]]]]]]]]), "9 levels of arrays"),
        (lambda writer: writer.add_quantization_version(3), "quantization version 3"),
    ],
)
def test_a_file_that_luce_would_misread_is_refused(tmp_path, add, cause):
    assert cause in refusal(*write(tmp_path / "m.gguf", add=add))


def test_a_setting_is_written_whole_or_refused(tmp_path):
    assert tiny_model(tmp_path, "llama", metadata={"a": 2**40}).header.metadata["llama.a"] == 2**40
    for value in (2**64, 1e300, [1, "b"]):
        with pytest.raises(LuceError, match="GGUF cannot hold"):
            tiny_model(tmp_path, "llama", metadata={"a": value})


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_opens_the_whole_model(tmp_path, small_first_shard):
    shards = write(tmp_path / "m [1].gguf", split_max_tensors=2, small_first_shard=small_first_shard)
    assert len(shards) == 2 + small_first_shard
    for shard in shards:
        file = ModelFile(shard)
        assert file.path == shards[0]
        assert [file.data(f"t{index}").view(np.float32).tolist() for index in range(3)] == [[i] * 6 for i in range(3)]


def test_shards_that_are_missing_renamed_or_mixed_are_named(tmp_path):
    first, second = write(tmp_path / "m.gguf", split_max_tensors=2)
    second.write_bytes(first.read_bytes())
    assert "misnumbered" in refusal(first)
    second.unlink()
    assert f"{second.name}' is missing" in refusal(first)
    write(tmp_path / "other.gguf", tensors=4, split_max_tensors=2)[1].rename(second)
    assert "do not belong together" in refusal(first)
    assert "one shard of several" in refusal(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("content", [b"", b"GG", b"<!doctype html>", b"version https://git-lfs.github.com/spec/v1"])
def test_other_files_are_not_gguf(tmp_path, content):
    (tmp_path / "m.gguf").write_bytes(content)
    assert "not a GGUF file" in refusal(tmp_path / "m.gguf")


def test_a_missing_file_and_a_big_endian_one(tmp_path):
    assert "there is no file" in refusal(tmp_path / "m.gguf")
    assert "big-endian" in refusal(*write(tmp_path / "m.gguf", endianess=GGUFEndian.BIG))


@pytest.mark.parametrize("kept", [4, 6, 20, 30, 1000, 4000, 9000, 100_000, -40])
def test_a_half_downloaded_file_says_so(model, tmp_path, kept):
    (tmp_path / "m.gguf").write_bytes(model.path.read_bytes()[:kept])
    assert "half-downloaded" in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("after", "skip", "value", "cause"),
    [
        (b"GGUF", 0, struct.pack("<I", 9), "version 9"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), "keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**63), "bytes of text"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**40), "items in an array"),
        (b"tokenizer.ggml.tokens", 4, struct.pack("<I", 13), "not a valid GGUFValueType"),
        (b"qwen35.ssm.state_size", -10, b"inner_size", "qwen35.ssm.inner_size twice"),
        (b"token_embd.weight", 4, struct.pack("<Q", 2**63), "impossible shape"),
        (b"token_embd.weight", 20, struct.pack("<I", 207), "unknown quant type 207"),
        (b"token_embd.weight", 24, struct.pack("<Q", 2**64 - 32), "impossible offset"),
        (b"token_embd.weight", 24, struct.pack("<Q", 64), "overlaps"),
    ],
)
def test_absurd_claims_are_refused(model, tmp_path, after, skip, value, cause):
    content = bytearray(model.path.read_bytes())
    start = content.index(after) + len(after) + skip
    content[start : start + len(value)] = value
    (tmp_path / "m.gguf").write_bytes(content)
    assert cause in refusal(tmp_path / "m.gguf")


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_header_opens_or_gives_one_line(model, data):
    content = bytearray(model.path.read_bytes())
    table = content.index(b"token_embd.weight")
    content[data.draw(st.integers(0, 1200) | st.integers(table - 800, table + 1500))] ^= data.draw(st.integers(1, 255))
    path = model.path.with_name("damaged.gguf")
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    try:
        header = ModelFile(path).header
        network_of(header)
        ChatTemplate(header).encode(Tokenizer(header), [{"role": "user", "content": "hello"}])
    except LuceError as error:
        assert "\n" not in str(error)
