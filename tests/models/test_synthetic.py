import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.writing import write_gguf
from luce.models.reference import Reference
from luce.models.sources.synthetic import SCALES, write_synthetic
from support.tiny import ALL_TYPES, tiny_header, tiny_model


@pytest.mark.parametrize("kind", ALL_TYPES)
def test_every_type_gives_well_scaled_weights_and_logits(tmp_path, kind):
    file = tiny_model(tmp_path, "qwen35", types=kind)
    model = Reference(network_of(file.header), file)
    weights = model.floats(file.header.tensors["blk.0.ffn_down.weight"]) * 512**0.5
    assert abs(weights.mean()) < 0.1 and 0.8 < weights.std() < 1.2
    assert 0.7 < model.logits(range(16)).std() < 1.3


@pytest.mark.parametrize(
    "kind", [kind for kind, scales in SCALES.items() if scales.shift is None and kind.name != "NVFP4"]
)
def test_symmetric_types_have_scales_of_both_signs(tmp_path, kind):
    rows = tiny_model(tmp_path, "llama", types=kind).data("token_embd.weight").reshape(608, -1)
    assert 0.3 < np.mean(rows[:, SCALES[kind].offset + 1] >= 128) < 0.7


@pytest.mark.parametrize(("kind", "width", "vocab"), [("Q4_K", 1024, 5000), ("Q8_0", 992, 4501)])
def test_a_matrix_drawn_from_the_pool_has_no_row_twice(tmp_path, kind, width, vocab):
    file = tiny_model(tmp_path, "llama", types=kind, hidden_size=width, vocab=vocab, layers=1)
    rows = Reference(network_of(file.header), file).floats(file.header.tensors["token_embd.weight"])
    assert len({row.tobytes() for row in rows}) == vocab
    assert 0.8 < rows.std() * width**0.5 < 1.2


def test_the_seed_decides_the_file(tmp_path):
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        write_synthetic(tiny_header("llama"), tmp_path / name, seed)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()


def test_a_full_disk_is_refused_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(LuceError, match="make room"):
        write_synthetic(tiny_header("llama"), tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


def test_a_write_that_fails_midway_leaves_nothing(tmp_path):
    def pieces(tensor):
        yield np.zeros(8)
        raise OSError(28, "No space left on device")

    with pytest.raises(LuceError, match="No space left"):
        write_gguf(tiny_header("llama"), tmp_path / "m.gguf", pieces)
    assert not list(tmp_path.iterdir())
