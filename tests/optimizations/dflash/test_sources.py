"""From `draft=` to a drafter: configs, the hub, random weights."""

from dataclasses import asdict, replace

import pytest
import yaml

from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.sources.resolve import configured_header
from luce.optimizations.dflash import sources
from luce.optimizations.dflash.reading import tensors_in
from luce.optimizations.dflash.shapes import float_header
from luce.optimizations.dflash.sources import drafter_for, fetch_drafter
from luce.optimizations.dflash.weights import described
from support.drafter_files import as_lucebox, write_checkpoint
from support.drafters import random_drafter, tiny_shapes
from support.tiny import tiny_header

TARGET = tiny_header("qwen35", layers=4)
NETWORK = network_of(TARGET)
QWEN_36_MASKS = [(2048, True)] * 4 + [(None, False)]


def configured(*overrides):
    config = load_config(["hardware=cpu", *overrides])
    return config, network_of(configured_header(config.model))


def published(folder, *overrides, **shapes):
    """A config such as those of the published drafters, for the tiny target."""
    values = {"hub": {"repo": "maker/drafter"}, "shapes": asdict(tiny_shapes(TARGET, **shapes))}
    (folder / "published.yaml").write_text(yaml.safe_dump(values))
    return load_config(["model=tiny.gguf", "hardware=cpu", f"draft={folder / 'published.yaml'}", *overrides])


def masks(drafter):
    return [(layer.window, layer.causal) for layer in drafter.layers]


@pytest.mark.parametrize(
    ("model", "expected", "gigabytes"),
    [("qwen3.5-27b", [(None, False)] * 5, 1.84), ("qwen3.6-27b", QWEN_36_MASKS, 1.02)],
)
def test_the_27b_drafters_have_their_published_size_with_no_file(fake_hub, model, expected, gigabytes, capsys):
    drafter = drafter_for(*configured(f"model={model}"))
    tensors = tensors_in(drafter)
    assert (len(tensors), sum(tensor.size for tensor in tensors)) == (58, 1_730_213_120)
    assert round(sum(tensor.nbytes for tensor in tensors) / 1e9, 2) == gigabytes
    assert (drafter.feature_layers, drafter.rope_base, masks(drafter)) == ((1, 16, 31, 46, 61), 1e7, expected)
    assert (fake_hub.downloads, capsys.readouterr().err) == ([], "")


def test_qwen38s_drafter_has_its_published_size():
    drafter = drafter_for(*configured("model=qwen3.8-27b"))
    assert (len(tensors_in(drafter)), sum(tensor.size for tensor in tensors_in(drafter))) == (81, 1_924_404_480)
    assert masks(drafter) == [(2048, False)] * 5


@pytest.mark.parametrize(
    ("draft", "expected", "said"),
    [
        ("qwen3.6-27b-dflash", QWEN_36_MASKS, None),
        ("dflash-draft-3.6-q8_0.gguf", QWEN_36_MASKS, "using draft.window=2048"),
        ("renamed.gguf", [(None, False)] * 5, "Qwen3.6 needs draft.window=2048"),
    ],
)
def test_an_old_lucebox_file_gets_its_window(draft, expected, said, capsys):
    header = float_header(replace(configured("model=qwen3.5-27b")[0].draft.shapes, target=""))
    header = replace(header, metadata=header.metadata | {"general.architecture": "qwen35-dflash-draft"})
    assert masks(described(header, *configured("model=qwen3.6-27b", f"draft={draft}"))[0]) == expected
    heard = capsys.readouterr().err
    assert said in heard if said else not heard


def test_the_other_27b_drafter_runs_with_a_warning(fake_hub, capsys):
    drafter_for(*configured("model=qwen3.6-27b", "draft=qwen3.5-27b-dflash"))
    assert "was made for 'qwen3.5-27b'" in capsys.readouterr().err


def test_a_renamed_model_keeps_its_drafter_without_a_warning(fake_hub, capsys):
    drafter_for(*configured("model=qwen3.6-27b", "model.name=long"))
    assert "was made for" not in capsys.readouterr().err


def test_another_models_drafter_is_refused_before_its_download(fake_hub):
    fake_hub.online = False
    with pytest.raises(LuceError, match="made for another model"):
        fetch_drafter(*configured("model=smollm2-135m", "draft=qwen3.6-27b-dflash"))


@pytest.mark.parametrize("quant", ["Q8_0", "q4_k_m"])
@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_a_synthetic_model_gets_a_synthetic_drafter(tmp_path, fake_hub, kind, quant):
    config = published(tmp_path, "model.synthetic=true", f"draft.quant={quant}", kind=kind)
    weights = fetch_drafter(config, NETWORK)
    assert weights.drafter == drafter_for(config, NETWORK)
    assert weights.drafter.feature_projection.type.name == quant.upper()[:4]
    assert all(weights.data(name).nbytes == tensor.nbytes for name, tensor in weights.header.tensors.items())
    assert not fake_hub.downloads


def test_a_downloaded_file_wins_over_its_config_and_is_then_found_offline(tmp_path, fake_hub):
    file = as_lucebox(random_drafter(tmp_path / "own.gguf", TARGET, block=5), tmp_path / "lucebox.gguf")
    fake_hub.files = {"draft-q4_k_m.gguf": None, "draft-q8_0.gguf": file}
    config = published(tmp_path)
    assert (drafter_for(config, NETWORK).block, fake_hub.downloads) == (8, [])
    drafter = fetch_drafter(config, NETWORK).drafter
    fake_hub.online = False
    assert drafter == drafter_for(config, NETWORK) == fetch_drafter(config, NETWORK).drafter
    assert (drafter.block, fake_hub.downloads) == (5, ["draft-q8_0.gguf"])


def test_the_q8_0_file_on_disk_serves_while_the_smaller_one_cannot_be_fetched(tmp_path, fake_hub, monkeypatch, capsys):
    monkeypatch.setattr(sources, "_unobtainable", set())
    fake_hub.files = {"draft-q8_0.gguf": random_drafter(tmp_path / "own.gguf", TARGET, block=5)}
    drafter = fetch_drafter(published(tmp_path), NETWORK).drafter
    fake_hub.online = False
    config = published(tmp_path, "draft.quant=Q4_K_M")
    assert fetch_drafter(config, NETWORK).drafter == drafter == drafter_for(config, NETWORK)
    assert capsys.readouterr().err.count("Using the drafter's Q8_0 file") == 1


def test_a_checkpoint_on_the_hub_needs_no_tokenizer(tmp_path, fake_hub):
    fake_hub.files = {path.name: path for path in write_checkpoint(tmp_path / "files", "dflash").iterdir()}
    config = load_config(["model=tiny.gguf", "hardware=cpu", "draft=maker/drafter"])
    drafter = fetch_drafter(config, NETWORK).drafter
    fake_hub.online = False
    assert drafter == drafter_for(config, NETWORK) == drafter_for(published(tmp_path), NETWORK)


def test_a_failed_download_says_how_to_go_on(fake_hub):
    fake_hub.online = False
    with pytest.raises(LuceError, match=r"'qwen3\.6-27b-dflash': cannot download .* draft=PATH.*draft=none"):
        fetch_drafter(*configured("model=qwen3.6-27b"))


def test_a_packaged_drafter_is_used_even_with_a_synthetic_model(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PACKAGED", tmp_path)
    config = load_config(["model=tiny.gguf", "hardware=cpu", "model.synthetic=true", "draft=smollm2-135m-dflash"])
    with pytest.raises(LuceError, match="install luce again"):
        drafter_for(config, NETWORK)
    path = random_drafter(tmp_path / "smollm2-135m-dflash.gguf", TARGET)
    assert fetch_drafter(config, NETWORK).file.path == path
